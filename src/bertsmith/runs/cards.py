"""What a model's card says of it, gathered from the model, the run, and the run that it started from."""

from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from bertsmith.data.tokens import encodable
from bertsmith.errors import InputError
from bertsmith.inference.files import read_json
from bertsmith.inference.hub import ONNX_FILE
from bertsmith.model.io.folder import Model
from bertsmith.options import Location
from bertsmith.report.card import CARD_FILE, Base, Card, card_text
from bertsmith.results import CompressResult, Scores
from bertsmith.runs.folder import RunFolder
from bertsmith.runs.record import RUN_FILE

T = TypeVar("T")


def write_card(
    run: RunFolder[Any], model: Model, result: Scores | CompressResult | None, start: Location | None
) -> None:
    """`result` is None for an export, which measures nothing. `start` is None for weights that began at random."""
    base, manifest = _base(start), model.manifest
    run.note(base_model=base and vars(base))  # for the cards of later models, even if this one gets none

    def compose() -> str:
        compression = result if isinstance(result, CompressResult) else None
        scores = result.after if isinstance(result, CompressResult) else result
        if result is None and start:
            scores = _stored(start, Scores, "result", "after") or _stored(start, Scores, "result")
        card = Card(
            task=manifest.task if manifest.labels else None,
            labels=manifest.labels,
            family=model.config.family.title,
            layers=len(model.config.spec.heads),
            max_length=manifest.max_length,
            sample=encodable(model.tokenizer, "A text to read"),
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


def _base(start: Location | None) -> Base | None:
    """A folder of ours hands on its own base, since its name means nothing elsewhere."""
    if start is None:
        return None
    if not Path(start).is_dir():
        return Base(str(start), on_hub=True)
    return _stored(start, Base, "resolved", "base_model") or Base(Path(start).resolve().name, on_hub=False)


def _stored(folder: Location, kind: type[T], *keys: str) -> T | None:
    """A part of a folder's run.json. Other tools' folders have none, and those of earlier releases hold less."""
    with suppress(InputError, KeyError, TypeError, ValidationError):
        return TypeAdapter(kind).validate_python(reduce(getitem, keys, read_json(Path(folder, RUN_FILE))))
    return None
