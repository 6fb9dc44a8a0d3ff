"""The search among students, cascades and the encoder: the cheap ones first, and on only while more work can pay.

It runs in the first process alone. A student is too small to gain from several.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bertsmith.compression.benchmark import OnnxModel, serving_throughputs
from bertsmith.compression.budget import Budget
from bertsmith.compression.constraint import RARE_TOLERANCE, max_drop, warn_of_few_rows
from bertsmith.compression.output import MeasuredModel
from bertsmith.compression.progress import SearchResult
from bertsmith.compression.qat.schedules import has_rules
from bertsmith.compression.recipe.schema import UNPRUNED, StudentRecipe
from bertsmith.compression.setup import CompressionSetup
from bertsmith.compression.student.data import StudentData
from bertsmith.compression.student.deferral import (
    SHARES,
    Deferral,
    ExpectedLosses,
    example_losses,
    has_unseen_entities,
)
from bertsmith.compression.student.held_out import hold_out_texts
from bertsmith.compression.student.job import Validation, train_student
from bertsmith.compression.student.plan import (
    SIZES,
    USUAL_STEP_SECONDS,
    Plan,
    Pruning,
    TimeLimit,
    given_steps,
    plan_student,
)
from bertsmith.distributed.world import ALONE
from bertsmith.inference.predictor import Runnable, run
from bertsmith.inference.session import Session
from bertsmith.model.network import Network
from bertsmith.model.student import Cascade, Student
from bertsmith.onnx_export.export import build_graph
from bertsmith.options import CompressOptions
from bertsmith.results import Candidate, CascadePoint
from bertsmith.tasks.head import make_head
from bertsmith.training.checkpoints import STUDENT_PLAN, Checkpoints
from bertsmith.training.device import choose_device
from bertsmith.training.job import TrainingState
from bertsmith.training.loop import Stage
from bertsmith.training.metrics_log import MetricsLog

log = logging.getLogger(__name__)

SPEED_MARGIN = 1.06  # the forecast of a cascade's speed is a few percent off
SPEED_ATTEMPTS = 3
# A larger student takes up to twice as long, so it pays only where the encoder has this much of a cascade's time.
ENCODER_TIME_FOR_LARGER_STUDENT = 0.75
# From these deferred shares on, pruning the encoder once is worth a try, and then a whole search of its sizes.
SHARE_FOR_PRUNING, SHARE_FOR_PRUNING_SEARCH = 0.3, 0.6
MOST_STEP_TOKENS = 4096  # with more, that one round takes longer than fine-tuning did, and seldom doubles the speed
LABELLER_DROP = 0.02  # the int8 teacher labels the rows, unless it loses more than this
# An fp32 encoder makes a cascade four times as large, and int8 is far faster on most other processors.
FP32_MARGIN = 1.5
NEGLIGIBLE_DROP = 0.005  # under --speedup
TIME_SHARES = 0.2, 0.45  # under --minutes, of what is left, for each student; pruning gets the rest
CURVE_SHARES = 0.0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 0.8


@dataclass(frozen=True)
class _Encoder:
    """The teacher in fp32 or int8, or a pruned copy: a candidate by itself, and a cascade's second stage."""

    name: str
    result: SearchResult
    export: OnnxModel
    speedup: float
    drop: float


@dataclass(frozen=True)
class _Student:
    name: str
    network: Student
    recipe: StudentRecipe
    state: TrainingState
    deferral: Deferral
    speedup: float


@dataclass(frozen=True)
class _Choice:
    student: _Student | None
    encoder: _Encoder
    share: float  # of the rows that the encoder answers

    @property
    def speedup(self) -> float:
        if not self.student:
            return self.encoder.speedup
        return 1 / (1 / self.student.speedup + self.student.deferral.token_share(self.share) / self.encoder.speedup)

    @property
    def drop(self) -> float:
        """Return the estimate, which errs on the safe side."""
        return (
            self.student.deferral.estimated_drop(self.share, self.encoder.drop) if self.student else self.encoder.drop
        )

    @property
    def logits(self) -> np.ndarray:
        logits = self.encoder.export.logits
        return self.student.deferral.cascade_logits(self.share, logits) if self.student else logits

    @property
    def name(self) -> str:
        if not self.student:
            return self.encoder.name
        return (
            f"{self.student.name}, {self.share:.1%} deferred to the {self.encoder.name}"
            if self.share
            else self.student.name
        )


