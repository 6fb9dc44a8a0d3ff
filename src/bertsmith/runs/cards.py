"""Writes a model's card, from the model, its run, and the run that it started from."""

from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from bertsmith.choices import Location
from bertsmith.data.tokens import encodable_sample
from bertsmith.errors import InputError
from bertsmith.inference.files import read_json
from bertsmith.inference.hub import ONNX_FILE
from bertsmith.model.io.folder import Model
from bertsmith.registry import ranks
from bertsmith.report.card import CARD_FILE, BaseModel, Card, card_text
from bertsmith.report.wording import ENCODER
from bertsmith.results import CompressResult, Scores
from bertsmith.runs.folder import RunFolder
from bertsmith.runs.record import RUN_FILE
from bertsmith.tasks.base import task_class, task_wording

T = TypeVar("T")


def write_with_card(run: RunFolder[Any], model: Model, scores: Scores, start: Location | None) -> None:
    """Save a trained model in the run's folder, and then its card."""
    with run.new_model() as folder:
        model.save(folder)
    write_card(run, model, scores, start)


def write_card(
    run: RunFolder[Any],
    model: Model,
    result: Scores | CompressResult | None,
    start: Location | None,
    *,
    inherits_scores: bool = True,
) -> None:
    """Write README.md. `result` is None for an export, and `start` is None for weights that began at random."""
    base, manifest = _base_model(start), model.manifest
    run.note(base_model=base and vars(base))  # for the cards of later models, even if this one gets none

    def compose() -> str:
        compression = result if isinstance(result, CompressResult) else None
        scores = result.after if isinstance(result, CompressResult) else result
        if result is None and start and inherits_scores:
            scores = _read_record(start, Scores, "result", "after") or _read_record(start, Scores, "result")
        card = Card(
            wording=task_wording(manifest.task) if model.has_head else ENCODER,
            has_head=model.has_head,
            gives_vectors=bool(manifest.embedding),
            reranks=ranks(manifest.task),
            classes=manifest.labels if task_class(manifest.task).has_classes else (),
            family=model.config.family.title,
            layers=len(model.config.spec.heads),
            max_length=manifest.windows.size if manifest.windows else manifest.max_length,
            in_windows=bool(manifest.windows),
            cut_length=manifest.cut_length,
            label_threshold=manifest.label_threshold,
            sample=encodable_sample(model.tokenizer, "A text to read"),
            takes_pairs=manifest.takes_pairs and not manifest.split_text,
            cuts_texts=manifest.split_text or manifest.by_character,
            stock=model.is_plain and model.config.is_stock,
            onnx=(run.path / ONNX_FILE).exists(),
            base=base,
            scores=scores,
            exported=result is None,
            compression=compression,
        )
        return card_text(card)

    run.document(CARD_FILE, compose)


def _base_model(start: Location | None) -> BaseModel | None:
    """Name the base model. A bertsmith folder hands on its own base, since its name means nothing elsewhere."""
    if start is None:
        return None
    if not Path(start).is_dir():
        return BaseModel(str(start), on_hub=True)
    return _read_record(start, BaseModel, "resolved", "base_model") or BaseModel(
        Path(start).resolve().name, on_hub=False
    )


def _read_record(folder: Location, kind: type[T], *keys: str) -> T | None:
    """Read a part of a folder's run.json. Other tools' folders have none, and those of earlier releases hold less."""
    with suppress(InputError, KeyError, TypeError, ValidationError):
        return TypeAdapter(kind).validate_python(reduce(getitem, keys, read_json(Path(folder, RUN_FILE))))
    return None
