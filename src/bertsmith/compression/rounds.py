"""The rounds of a compression, one after another, in a way that can be resumed."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bertsmith.compression.benchmark import Benchmark
from bertsmith.compression.budget import Budget
from bertsmith.compression.distill.trainer import DistillationTrainer, RoundResult
from bertsmith.compression.progress import Progress
from bertsmith.compression.prune.calibration import Calibration
from bertsmith.compression.prune.pruner import Pruner
from bertsmith.compression.search import Proposal, Target
from bertsmith.data.formats.table import format_count
from bertsmith.distributed.world import State
from bertsmith.model.io.folder import Model
from bertsmith.results import Candidate
from bertsmith.training.checkpoints import SEARCH, Checkpoints, remove_checkpoints
from bertsmith.training.loop import Stage
from bertsmith.training.metrics_log import MetricsLog

log = logging.getLogger(__name__)


class Rounds:
    """A kept round's weights are in its own last checkpoint, so resuming goes through those rounds without a step."""

    def __init__(
        self,
        trainer: DistillationTrainer,
        target: Target | None,
        benchmark: Benchmark | None,
        budget: Budget,
        calibration: Calibration,
        lines: MetricsLog,
    ) -> None:
        """Only the first process has a target and a benchmark: it alone proposes and measures."""
        self._trainer, self._target, self._benchmark = trainer, target, benchmark
        self._budget, self._calibration = budget, calibration
        self._world, self._lines, self.progress = trainer.distill_data.world, lines, Progress()
        self._checkpoints = Checkpoints(trainer.out, None, self._world, SEARCH)
        self._steps_before = int(self._world.max(max((line["step"] for line in lines.lines()), default=0)))

    def run(self, start: Model, *, keeps_first: bool) -> RoundResult | None:
        """The last round that was kept, if any. With `keeps_first`, there is no going back to the start."""
        progress, kept = self.progress, None
        if saved := self._checkpoints.latest():
            progress.load_state_dict(saved["progress"])
            self._budget.add_earlier(progress.seconds)
            for number in progress.kept:
                model = kept.model if kept else start
                kept = self._train(model, self._pruner(model), number)
            self._lines.load_state_dict(saved["log"])
        self._lines.begin()
        model = kept.model if kept else start
        pruner = self._pruner(model)
        while progress.pending or self._plan_next(model, pruner):
            number = progress.number
            trained = self._train(model, pruner, number)
            self._budget.at_least(progress.seconds + trained.outcome.seconds)
            self._agree(partial(self._examine, trained, keeps=keeps_first and not kept))
            self._save()
            if number in progress.kept:
                kept, model, pruner = trained, trained.model, self._pruner(trained.model)
            else:
                self._forget(number)
        return kept

    def _plan_next(self, model: Model, pruner: Pruner) -> bool:
        progress, budget = self.progress, self._budget
        if progress.last or (budget.is_out_of_time(self._world) and progress.kept and self._judged):
            return False
        part = self._agree(partial(self._propose, pruner))["part"]
        if not (round := progress.pending):
            return False
        within = partial(self._trainer.steps_within, model=model, pruner=pruner, round=round, number=progress.number)
        progress.pending = replace(round, steps=budget.steps(part, progress.steps, within, self._world))
        self._forget(progress.number)  # if the search's own checkpoint was damaged, they are of another plan
        self._save()
        return True

    @property
    def _judged(self) -> bool:
        """Such a search can stop after any round."""
        return self.progress.candidates[-1].accepted is not None

    def _propose(self, pruner: Pruner) -> State:
        assert self._target
        proposal: Proposal | None = self._target.propose(pruner, self.progress)
        if not proposal:
            return {"part": 0}
        progress, round = self.progress, proposal.round
        progress.pending, progress.last = round, proposal.last
        dimensions = progress.dimensions[progress.number] = pruner.dimensions(round)
        spec = pruner.prune_and_refit(round, dimensions).spec  # now, so that its time is not taken for training's
        units = f"{format_count(sum(spec.heads), 'head')} and {sum(spec.intermediate_sizes):,} neurons"
        log.info(f"Round {progress.number}: {units}, {spec.hidden_size:,} wide")
        return {"part": proposal.part}

    def _train(self, model: Model, pruner: Pruner, number: int) -> RoundResult:
        round = self.progress.kept.get(number, self.progress.pending)
        assert round
        dimensions, first_batch = self.progress.dimensions[number], self.progress.kept_steps(number)
        return self._trainer.train(model, pruner, round, dimensions, self._stage(number), first_batch)

    def _examine(self, trained: RoundResult, *, keeps: bool) -> State:
        progress, target, benchmark, distill_data = (
            self.progress,
            self._target,
            self._benchmark,
            self._trainer.distill_data,
        )
        assert target and benchmark and progress.pending
        export = benchmark.export(trained.model.classifier(), int8=self._trainer.recipe.exports_int8)
        before, after = benchmark.throughputs(export.session)
        score = distill_data.score(export.logits, benchmark.before.logits)
        log.info(f"Round {progress.number} gives {score:.2%} at {after / before:.2f} times the throughput")
        accepted, steps = target.accepts(export), progress.kept_steps(progress.number) + trained.outcome.steps
        if keeps or accepted is not False:
            progress.kept[progress.number], progress.throughputs = progress.pending, [before, after]
        else:
            progress.refused.append(replace(progress.pending, steps=None))
        name = f"round {progress.number}"
        progress.candidates.append(
            Candidate(name=name, speedup=after / before, score=score, steps=steps, accepted=accepted)
        )
        progress.pending = None
        progress.steps += trained.outcome.steps
        progress.train_seconds += trained.outcome.seconds
        return {}

    def _agree(self, decide: Callable[[], State]) -> State:
        """Process 0 changes its progress, and the others follow."""
        told = self._world.run_on_first(lambda: decide() | {"progress": self.progress.state_dict()}, no_timeout=True)
        self.progress.load_state_dict(told["progress"])
        return told

    def _save(self) -> None:
        self.progress.seconds = self._budget.elapsed
        moment = 2 * self.progress.number + bool(self.progress.pending)
        self._checkpoints.save(moment, {"progress": self.progress, "log": self._lines}, per_rank=set())

    def _forget(self, number: int) -> None:
        self._world.run_on_first(partial(remove_checkpoints, self._trainer.out, self._stage(number).series))

    def _stage(self, number: int) -> Stage:
        return Stage(number, self._steps_before + self.progress.steps, self._lines)

    def _pruner(self, model: Model) -> Pruner:
        distill_data = self._trainer.distill_data
        network = model.classifier().requires_grad_(False).to(distill_data.teachers[0].network.device)
        return Pruner(network, self._calibration, self._trainer.options.seed)