class StudentSearch:
    def __init__(
        self, setup: CompressionSetup, options: CompressOptions, original: MeasuredModel, budget: Budget, out: Path
    ) -> None:
        self._setup, self._options, self._original, self._budget, self._out = setup, options, original, budget, out
        self._task, self._data = original.datasets.task, original.datasets.validation
        self._checkpoints = Checkpoints(out, None, ALONE, STUDENT_PLAN)
        self._plan = Plan()
        if saved := self._checkpoints.latest():
            self._plan.load_state_dict(saved["plan"])
        budget.at_least(self._plan.seconds)
        self._students: list[_Student] = []
        self._tried: dict[str, Candidate] = {}
        self._rare_answers: dict[str, np.ndarray] = {}
        self._unseen = np.flatnonzero(has_unseen_entities(self._data, original.datasets.training))
        self._held_out = hold_out_texts(setup, original.export, original.scale, options.seed)
        self._timed = (self._held_out or self._data).tokens
        self._encoders = self._whole_encoders()

    def train_students(self, lines: MetricsLog) -> Pruning:
        """Train students while that can pay. Return how to prune the encoder then: "none", "once" or "search"."""
        plan, data = self._plan, self._student_data()
        while recipe := self._next_student(data):
            if len(plan.students) == len(self._students):
                plan.students.append(recipe)
                self._save()
            self._students.append(self._train(recipe, data, lines))
            if len(plan.students) == len(self._students) and not plan.pruning:  # it may have begun before a resume
                self._budget.at_least(plan.seconds + self._students[-1].state.seconds)
            if not self._options.recipe:
                best = self._best()
                log.info(f"The best so far is the {best.name}, at about {best.speedup:.1f} times the throughput")
        if not plan.pruning:
            plan.pruning = self._pruning()
            self._save()
        return plan.pruning

    def choose(self, pruned: SearchResult | None) -> SearchResult:
        """Choose what to ship, and time it as one graph."""
        if pruned and pruned.encoder:
            self._encoders.append(self._measure_encoder("pruned encoder", pruned))
        margin, target = SPEED_MARGIN, self._options.speedup or 0
        for _ in range(SPEED_ATTEMPTS):
            choice = self._replayed() if self._options.recipe else self._best(margin)
            throughputs = self._throughputs(Session(self._graph(choice)))
            if (measured := throughputs[1] / throughputs[0]) >= target or choice.speedup < target * margin:
                break
            margin = SPEED_MARGIN * choice.speedup / measured
        if measured < 1 and self._setup.method == "auto":
            choice, throughputs = _Choice(None, self._encoders[0], 1), throughputs[:1] * 2
        return self._result(choice, throughputs, pruned)

    def _whole_encoders(self) -> list[_Encoder]:
        setup, original = self._setup, self._original
        fp32, int8 = (replace(setup.recipe, rounds=UNPRUNED, int8=each) for each in (False, True))
        whole = _Encoder("fp32 encoder", SearchResult(setup.student.model, fp32), original.export, 1.0, 0.0)
        return [whole, self._measure_encoder("int8 encoder", SearchResult(setup.student.model, int8))]

    def _measure_encoder(self, name: str, result: SearchResult) -> _Encoder:
        assert result.encoder
        original, task = self._original, self._task
        export = original.texts.export(
            result.encoder.classifier(), int8=result.recipe.exports_int8, processor=self._options.processor
        )
        lost = max(example_losses(task, original.export.logits, export.logits, self._data), key=np.mean)
        drop = float(lost.mean())
        if result.recipe.rounds != UNPRUNED:
            drop += float(lost.std() / np.sqrt(len(lost)))
            if task.expected_losses:
                drop = max(drop, float(task.expected_losses(original.export.logits, export.logits).mean()))
        elif task.expected_losses:  # rounding flips only rows that were nearly ties, whose labels say little of it
            drop = min(drop, float(task.expected_losses(original.export.logits, export.logits).mean()))
        self._original_rate, rate = self._throughputs(export.session)
        log.info(f"The {name} has {rate / self._original_rate:.1f} times the throughput")
        return _Encoder(name, result, export, rate / self._original_rate, max(0.0, drop))

    def _student_data(self) -> StudentData:
        device, teacher = choose_device(self._options.device), self._original.model
        fp32, int8 = self._encoders[:2]
        graph = (int8 if int8.drop <= LABELLER_DROP else fp32).export.graph
        labeller: Runnable = (
            Session(graph, goal="throughput", max_length=teacher.manifest.max_length)
            if device.type == "cpu"
            else teacher.classifier().to(device)
        )
        inputs = self._setup.teachers[0]
        if self._held_out:
            inputs = replace(inputs, texts=inputs.texts.take(self._held_out.other_rows))
        return StudentData(inputs, labeller, self._options.seed)

    def _next_student(self, data: StudentData) -> StudentRecipe | None:
        options, done, replayed = self._options, len(self._students), self._setup.recipe.student
        steps = given_steps(options, data.real)
        if done < len(self._plan.students):
            return self._plan.students[done]
        if replayed:
            return None if done else replace(replayed, steps=steps or replayed.steps)
        if self._plan.pruning or done == (1 if steps else len(SIZES)) or not self._student_can_pay():
            return None
        limit = None
        if options.minutes:
            last = self._students[-1].state if done else None
            limit = TimeLimit(
                TIME_SHARES[done] * self._budget.seconds_left(ALONE),
                self._original_rate * self._encoders[1].speedup * self._timed.lengths.mean(),
                1.5 * last.seconds / last.steps if last else USUAL_STEP_SECONDS,
            )
            if done and limit.seconds < self._budget.elapsed / 2:  # too little to beat the first
                return None
        taught = self._plan.students[0].taught_tokens if done else 0
        return plan_student(SIZES[done], data.real, len(self._task.labels), options, limit, taught)

    def _student_can_pay(self) -> bool:
        if not self._students and self._setup.method != "auto":
            return True
        best = self._best()
        if self._options.speedup:
            fast_enough = best.speedup >= self._options.speedup * SPEED_MARGIN
            # If the first student is too slow, a larger one is too.
            return fast_enough and best.drop > NEGLIGIBLE_DROP if self._students else not fast_enough
        if not self._students:
            return True
        if self._setup.method == "student":
            return not self._meets_drop(best) and self._data.targets is not None
        if not self._can_compare():
            return False
        return not best.student or 1 - best.speedup / best.student.speedup >= ENCODER_TIME_FOR_LARGER_STUDENT

    def _can_compare(self) -> bool:
        """Tell whether one validation row is less than --max-drop. If not, luck would choose among candidates."""
        return len(self._data.tokens) * max_drop(self._options) >= 1

    def _pruning(self) -> Pruning:
        if self._options.recipe:
            return "none" if self._setup.recipe.rounds == UNPRUNED and not has_rules(self._setup.recipe) else "search"
        best = self._best()
        # A pruned encoder inherits what the original knows by heart, so rows that it was trained on cannot judge one.
        seen = self._original.datasets.split.unseen is False
        if self._setup.method == "student" or seen or self._budget.is_out_of_time(ALONE):
            return "none"
        if self._options.speedup:
            return "once" if best.drop > 2 * NEGLIGIBLE_DROP and best.speedup >= self._options.speedup else "none"
        if not self._can_compare():
            return "none"
        if best.share >= SHARE_FOR_PRUNING_SEARCH and self._data.targets is not None:
            return "search"
        return "once" if best.share >= SHARE_FOR_PRUNING and self._one_round_is_cheap() else "none"

    def _one_round_is_cheap(self) -> bool:
        """Tell whether a round of pruning has a length that the user chose, or else short steps."""
        options, student = self._options, self._setup.student
        step_tokens = student.rows_per_step(options.batch_size) * student.texts.tokens.lengths.mean()
        return bool(options.minutes or options.epochs or options.steps is not None or step_tokens <= MOST_STEP_TOKENS)

    def _train(self, recipe: StudentRecipe, data: StudentData, lines: MetricsLog) -> _Student:
        number, original, tokens = len(self._students) + 1, self._original, self._data.tokens
        name, logits = "student" if number == 1 else "larger student", original.export.logits
        log.info(f"Student {number}: {recipe.layers} convolution{'s' * (recipe.layers > 1)}, no attention")
        labelled = original.datasets.training  # a regressor's unit comes from its labels, or else from the teacher
        task_head = make_head(
            self._task, replace(self._data, targets=logits[:, 0]) if labelled.targets is None else labelled, smoothing=0
        )
        steps_before = int(max((line["step"] for line in lines.lines()), default=0))
        stage, validation = Stage(number, steps_before, lines, "student"), Validation(self._data, logits)
        network, state = train_student(
            original.model.classifier(), data, recipe, task_head, validation, self._options, self._out, stage
        )
        speedups = {}
        for int8 in (recipe.int8,) if self._options.recipe else (True, False):  # both give the same logits
            network.spec = replace(network.spec, int8=int8)
            before, after = self._throughputs(Session(build_graph(network, int8=int8)))
            speedups[int8] = after / before
        network.spec = replace(network.spec, int8=max(speedups, key=speedups.__getitem__))
        answers = run(network, tokens), network.all_doubts(tokens)
        deferral = Deferral(self._task, self._data, logits, *answers, self._unseen, self._expected_losses(network))
        recipe = replace(recipe, int8=network.spec.int8)
        return _Student(name, network, recipe, state, deferral, max(speedups.values()))

    def _expected_losses(self, student: Student) -> ExpectedLosses | None:
        if not (held_out := self._held_out):
            return None
        assert self._task.expected_losses
        lost = self._task.expected_losses(held_out.teacher_logits, run(student, held_out.tokens))
        return ExpectedLosses(lost, student.all_doubts(held_out.tokens), held_out.tokens.lengths)

    def _save(self) -> None:
        plan = self._plan
        plan.seconds = self._budget.elapsed
        self._checkpoints.save(len(plan.students) + bool(plan.pruning), {"plan": plan}, per_rank=set())

    def _families(self) -> Iterator[list[_Choice]]:
        """Yield lists of choices that differ only in the deferred share, from the fastest to the most accurate."""
        method = self._setup.method
        if method == "auto":
            yield from ([_Choice(None, encoder, 1)] for encoder in self._encoders)
        for student in self._students:
            if method != "cascade":
                yield [_Choice(student, self._encoders[1], 0)]
            for encoder in self._encoders if method != "student" else ():
                yield [_Choice(student, encoder, share) for share in SHARES[1:]]

    def _best(self, margin: float = SPEED_MARGIN) -> _Choice:
        """Return the fastest choice within --max-drop, or the most accurate at --speedup; or else the nearest."""
        target, finalists = (self._options.speedup or 0) * margin, []
        for family in self._families():
            if target:
                choice = next((each for each in reversed(family) if each.speedup >= target), family[0])
                finalists.append((choice, choice.speedup >= target))
            else:
                choice = next(filter(self._meets_drop, family), None) or family[-1]
                finalists.append((choice, self._meets_drop(choice)))
            if choice.student or choice.encoder is not self._encoders[0]:
                self._note(choice, None if target else finalists[-1][1])
        met = [choice for choice, meets in finalists if meets]
        choices = met or [choice for choice, _ in finalists]
        if bool(met) == bool(target):
            return max(choices, key=lambda choice: (-choice.drop, choice.speedup))
        return max(choices, key=lambda choice: choice.speedup / (FP32_MARGIN if self._defers_to_fp32(choice) else 1))

    def _defers_to_fp32(self, choice: _Choice) -> bool:
        return bool(choice.student and choice.share) and choice.encoder is self._encoders[0]

    def _replayed(self) -> _Choice:
        (student,), recipe = self._students, self._setup.recipe
        encoder = self._encoders[-1 if recipe.exports_int8 or len(self._encoders) > 2 else 0]
        self._note(choice := _Choice(student, encoder, student.recipe.deferred), None)
        return choice

    def _meets_drop(self, choice: _Choice) -> bool:
        limit = max_drop(self._options)
        if choice.drop > limit or self._lost_recall(choice) > RARE_TOLERANCE * limit:
            return False
        lost = example_losses(self._task, self._original.export.logits, choice.logits, self._data)
        # Beside held-out texts, one or two labelled rows must not decide.
        errors = 1 if choice.student and choice.student.deferral.unlabelled else 0
        return all(each.mean() - errors * each.std() / np.sqrt(len(each)) <= limit + 1e-9 for each in lost)

    def _lost_recall(self, choice: _Choice) -> float:
        """Measure what the rare classes lose, on excerpts of their rows."""
        if not (rare := self._setup.student.rare):
            return 0.0

        def right(name: str, network: Runnable) -> np.ndarray:
            if name not in self._rare_answers:
                self._rare_answers[name] = run(network, rare.tokens, self._task.decide) == rare.truth
            return self._rare_answers[name]

        before, after = (right(each.name, each.export.session) for each in (self._encoders[0], choice.encoder))
        if student := choice.student:
            if (key := f"doubts of the {student.name}") not in self._rare_answers:
                self._rare_answers[key] = student.network.all_doubts(rare.tokens)
            deferred = self._rare_answers[key] > student.deferral.threshold(choice.share)
            after = np.where(deferred, after, right(student.name, student.network))
        return float(before.mean() - after.mean())

    def _note(self, choice: _Choice, accepted: bool | None) -> None:
        key = f"{choice.student and choice.student.name} {choice.encoder.name} {bool(choice.share)}"
        steps = (choice.student.state.steps if choice.student else 0) + choice.encoder.result.steps * bool(choice.share)
        self._tried[key] = Candidate(
            name=choice.name, speedup=choice.speedup, score=self._score(choice), steps=steps, accepted=accepted
        )

    def _score(self, choice: _Choice) -> float:
        task, data = self._task, self._data
        if data.targets is None:
            return task.agreement(task.decide(self._original.export.logits), task.decide(choice.logits), data)
        return float(task.score(task.tallies(task.decide(choice.logits), data).sum(1)))

    def _throughputs(self, session: Session) -> list[float]:
        return serving_throughputs(self._original.export.session, session, self._timed)

    def _graph(self, choice: _Choice) -> bytes:
        encoder, student = choice.encoder.result, choice.student
        if not student:
            return choice.encoder.export.graph
        assert encoder.encoder
        network: Network = student.network
        if choice.share:
            network = Cascade(student.network, encoder.encoder.classifier(), student.deferral.threshold(choice.share))
        return build_graph(network, int8=encoder.recipe.exports_int8, processor=self._options.processor)

    def _result(self, choice: _Choice, throughputs: list[float], pruned: SearchResult | None) -> SearchResult:
        options, student = self._options, choice.student
        judged = not (options.speedup or options.recipe) and (self._data.targets is not None or bool(choice.share))
        if judged and self._data.targets is not None:
            warn_of_few_rows(options, len(self._data.tokens))
        result = replace(
            choice.encoder.result,
            candidates=(*self._tried.values(), *(pruned.candidates if pruned else ())),
            steps=sum(each.state.steps for each in self._students) + (pruned.steps if pruned else 0),
            train_seconds=sum(each.state.seconds for each in self._students) + (pruned.train_seconds if pruned else 0),
            within_drop=not judged or self._meets_drop(choice),
            throughputs=throughputs,
            held_out=self._held_out,
        )
        if not student:
            return result
        points = (replace(choice, share=share) for share in sorted({*CURVE_SHARES, choice.share}))
        return replace(
            result,
            recipe=replace(result.recipe, student=replace(student.recipe, deferred=choice.share)),
            student=student.network,
            threshold=student.deferral.threshold(choice.share) if choice.share else None,
            curve=tuple(CascadePoint(deferred=p.share, speedup=p.speedup, score=self._score(p)) for p in points),
            all_deferred_speedup=1 / (1 / student.speedup + 1 / choice.encoder.speedup) if choice.share else None,
        )
