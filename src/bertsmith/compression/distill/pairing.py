"""Which of the student's layers are held to which of the teacher's."""

from collections.abc import Sequence

from bertsmith.compression.distill.matches import MATCH_LOSSES
from bertsmith.compression.distill.tracing import layers_in
from bertsmith.compression.recipe.schema import Distillation, Match
from bertsmith.errors import InputError
from bertsmith.model.spec import Spec


def paired_states(student: Spec, teacher: Spec, kept_layers: Sequence[int] | None) -> list[int]:
    """For each of the student's hidden states, the teacher's: by the layers that were kept, or at an even stride."""
    if kept_layers is not None:
        return [0, *(layer + 1 for layer in kept_layers)]
    depth = len(student.heads)
    return [-(-state * len(teacher.heads) // depth) for state in range(depth + 1)]


def matches_for(settings: Distillation, student: Spec, teacher: Spec, pairs: Sequence[int]) -> list[Match]:
    if settings.matches is not None:
        for match in settings.matches:
            _check(match, student, teacher)
        return list(settings.matches)
    matches = []
    if settings.mode in ("hidden", "full"):
        for ours, theirs in enumerate(pairs):
            # Of such a last layer, nothing but the first token is ever used.
            at_top = ours == len(student.heads) or theirs == len(teacher.heads)
            matches.append(Match(teacher=theirs, student=ours, first_only=at_top and student.first_only))
    if settings.mode == "full":
        for ours, theirs in list(enumerate(pairs))[1:]:
            if all(heads := {student.heads[ours - 1], teacher.heads[theirs - 1]}):
                pooled = len(heads) > 1
                matches.append(
                    Match(teacher=theirs, student=ours, loss="attention_mse_pooled" if pooled else "attention_mse")
                )
    return matches


def _check(match: Match, student: Spec, teacher: Spec) -> None:
    loss, heads = MATCH_LOSSES[match.loss], set()
    named = f"The recipe's {match.loss} match of teacher layer {match.teacher} and student layer {match.student}"
    lowest = int(loss.reads == "attention")
    for side, layers, spec in (("teacher", match.teacher, teacher), ("student", match.student, student)):
        for layer in layers_in(layers):
            if not lowest <= layer <= len(spec.heads):
                raise InputError(f"{named}: the {side}'s go from {lowest} to {len(spec.heads)}. Name one of those.")
            heads.add(spec.heads[layer - 1])
    if loss.reads == "attention" and 0 in heads:
        raise InputError(f"{named}: one of them has no heads left. Leave the match out.")
    if loss.reads == "attention" and loss.alike and len(heads) > 1:
        raise InputError(f"{named}: their numbers of heads differ. Use {match.loss}_pooled.")
