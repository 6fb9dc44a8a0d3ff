"""bertsmith finetune"""

import logging
from dataclasses import replace
from typing import Any

from bertsmith.commands.inputs import Files, Sets, with_length
from bertsmith.commands.run_folder import METRICS_FILE, RunFolder
from bertsmith.commands.verb import verb
from bertsmith.data.header import shown
from bertsmith.data.labels import class_names, fits
from bertsmith.data.splits import HeldOut
from bertsmith.model.folder import Model, open_model
from bertsmith.options import FinetuneOptions
from bertsmith.results import FinetuneResult
from bertsmith.tasks.classification import classification_job
from bertsmith.tasks.probe import start_from_probe
from bertsmith.tasks.start import default_epochs, default_rate, starting_network
from bertsmith.training.hardware import choose_device, choose_dtype
from bertsmith.training.loop import train

log = logging.getLogger(__name__)


@verb(FinetuneOptions)
def finetune(options: FinetuneOptions) -> FinetuneResult:
    files = Files.read(options)
    with RunFolder("finetune", options, files.fingerprints(), FinetuneResult, [METRICS_FILE]) as run:
        if run.earlier_result:
            return run.earlier_result
        model, result = tune(*prepare(files, options), options, run)
        model.save(run.path)
        return run.finish(result)


def prepare(files: Files, options: FinetuneOptions) -> tuple[Model, Sets]:
    """The start model with the data's labels, and with its own head only if that was trained for the same ones."""
    choose_dtype(options.precision, choose_device(options.device))
    labels = class_names(files.data)
    model = with_length(open_model(options.model), options.max_length, files.data.columns)
    weights = model.weights
    if model.manifest.labels and not options.new_head and fits(files.data, model.manifest.labels):
        level = logging.INFO if labels == model.manifest.labels else logging.WARNING
        labels = model.manifest.labels
        log.log(level, f"{model.name} keeps its head and its classes, {shown(labels, 5)}. For others, add --new-head.")
    else:
        weights = {name: weight for name, weight in weights.items() if not name.startswith("head.")}
    held_out = files.held_out(model.manifest.held_out, options.seed)
    # If the start model was trained on all of these rows, none is unseen, whichever are held out now.
    all_seen = HeldOut(held_out.texts_fingerprint, [])
    unseen = all_seen if model.manifest.held_out == all_seen else held_out
    manifest = replace(model.manifest, labels=labels, columns=files.data.columns, held_out=unseen)
    model = replace(model, weights=weights, manifest=manifest)
    log.info(f"Classification of {len(files.data.texts):,} rows into {len(labels)} classes, from {model.name}")
    return model, Sets.encode(files, held_out, model)


def tune(model: Model, sets: Sets, options: FinetuneOptions, run: RunFolder[Any]) -> tuple[Model, FinetuneResult]:
    device = choose_device(options.device)
    network = starting_network(model, options).to(device)
    run.start()

    new = [part for part in ("pooler", "head") if f"{part}.weight" not in model.weights]
    if new:
        log.info(f"New weights: {', '.join(new)}")

    def probe() -> None:
        if new and options.head_init == "probe":
            smoothing, new_pooler = options.label_smoothing, "pooler" in new
            start_from_probe(
                network, sets.training, sets.steering, new_pooler=new_pooler, smoothing=smoothing, seed=options.seed
            )

    job = classification_job(network, sets.training, sets.steering, options, probe)
    rate = options.lr or default_rate(network.spec.hidden_size, random_head=bool(new) and options.head_init == "random")
    epochs = default_epochs(job.steps_per_epoch)
    outcome = train(job, options, run.path, seed=options.seed, peak_rate=rate, epochs=epochs)
    run.note(lr=rate, steps=outcome.steps, device=str(device), max_length=model.manifest.max_length)
    run.note(precision=str(choose_dtype(options.precision, device)).removeprefix("torch."))
    return model.holding(network), FinetuneResult(
        steps=outcome.steps,
        best_step=outcome.best_step,
        train_seconds=outcome.seconds,
        examples_per_second=outcome.examples / outcome.seconds if outcome.steps else 0.0,
        tokens_per_second=outcome.tokens / outcome.seconds if outcome.steps else 0.0,
        **sets.scores(network),
    )
