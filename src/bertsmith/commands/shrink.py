"""What `compress` and `build` share: from a trained model to a small model.onnx, measured before and after."""

import logging
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bertsmith.commands.inputs import Sets
from bertsmith.compression.calibration import divide
from bertsmith.compression.search import LEAST_SHARE, DropJudge, Pruner, share_for_speedup, smallest_accepted
from bertsmith.compression.timing import latencies_ms, throughputs
from bertsmith.model.classifier import Classifier
from bertsmith.model.export import write_onnx
from bertsmith.model.folder import Model
from bertsmith.options import BuildOptions, CompressOptions
from bertsmith.results import CompressResult, Measurement
from bertsmith.runtime.hub import ONNX_FILE
from bertsmith.runtime.predictor import run
from bertsmith.runtime.session import Session
from bertsmith.scoring.comparison import drop_interval, losses
from bertsmith.training.hardware import choose_device

log = logging.getLogger(__name__)

DEFAULT_MAX_DROP = 1.0
SAMPLE_ROWS = 16
SPEED_ATTEMPTS = 3


def shrink(model: Model, sets: Sets, options: CompressOptions | BuildOptions, out: Path) -> CompressResult:
    original = model.classifier().requires_grad_(False).to(choose_device(options.device))
    shrinker = _Shrinker(original, sets, options.seed, out / ONNX_FILE)
    if options.speedup is None:
        after, rates = shrinker.to_drop(DEFAULT_MAX_DROP if options.max_drop is None else options.max_drop)
    else:
        after, rates = shrinker.to_speedup(options.speedup)
    model.holding(after.network).save(out)
    return _compare([shrinker.before, after], rates, sets, options)


@dataclass(frozen=True)
class _Export:
    """A network, and its ONNX file as reloaded."""

    network: Classifier
    int8: bool
    session: Session
    bytes: int


class _Shrinker:
    """Each way to a target leaves its file at `path`, and returns it with the throughputs before and after."""

    def __init__(self, original: Classifier, sets: Sets, seed: int, path: Path) -> None:
        self._texts, self._sets, self._path = sets.training.tokens, sets, path
        calibration, self._unlabelled = divide(self._texts, seed)
        self._pruner = Pruner(original, sets.task.name, calibration, seed)
        self._sample = calibration.take(np.arange(min(SAMPLE_ROWS, len(calibration))))
        with TemporaryDirectory() as scratch:
            self.before = self._export(original, Path(scratch, ONNX_FILE), int8=False)

    def to_drop(self, points: float) -> tuple[_Export, list[float]]:
        task, evaluation = self._sets.task, self._sets.steering
        rows = len(evaluation.tokens)
        if rows * points / 100 < 3:  # the rule of three: n rows without a loss leave room for 3 / n
            log.warning(
                f"{rows:,} evaluation rows are too few to show a drop of {points:g}. "
                "Read the interval below the result, or give a larger --eval."
            )
        judge = DropJudge(task, self.before.session, evaluation, self._unlabelled, points / 100)
        if found := smallest_accepted(self._pruner, judge.accepts):
            return self._keep(found, int8=True)
        log.warning(f"Even int8 alone may lose more than {points:g} points, so the model stays whole and in fp32.")
        return self._keep(self.before.network, int8=False)

    def to_speedup(self, target: float) -> tuple[_Export, list[float]]:
        most = 1.0
        for _ in range(SPEED_ATTEMPTS):  # only the file as reloaded counts, and it can fall short of its trial
            share = share_for_speedup(self._pruner, self.before.session, self._texts, target, most)
            after, rates = self._keep(self._pruner.fitted(share), int8=True)
            if rates[1] / rates[0] >= target or share == LEAST_SHARE:
                break
            most = max(LEAST_SHARE, 0.95 * share)
        return after, rates

    def _keep(self, network: Classifier, *, int8: bool) -> tuple[_Export, list[float]]:
        after = self._export(network, self._path, int8=int8)
        return after, throughputs([self.before.session, after.session], self._texts)

    def _export(self, network: Classifier, path: Path, *, int8: bool) -> _Export:
        write_onnx(network, path, self._sample, int8=int8)
        return _Export(network, int8, Session(path), path.stat().st_size)


def _compare(
    exports: list[_Export], rates: list[float], sets: Sets, options: CompressOptions | BuildOptions
) -> CompressResult:
    latencies = latencies_ms([export.session for export in exports], sets.training.tokens)
    task, steering = sets.task, sets.steering
    old, new = (run(export.session, steering.tokens, task.decide) for export in exports)
    before, after = (
        Measurement(bytes=export.bytes, examples_per_second=rate, latency_ms=ms, **sets.scores(export.session, found))
        for export, found, rate, ms in zip(exports, (old, new), rates, latencies, strict=True)
    )
    speedup = rates[1] / rates[0]
    met = options.speedup is None or speedup >= options.speedup
    if not met:
        log.warning(f"--speedup {options.speedup:g} cannot be met here. Kept the fastest found: {speedup:.1f} times.")
    return CompressResult(
        before=before,
        after=after,
        speedup=speedup,
        target_met=met,
        agreement=task.agreement(old, new, steering),
        drop_interval=None
        if steering.targets is None
        else drop_interval(losses(task, old, new, steering), options.seed),
        drop_metric=task.metric,
        int8=exports[1].int8,
        heads=exports[1].network.spec.heads,
        widths=exports[1].network.spec.widths,
    )
