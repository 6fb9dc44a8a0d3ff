"""The search among an embedder's candidates: int8, the pruned encoder, and a student, alone or for the queries."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from bertsmith.compression.benchmark import OnnxModel, serving_throughputs
from bertsmith.compression.budget import Budget
from bertsmith.compression.constraint import AccuracyConstraint, max_drop
from bertsmith.compression.embedding.scoring import AGREEMENT, INDEX, SearchDatasets, search_set
from bertsmith.compression.embedding.student import STEP_SECONDS, QueryData
from bertsmith.compression.output import MeasuredModel
from bertsmith.compression.progress import SearchResult
from bertsmith.compression.qat.schedules import has_rules
from bertsmith.compression.recipe.schema import UNPRUNED, StudentRecipe
from bertsmith.compression.setup import CompressionSetup
from bertsmith.compression.student.job import Validation, train_student
from bertsmith.compression.student.plan import Plan, Pruning, TimeLimit
from bertsmith.compression.student.search import LABELLER_DROP
from bertsmith.distributed.world import ALONE, World
from bertsmith.inference.predictor import Runnable, run
from bertsmith.inference.session import Session
from bertsmith.options import CompressOptions
from bertsmith.results import Candidate
from bertsmith.tasks.comparison import losses
from bertsmith.tasks.head import make_head
from bertsmith.training.checkpoints import STUDENT_PLAN, Checkpoints
from bertsmith.training.device import choose_device
from bertsmith.training.loop import Stage
from bertsmith.training.metrics_log import MetricsLog

log = logging.getLogger(__name__)

QUERY_SHARE = 0.95  # of the original's score, which a student must keep to answer the queries under --speedup
# Under --minutes, of what is left: for a student that pruning follows, and for one that is all there is to train.
TIME_SHARE, TIME_SHARE_ALONE = 0.2, 0.9


def with_index(
    setup: CompressionSetup, original: MeasuredModel | None, world: World
) -> tuple[CompressionSetup, MeasuredModel | None]:
    """Give the searches the original's vectors, against which all candidates are scored."""
    datasets = setup.student.datasets
    assert isinstance(datasets, SearchDatasets)
    first, *others = datasets.evaluations
    sent = world.broadcast({"vectors": torch.from_numpy(original.export.logits)} if original else {})
    vectors = {first: sent["vectors"].numpy()}
    if original:
        vectors |= {name: run(original.export.session, datasets.evaluations[name].tokens) for name in others}
    datasets = datasets.with_original(vectors, original.test_predictions if original else None)
    teacher, student = (replace(each, datasets=datasets) for each in (setup.teachers[0], setup.student))
    return replace(setup, teachers=[teacher], student=student), original and replace(original, datasets=datasets)


@dataclass(frozen=True)
class _Choice:
    name: str
    result: SearchResult
    export: OnnxModel
    speedup: float
    score: float
    within_drop: bool


