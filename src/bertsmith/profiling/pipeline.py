"""Profiling, from the options to a timing of each exchange and a recommendation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from bertsmith.choices import EXCHANGE_NAMES
from bertsmith.data.splits import HeldOut
from bertsmith.data.tokens import Tokens
from bertsmith.distributed.cost import choose
from bertsmith.distributed.environment import launched_processes
from bertsmith.distributed.world import World
from bertsmith.errors import InputError
from bertsmith.finetuning import pipeline as finetuning
from bertsmith.finetuning.datasets import DataFiles, Datasets, Split
from bertsmith.finetuning.job import Evaluator, supervised_job
from bertsmith.finetuning.start import default_beta1
from bertsmith.flags import as_list
from bertsmith.inference.files import atomic, write_json
from bertsmith.kernels.runtime import keep_freed_memory
from bertsmith.model.io.folder import Model, open_model
from bertsmith.options import FinetuneOptions, ProfileOptions
from bertsmith.profiling.steps import forecasts, summarize_timings, time_modes
from bertsmith.registry import DEFAULT_TASK
from bertsmith.report.profile.page import profile_page
from bertsmith.results import NO_EXCHANGE, ExchangeTiming, ProfileResult
from bertsmith.runs.folder import REPORT_FILE, TIMINGS_FILE, RunFolder
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.head import make_head
from bertsmith.training.device import choose_device
from bertsmith.training.forecast import Forecaster
from bertsmith.training.job import TrainingState
from bertsmith.training.optimizer import trainable
from bertsmith.training.plan import AUTOMATIC, list_modes
from bertsmith.training.updates import TrainingSetup, full_name

SYNTHETIC_BATCHES = 8


@dataclass(frozen=True)
class ProfileInputs:
    files: DataFiles | None
    cluster: dict[str, Any]

    def fingerprints(self) -> dict[str, Any]:
        return (self.files.fingerprints() if self.files else {}) | {"cluster": self.cluster}


def read_inputs(options: ProfileOptions) -> ProfileInputs:
    """Read the data, and note the cluster's settings: training may resume with others, but timings are tied to them."""
    cluster: dict[str, Any] = {
        "processes": options.workers or launched_processes() or 1,
        "bucket_mb": options.bucket_mb,
    }
    cluster |= {"device": choose_device(options.device).type, "accumulate": options.accumulate}
    return ProfileInputs(finetuning.read_files(_as_finetuning(options)) if options.data else None, cluster)


def _as_finetuning(options: ProfileOptions) -> FinetuneOptions:
    shared = {field.name for field in fields(FinetuneOptions)} & vars(options).keys()
    return FinetuneOptions(**{name: getattr(options, name) for name in shared})


def exchanges_to_time(options: ProfileOptions) -> list[str]:
    """Return the exchanges to profile, always with all-reduce as the baseline."""
    given = ",".join(as_list(options.exchanges) or [EXCHANGE_NAMES])
    # A comma before a number belongs to an argument, as in powersgd:4,10.
    names = [full_name(name) for name in re.split(r",(?!\s*\d)", given) if name.strip() not in ("", NO_EXCHANGE)]
    if "auto" in names:
        raise InputError("--exchanges takes fixed ones. Leave out auto: the result's recommendation stands for it.")
    return list(
        dict.fromkeys(name.partition(",")[0] for name in ["allreduce", *names])
    )  # without PowerSGD's dense steps


def prepare(inputs: ProfileInputs, options: ProfileOptions) -> tuple[Model, Datasets]:
    """Load the model and its rows. Without data, or with --length, the rows are synthetic."""
    if inputs.files:
        model, datasets = finetuning.prepare(inputs.files, _as_finetuning(options))
    else:
        assert options.model
        model = open_model(options.model).for_task(DEFAULT_TASK, ["0", "1"], keep_head=False)
        ids = np.arange(model.tokenizer.get_vocab_size())
        every_token = Dataset(Tokens(ids, np.zeros_like(ids), np.ones_like(ids)), ids, ids % 2)
        split = Split(HeldOut("", []), unseen=True)
        datasets = Datasets(model.manifest.make_task(), split, every_token, {"every token": every_token}, None)
    if options.length is None:
        return model, datasets
    if options.length > (limit := model.manifest.length_limit):
        raise InputError(f"--length {options.length} is more than this model can read. Give at most {limit}.")
    # The real rows stay among the evaluations, so that as many embedding rows are trained as would be.
    synthetic = _sample_rows(datasets.training, options.length, SYNTHETIC_BATCHES * options.batch_size)
    return model, replace(datasets, training=synthetic, evaluations={"real": datasets.training})


