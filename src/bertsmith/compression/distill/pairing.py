"""Maps the student's layers to the teacher's."""

from collections.abc import Sequence

from bertsmith.compression.distill.matches import MATCH_LOSSES
from bertsmith.compression.distill.tracing import layer_indices
from bertsmith.compression.recipe.schema import Distillation, Match, MatchLoss
from bertsmith.errors import InputError
from bertsmith.model.spec import Spec


def pair_hidden_states(student: Spec, teacher: Spec, kept_layers: Sequence[int] | None) -> list[int]:
    """Pair each hidden state of the student with one of the teacher: by the kept layers, or at an even stride."""
    if kept_layers is not None:
        return [0, *(layer + 1 for layer in kept_layers)]
    depth = len(student.heads)
    return [-(-state * len(teacher.heads) // depth) for state in range(depth + 1)]


def resolve_matches(settings: Distillation, student: Spec, teacher: Spec, pairs: Sequence[int]) -> list[Match]:
    """Return the recipe's matches, checked against both models, or else the default ones of the mode."""
    if settings.matches is not None:
        for match in settings.matches:
            _check_match(match, student, teacher)
        return list(settings.matches)
    matches = []
    if settings.mode in ("hidden", "full"):
        for student_layer, teacher_layer in enumerate(pairs):
            # A classifier only ever reads the first token of its last layer.
            is_last = student_layer == len(student.heads) or teacher_layer == len(teacher.heads)
            first_only = is_last and student.first_only
            matches.append(Match(teacher=teacher_layer, student=student_layer, first_only=first_only))
    if settings.mode == "full":
        for student_layer, teacher_layer in list(enumerate(pairs))[1:]:
            if all(heads := {student.heads[student_layer - 1], teacher.heads[teacher_layer - 1]}):
                loss: MatchLoss = "attention_mse_pooled" if len(heads) > 1 else "attention_mse"
                matches.append(Match(teacher=teacher_layer, student=student_layer, loss=loss))
    return matches


def _check_match(match: Match, student: Spec, teacher: Spec) -> None:
    loss, heads = MATCH_LOSSES[match.loss], set()
    subject = f"The recipe's {match.loss} match of teacher layer {match.teacher} and student layer {match.student}"
    lowest = int(loss.reads == "attention")
    for side, layers, spec in (("teacher", match.teacher, teacher), ("student", match.student, student)):
        for layer in layer_indices(layers):
            if not lowest <= layer <= len(spec.heads):
                raise InputError(f"{subject}: the {side}'s go from {lowest} to {len(spec.heads)}. Name one of those.")
            heads.add(spec.heads[layer - 1])
    if loss.reads == "attention" and 0 in heads:
        raise InputError(f"{subject}: one of them has no heads left. Leave the match out.")
    if loss.reads == "attention" and loss.same_shape and len(heads) > 1:
        raise InputError(f"{subject}: their numbers of heads differ. Use {match.loss}_pooled.")
