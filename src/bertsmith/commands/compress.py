"""bertsmith compress"""

import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bertsmith.commands.inputs import Files, Sets, with_length
from bertsmith.commands.run_folder import RunFolder
from bertsmith.commands.verb import verb
from bertsmith.compression.calibration import divide
from bertsmith.compression.search import LEAST_SHARE, DropJudge, Pruner, share_for_speedup, smallest_accepted
from bertsmith.compression.timing import latencies_ms, throughputs
from bertsmith.data.labels import matches
from bertsmith.errors import InputError
from bertsmith.model.export import check_size, write_onnx
from bertsmith.model.folder import Model, open_model
from bertsmith.options import BuildOptions, CompressOptions
from bertsmith.results import CompressResult, Measurement
from bertsmith.runtime.hub import ONNX_FILE, locate
from bertsmith.runtime.manifest import read_manifest
from bertsmith.runtime.predictor import all_logits
from bertsmith.runtime.session import Session
from bertsmith.scoring.comparison import agreement, drop_interval, losses
from bertsmith.training.hardware import choose_device

log = logging.getLogger(__name__)

DEFAULT_MAX_DROP = 1.0
SAMPLE_ROWS = 16
SPEED_ATTEMPTS = 3


@verb(CompressOptions)
def compress(options: CompressOptions) -> CompressResult:
    choose_device(options.device)
    manifest = read_manifest(locate(options.model))
    files = Files.read(options, manifest.columns if manifest else None)
    if options.speedup is None and files.data.labels is None and not files.evaluations:
        raise InputError(
            f"{options.data} has no labels to measure a drop with. Give --label or --eval, or use --speedup."
        )
    run = RunFolder("compress", options, files.fingerprints(), CompressResult, [ONNX_FILE])
    if run.earlier_result:
        return run.earlier_result

    model = with_length(open_model(options.model), options.max_length, files.data.columns)
    model.classifier()  # refuses a model with no trained head
    check_size(model, int8=False)
    if (
        options.speedup
        and options.label is None
        and files.data.labels
        and not matches(files.data, model.manifest.labels)
    ):
        log.warning(f"The column {files.data.columns.label!r} holds none of the model's classes, and is not used.")
        files = replace(files, data=replace(files.data, labels=None, columns=replace(files.data.columns, label=None)))
    model = replace(model, manifest=replace(model.manifest, columns=model.manifest.columns or files.data.columns))
    held_out = files.held_out(model.manifest.held_out, options.seed)
    if held_out.rows and held_out is not model.manifest.held_out:
        log.warning(
            f"{model.name} may have been trained on the rows of {options.data}, which would hide the accuracy lost. "
            "Give --eval with rows that it has not seen."
        )
    sets = Sets.encode(files, held_out, model)
    run.start()
    return run.finish(shrink(model, sets, options, run.path))


def shrink(model: Model, sets: Sets, options: CompressOptions | BuildOptions, out: Path) -> CompressResult:
    original = model.classifier().requires_grad_(False).to(choose_device(options.device))
    texts, steering = sets.training.tokens, sets.steering
    calibration, unlabelled = divide(texts, options.seed)
    pruner = Pruner(original, calibration, options.seed)
    sample = calibration.take(np.arange(min(SAMPLE_ROWS, len(calibration))))
    with TemporaryDirectory() as scratch:
        write_onnx(original, Path(scratch, ONNX_FILE), sample, int8=False)
        baseline, baseline_bytes = Session(Path(scratch, ONNX_FILE)), Path(scratch, ONNX_FILE).stat().st_size

    if options.speedup is None:
        largest = DEFAULT_MAX_DROP if options.max_drop is None else options.max_drop
        if len(steering.targets) * largest < 300:  # the rule of three: n rows without a loss leave room for 3 / n
            log.warning(
                f"{len(steering.targets):,} evaluation rows are too few to show a drop of {largest:g}. "
                "Read the interval below the result, or give a larger --eval."
            )
        found = smallest_accepted(
            pruner, DropJudge(baseline, steering.tokens, steering.targets, unlabelled, largest / 100).accepts
        )
        network, int8 = found or original, found is not None
        if not int8:
            log.warning(f"Even int8 alone may lose more than {largest:g} points, so the model stays whole and in fp32.")
        write_onnx(network, out / ONNX_FILE, sample, int8=int8)
        rates = throughputs([baseline, Session(out / ONNX_FILE)], texts)
    else:
        most, int8 = 1.0, True
        for _ in range(SPEED_ATTEMPTS):  # only the file as reloaded counts, and it can fall short of its trial
            share = share_for_speedup(pruner, baseline, texts, options.speedup, most)
            network = pruner.fitted(share)
            write_onnx(network, out / ONNX_FILE, sample, int8=True)
            rates = throughputs([baseline, Session(out / ONNX_FILE)], texts)
            if rates[1] / rates[0] >= options.speedup or share == LEAST_SHARE:
                break
            most = max(LEAST_SHARE, 0.95 * share)
    model.holding(network).save(out)

    sessions, sizes = [baseline, Session(out / ONNX_FILE)], [baseline_bytes, (out / ONNX_FILE).stat().st_size]
    logits = [all_logits(session, steering.tokens) for session in sessions]
    before, after = (
        Measurement(bytes=size, examples_per_second=rate, latency_ms=latency, **sets.scores(session, known))
        for session, known, size, rate, latency in zip(
            sessions, logits, sizes, rates, latencies_ms(sessions, texts), strict=True
        )
    )
    speedup = rates[1] / rates[0]
    if options.speedup and speedup < options.speedup:
        log.warning(
            f"--speedup {options.speedup:g} cannot be met here. Kept the fastest model found: {speedup:.1f} times."
        )
    return CompressResult(
        before=before,
        after=after,
        speedup=speedup,
        target_met=options.speedup is None or speedup >= options.speedup,
        agreement=agreement(*logits),
        drop_interval=drop_interval(losses(logits[0], logits[1], steering.targets), options.seed)
        if steering.has_labels
        else None,
        int8=int8,
        heads=network.spec.heads,
        widths=network.spec.widths,
    )
