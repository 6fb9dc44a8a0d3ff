"""bertsmith export: write a model as a verified ONNX graph, or in the shapes that transformers opens."""

import logging
from dataclasses import replace
from itertools import cycle, islice

from bertsmith.api.verb import verb
from bertsmith.compression.prune.pruning import pad_units
from bertsmith.data.tokens import encodable_sample
from bertsmith.errors import InputError
from bertsmith.inference.hub import ONNX_FILE, locate, pinned_commits
from bertsmith.inference.manifest import read_manifest
from bertsmith.model.io.embedder import choose_head
from bertsmith.model.io.folder import MODEL_FILES, Model, open_model
from bertsmith.onnx_export.export import SAMPLE_TEXTS, check_size, write_onnx
from bertsmith.options import ExportOptions
from bertsmith.report.card import CARD_FILE
from bertsmith.results import ExportResult
from bertsmith.runs.cards import write_card
from bertsmith.runs.folder import RunFolder
from bertsmith.runs.hub_commits import record_commits

log = logging.getLogger(__name__)

LONGEST_VERIFIED_WINDOW = 1024  # a text that is split into longer ones would take gigabytes


@verb(ExportOptions)
def export(options: ExportOptions) -> ExportResult:
    as_onnx = options.format == "onnx"
    if options.int8 and not as_onnx:
        raise InputError("--int8 works only with --format onnx.")
    if options.processor != "any" and not options.int8:
        raise InputError(f"--processor {options.processor} is about int8. Add --int8, or leave it out.")
    with RunFolder("export", options, {}, ExportResult, [*MODEL_FILES, CARD_FILE, *[ONNX_FILE] * as_onnx]) as run:
        if run.earlier_result:
            return run.earlier_result
        with pinned_commits({}):
            model = open_model(options.model)
            if as_onnx or not model.heads or options.task or options.pooling:  # or a language model stays one
                model = choose_head(model, options.model, options.task, options.pooling)
            record_commits(run)
        if (stored := read_manifest(locate(options.model))) and stored.student:
            log.info(f"{model.name} answers with a student. What is exported is the encoder that it keeps beside it.")
        if not model.has_head and (as_onnx or not model.heads):
            raise InputError(
                f"{model.name} has no trained head. Train it first: bertsmith finetune. "
                "To export its vectors, add --task embedding."
            )
        if as_onnx:
            check_size(model, int8=options.int8)
        else:
            model = _for_transformers(model)
        relative_error = None
        run.start()

        with run.new_model() as folder:
            if as_onnx:
                singles = [encodable_sample(model.tokenizer, text) for text in SAMPLE_TEXTS]
                texts = [*zip(singles), *zip(singles, reversed(singles), strict=True)]
                if (windows := model.manifest.windows) and windows.size <= LONGEST_VERIFIED_WINDOW:
                    texts.append((" ".join(islice(cycle(" ".join(singles).split()), windows.size)),))
                sample = model.manifest.make_task().unlabelled(model.tokenizer, texts).tokens
                path = folder / ONNX_FILE
                relative_error = write_onnx(
                    model.classifier(), path, sample, int8=options.int8, processor=options.processor
                )
            model.save(folder)
        same_task = not stored or stored.task == model.manifest.task
        write_card(run, model, None, options.model, inherits_scores=same_task)
        size = (run.path / (ONNX_FILE if as_onnx else "model.safetensors")).stat().st_size
        return run.finish(ExportResult(format=options.format, bytes=size, relative_error=relative_error))


def _for_transformers(model: Model) -> Model:
    """Unpack the weights, drop the heads that transformers does not know, and pad pruned shapes with zeros."""
    if model.compact:
        log.warning("transformers has no packed weights. They are written as floats: same values, a larger file.")
    if model.config.rounding:
        log.warning("transformers does not round activations as this model does, so its answers will differ somewhat.")
    model = replace(model.plain(), heads={name: w for name, w in model.heads.items() if name not in model.other_heads})
    if model.config.is_stock:
        return model
    if model.config.spec.head_size != model.config.unpruned.head_size:
        raise InputError(
            f"transformers cannot hold {model.name}: its heads do not divide its width among them. "
            "Fine-tune it, and use --format onnx."
        )
    if not model.has_head:
        raise InputError(f"{model.name} is pruned, and can be filled up for transformers only once it is fine-tuned.")
    log.warning("transformers has no pruned shapes. Zeros fill them up: same answers, but larger and slower.")
    return model.holding(pad_units(model.classifier(), model.config.unpruned))