def _sample_rows(real: Dataset, length: int, rows: int) -> Dataset:
    """Sample rows of one length from the real tokens and targets."""
    rng, size = np.random.default_rng(0), rows * length
    word_starts = None if real.tokens.word_starts is None else np.ones(size, bool)
    tokens = Tokens(rng.choice(real.tokens.ids, size), np.zeros(size, np.int8), np.full(rows, length), word_starts)
    return Dataset(tokens, np.arange(rows), rng.choice(real.truth, tokens.answers.sum()))


def make_setup(model: Model, datasets: Datasets, tuning: FinetuneOptions, world: World) -> TrainingSetup:
    """Set up the job as fine-tuning does, but for the head's initialization, which has no bearing on time."""
    task_head = make_head(datasets.task, datasets.training, tuning.label_smoothing)
    network = finetuning.build_network(model, task_head, tuning)
    evaluator = Evaluator(network, task_head, datasets.validation, world)
    job = supervised_job(network, task_head, datasets.training, evaluator, tuning, world, lambda: None)
    job.keep_used_rows()
    return TrainingSetup(job, tuning, world, tuning.seed, default_beta1)


@dataclass(frozen=True)
class Profile:
    result: ProfileResult
    steps: list[dict[str, Any]]  # every timed step of every process

    def write(self, run: RunFolder[Any]) -> ProfileResult:
        write_json(run.path / TIMINGS_FILE, {"exchanges": self.steps})
        shown = "a local model" if Path(self.result.model).is_dir() else self.result.model  # the page gets passed on
        with atomic(run.path / REPORT_FILE) as file:
            file.write_text(profile_page(replace(self.result, model=shown)), encoding="utf-8")
        return self.result


def profile(model: Model, datasets: Datasets, options: ProfileOptions, world: World) -> Profile | None:
    """Time the steps in all processes. Only the first gets the timings."""
    modes = list_modes([NO_EXCHANGE, *exchanges_to_time(options)])
    setup = make_setup(model, datasets, _as_finetuning(options), world)
    with keep_freed_memory():
        forecaster = Forecaster.fit(setup)
        own = time_modes(setup, modes, options.steps, options.rounds)
    by_rank = [state["timings"] for state in world.gather({"timings": list(own.values())})]
    if not world.first:
        return None
    by_mode = dict(zip(modes, zip(*by_rank, strict=True), strict=True))
    timings = [summarize_timings(mode, rank_timings, forecaster) for mode, rank_timings in by_mode.items()]
    (name, overlap), reason = _recommend(
        timings, exchanges_to_time(options) if options.exchanges else AUTOMATIC, world.size
    )
    result = ProfileResult(
        model=model.name,
        processes=world.size,
        device=choose_device(options.device).type,
        batch_size=options.batch_size,
        tokens_per_step=mean(setup.job.step(TrainingState(steps=n + 1)).tokens for n in range(options.steps)),
        parameters=sum(weight.numel() for weight in trainable(setup.job.network).values()),
        latency_ms=1000 * forecaster.link.latency if world.size > 1 else None,
        bandwidth_mbit=forecaster.link.mbit if world.size > 1 else None,
        exchanges=timings,
        recommended=name,
        recommended_overlap=overlap,
        reason=reason,
        forecasts=forecasts(forecaster, modes, world.size),
    )
    steps = [{"name": mode[0], "overlap": mode[1], "processes": each} for mode, each in by_mode.items()]
    return Profile(result, steps)


def _recommend(timings: list[ExchangeTiming], names: Sequence[str], processes: int) -> tuple[tuple[str, bool], str]:
    """Choose among the exchanges that keep AdamW, and give the reason."""
    if processes == 1:
        return ("allreduce", True), "One process has no link to measure. Add --workers, or start it with torchrun."
    candidates = set(names) - {"signsgd"}
    times = {(each.name, each.overlap): each.step_ms for each in timings if each.name in candidates}
    mode = choose(times)
    if mode[0] == "allreduce":
        return mode, f"Of {', '.join(names)}, none that keeps AdamW saves enough of a step here."
    plain = min(ms for (name, _), ms in times.items() if name == "allreduce")
    return mode, f"A step takes {times[mode]:,.0f} ms, against {plain:,.0f} ms with all-reduce. Check its accuracy."