class EmbedderSearch:
    """Takes `StudentSearch`'s place in the pipeline, in the first process alone."""

    def __init__(
        self, setup: CompressionSetup, options: CompressOptions, original: MeasuredModel, budget: Budget, out: Path
    ) -> None:
        self._setup, self._options, self._original, self._budget, self._out = setup, options, original, budget, out
        self._task, self._data = original.datasets.task, search_set(original.datasets.validation)
        self._checkpoints, self._plan = Checkpoints(out, None, ALONE, STUDENT_PLAN), Plan()
        if saved := self._checkpoints.latest():
            self._plan.load_state_dict(saved["plan"])
        budget.at_least(self._plan.seconds)
        self._judges = options.targets_max_drop
        queries = self._data.tokens.take(np.arange(len(self._data.queries)))
        self._timed = queries if setup.method == "student" else original.texts.training
        fp32, int8 = (replace(setup.recipe, rounds=UNPRUNED, int8=each, student=None) for each in (False, True))
        score = self._data.score(original.export.logits)
        self._fp32 = _Choice("fp32 encoder", SearchResult(setup.student.model, fp32), original.export, 1.0, score, True)
        self._int8 = self._measure("int8 encoder", SearchResult(setup.student.model, int8))
        # Rounding swaps only documents that were nearly ties, whose judgments say little of it.
        agreement = self._task.metrics(self._int8.export.logits, self._data)
        self._int8_loss = 1 - min(agreement[AGREEMENT], agreement[INDEX + AGREEMENT])
        self._int8 = replace(self._int8, within_drop=self._int8.within_drop or self._int8_loss <= max_drop(options))

    def train_students(self, lines: MetricsLog) -> Pruning:
        """Train the student, and say whether the encoder is to be pruned then."""
        plan, data = self._plan, self._student_data()
        if not plan.students:
            plan.students.append(self._student_recipe(data))
            self._save()
        self._student = self._train(plan.students[0], data, lines)
        if not plan.pruning:
            self._budget.at_least(plan.seconds + self._student.result.train_seconds)
            plan.pruning = "search" if self._pruning_can_pay() else "none"
            self._save()
        return plan.pruning

    def choose(self, pruned: SearchResult | None) -> SearchResult:
        """Choose what answers documents, and whether the student answers the queries beside it."""
        student, target, recipe = self._student, self._options.speedup, self._setup.recipe
        choices = [self._fp32, self._int8, student]
        if pruned and pruned.encoder:
            measured = self._measure("pruned encoder", pruned, judge=False)
            choices.append(replace(measured, within_drop=pruned.within_drop))
        if self._setup.method == "student":
            best = student
        elif self._options.recipe:
            best = choices[-1] if pruned else self._int8 if recipe.exports_int8 else self._fp32
        elif not target:
            best = max((each for each in choices if each.within_drop), key=lambda each: each.speedup)
        elif fast := [each for each in choices if each.speedup >= target]:
            best = max(fast, key=lambda each: each.score)
        else:
            best = max(choices, key=lambda each: each.speedup)
        tried = [
            Candidate(
                name=each.name,
                speedup=each.speedup,
                score=each.score,
                steps=each.result.steps,
                accepted=each.within_drop if self._judges else None,
            )
            for each in (self._int8, student)
        ]
        result = replace(
            best.result,
            candidates=(*tried, *(pruned.candidates if pruned else ())),
            steps=student.result.steps + (pruned.steps if pruned else 0),
            train_seconds=student.result.train_seconds + (pruned.train_seconds if pruned else 0),
            within_drop=best.within_drop or not self._judges,
            throughputs=(self._original_rate, self._original_rate * best.speedup),
        )
        return result if best is student else self._with_query_side(result, best)

    def _with_query_side(self, result: SearchResult, encoder: _Choice) -> SearchResult:
        """Add the student if its queries find enough, both in the original's index and among the encoder's vectors."""
        student, data, whole = self._student.result, self._data, self._fp32.score
        original, queries = data.by_query(data.original)[data.metric], self._student.export.logits
        indexes = (data.with_queries(each.export.logits, queries) for each in (self._fp32, encoder))
        drops = [original - data.by_query(each)[data.metric] for each in indexes]
        kept = 1 - max(float(each.mean()) for each in drops) / whole if whole else 0.0
        if self._judges:  # as for any candidate, the drop plus one standard error
            ships = all(each.mean() + each.std() / np.sqrt(len(each)) <= max_drop(self._options) for each in drops)
        else:
            ships = bool(self._options.recipe) or kept >= QUERY_SHARE
        result = replace(result, query_share=(kept, None if self._judges or self._options.recipe else QUERY_SHARE))
        if not ships:
            return result
        assert student.recipe.student
        recipe = replace(result.recipe, student=replace(student.recipe.student, queries_only=True))
        return replace(result, recipe=recipe, query_student=student.student)

    def _student_data(self) -> QueryData:
        device, teacher = choose_device(self._options.device), self._original.model
        graph = (self._int8 if self._int8_loss <= LABELLER_DROP else self._fp32).export.graph
        labeller: Runnable = (
            Session(graph, goal="throughput") if device.type == "cpu" else teacher.classifier().to(device)
        )
        return QueryData(self._setup.teachers[0], labeller, self._options.seed)

    def _student_recipe(self, data: QueryData) -> StudentRecipe:
        options, limit = self._options, None
        if replayed := self._setup.recipe.student:
            return replace(replayed, steps=options.steps or replayed.steps)
        if options.minutes:
            share = TIME_SHARE_ALONE if self._setup.method == "student" else TIME_SHARE
            tokens_per_second = self._original_rate * self._int8.speedup * self._timed.lengths.mean()
            limit = TimeLimit(share * self._budget.seconds_left(ALONE), tokens_per_second, STEP_SECONDS)
        return data.plan(options, limit)

    def _train(self, recipe: StudentRecipe, data: QueryData, lines: MetricsLog) -> _Choice:
        original, vectors = self._original, self._original.export.logits
        log.info("Student: a vector for each token and a convolution, no attention")
        task_head = replace(make_head(self._task, self._data, smoothing=0), unit=float(np.sqrt(np.mean(vectors**2))))
        stage = Stage(1, int(max((line["step"] for line in lines.lines()), default=0)), lines, "student")
        validation = Validation(self._data, vectors)
        network, state = train_student(
            original.model.classifier(), data, recipe, task_head, validation, self._options, self._out, stage
        )
        whole = self._fp32.result
        result = replace(whole, recipe=replace(whole.recipe, student=recipe), student=network)
        return self._measure("student", replace(result, steps=state.steps, train_seconds=state.seconds))

    def _pruning_can_pay(self) -> bool:
        recipe, target = self._setup.recipe, self._options.speedup
        if self._options.recipe:
            return self._setup.method != "student" and (recipe.rounds != UNPRUNED or has_rules(recipe))
        if self._setup.method == "student" or self._budget.is_out_of_time(ALONE):
            return False
        return self._int8.speedup < target if target else self._int8.within_drop and not self._student.within_drop

    def _measure(self, name: str, result: SearchResult, *, judge: bool = True) -> _Choice:
        """Export, time and score a candidate. Its score is the lower one, of its own vectors and against the index."""
        assert result.encoder
        original, task, data = self._original, self._task, self._data
        network, int8 = result.student or result.encoder.classifier(), result.recipe.exports_int8
        export = original.texts.export(network, int8=int8, processor=self._options.processor)
        rates = result.throughputs or serving_throughputs(original.export.session, export.session, self._timed)
        self._original_rate, rate = rates
        drop = max(losses(task, data.original, export.logits, data, selection=each).mean() for each in (False, True))
        score, speedup = self._fp32.score - float(drop), rate / self._original_rate
        log.info(f"The {name} gives {score:.2%} at {speedup:.1f} times the throughput")
        constraint = AccuracyConstraint(task, original.export, data, None, max_drop(self._options), None)
        return _Choice(name, result, export, speedup, score, judge and self._judges and constraint.accepts(export))

    def _save(self) -> None:
        plan = self._plan
        plan.seconds = self._budget.elapsed
        self._checkpoints.save(len(plan.students) + bool(plan.pruning), {"plan": plan}, per_rank=set())
