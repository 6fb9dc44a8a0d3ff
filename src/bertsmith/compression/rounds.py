"""Run the rounds of pruning one after another, so that a stopped search can resume."""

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
    """The loop of pruning: propose a round, prune, distil, measure, and keep or drop the result.

    A kept round's weights are in its own last checkpoint, so resuming replays those rounds without a step.
    Only the first process has a target and a benchmark: it alone proposes and measures.
    """

    def __init__(
        self,
        trainer: DistillationTrainer,
        target: Target | None,
        benchmark: Benchmark | None,
        budget: Budget,
        calibration: Calibration,
        metrics_log: MetricsLog,
    ) -> None:
        self._trainer, self._target, self._benchmark = trainer, target, benchmark
        self._budget, self._calibration = budget, calibration
        self._world, self._metrics_log, self.progress = trainer.distill_data.world, metrics_log, Progress()
        self._checkpoints = Checkpoints(trainer.out, None, self._world, SEARCH)
        self._steps_before = int(self._world.max(max((line["step"] for line in metrics_log.lines()), default=0)))

    def run(self, start: Model, *, keeps_first: bool) -> RoundResult | None:
        """Run all rounds, and return the last that was kept. `keeps_first` keeps the first even if it is rejected."""
        progress, kept = self.progress, None
        if saved := self._checkpoints.latest():
            progress.load_state_dict(saved["progress"])
            self._budget.at_least(progress.seconds)
            for number in progress.kept:
                model = kept.model if kept else start
                kept = self._train(model, self._pruner(model), number)
            self._metrics_log.load_state_dict(saved["log"])
        self._metrics_log.begin()
        model = kept.model if kept else start
        pruner = self._pruner(model)
        while progress.pending or self._plan_next(model, pruner):
            number = progress.number
            trained = self._train(model, pruner, number)
            self._budget.at_least(progress.seconds + trained.outcome.seconds)
            self._decide_on_first(partial(self._measure, trained, always_keep=keeps_first and not kept))
            self._save()
            if number in progress.kept:
                kept, model, pruner = trained, trained.model, self._pruner(trained.model)
            else:
                self._remove_checkpoints(number)
        return kept

    def _plan_next(self, model: Model, pruner: Pruner) -> bool:
        """Choose and save the next round and its steps. Return False if there is none."""
        progress, budget = self.progress, self._budget
        if progress.last or (budget.is_out_of_time(self._world) and progress.kept and self._is_constrained):
            return False
        fraction = self._decide_on_first(partial(self._propose, pruner))["fraction"]
        if not (round := progress.pending):
            return False
        within = partial(self._trainer.steps_within, model=model, pruner=pruner, round=round, number=progress.number)
        progress.pending = replace(round, steps=budget.steps(fraction, progress.steps, within, self._world))
        # If the search's own checkpoint was damaged, this round's checkpoints are of another plan.
        self._remove_checkpoints(progress.number)
        self._save()
        return True

    @property
    def _is_constrained(self) -> bool:
        """Whether the search accepts or rejects rounds by --max-drop, and so can stop after any of them."""
        return self.progress.candidates[-1].accepted is not None

    def _propose(self, pruner: Pruner) -> State:
        assert self._target
        proposal: Proposal | None = self._target.propose(pruner, self.progress)
        if not proposal:
            return {"fraction": 0}
        progress, round = self.progress, proposal.round
        progress.pending, progress.last = round, proposal.last
        dimensions = progress.dimensions[progress.number] = pruner.dimensions(round)
        spec = pruner.prune_and_refit(round, dimensions).spec  # now, so that its time is not taken for training's
        units = f"{format_count(sum(spec.heads), 'head')} and {sum(spec.intermediate_sizes):,} neurons"
        log.info(f"Round {progress.number}: {units}, {spec.hidden_size:,} wide")
        return {"fraction": proposal.part}

    def _train(self, model: Model, pruner: Pruner, number: int) -> RoundResult:
        round = self.progress.kept.get(number, self.progress.pending)
        assert round
        dimensions, first_batch = self.progress.dimensions[number], self.progress.kept_steps(number)
        return self._trainer.train(model, pruner, round, dimensions, self._stage(number), first_batch)

    def _measure(self, trained: RoundResult, *, always_keep: bool) -> State:
        """Export, time and score a round's model, and record whether it is kept."""
        progress, target, benchmark = self.progress, self._target, self._benchmark
        assert target and benchmark and progress.pending
        export = benchmark.export(trained.model.classifier(), int8=self._trainer.recipe.exports_int8)
        before, after = benchmark.throughputs(export.session)
        score = self._trainer.distill_data.score(export.logits, benchmark.before.logits)
        log.info(f"Round {progress.number} gives {score:.2%} at {after / before:.2f} times the throughput")
        accepted, steps = target.accepts(export), progress.kept_steps(progress.number) + trained.outcome.steps
        if always_keep or accepted is not False:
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

    def _decide_on_first(self, decide: Callable[[], State]) -> State:
        """Run `decide` on process 0, and broadcast its result and that process's progress."""
        state = self._world.run_on_first(lambda: decide() | {"progress": self.progress.state_dict()}, no_timeout=True)
        self.progress.load_state_dict(state["progress"])
        return state

    def _save(self) -> None:
        self.progress.seconds = self._budget.elapsed
        sequence_number = 2 * self.progress.number + bool(self.progress.pending)
        self._checkpoints.save(sequence_number, {"progress": self.progress, "log": self._metrics_log}, per_rank=set())

    def _remove_checkpoints(self, number: int) -> None:
        self._world.run_on_first(partial(remove_checkpoints, self._trainer.out, self._stage(number).series))

    def _stage(self, number: int) -> Stage:
        return Stage(number, self._steps_before + self.progress.steps, self._metrics_log)

    def _pruner(self, model: Model) -> Pruner:
        device = self._trainer.distill_data.teachers[0].network.device
        network = model.classifier().requires_grad_(False).to(device)
        return Pruner(network, self._calibration, self._trainer.options.seed)
