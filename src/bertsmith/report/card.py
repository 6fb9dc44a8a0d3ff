"""README.md of a model folder, in the format of the Hugging Face Hub."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from bertsmith.report import quantities
from bertsmith.report.compression import text as compress_text
from bertsmith.report.pages import render
from bertsmith.report.terminal import one_line
from bertsmith.report.wording import Wording
from bertsmith.results import CompressResult, Metrics, Scores

CARD_FILE = "README.md"
MAX_LABELS = 200
SEAL = "<!-- bertsmith replaces this file only as long as it is unchanged: {} -->\n"


@dataclass(frozen=True)
class BaseModel:
    """The model whose weights a run started from."""

    name: str  # on the Hub; or of a folder, without its path
    on_hub: bool


@dataclass(frozen=True, kw_only=True)
class Card:
    """The facts that a model card states."""

    wording: Wording
    has_head: bool  # False for an encoder that was only pretrained
    gives_vectors: bool = False
    reranks: bool = False
    classes: Sequence[str]
    family: str
    layers: int
    max_length: int  # of a row, or of a window
    in_windows: bool = False  # a longer document is read in windows,
    cut_length: int | None = None  # up to this many tokens
    label_threshold: float = 0.5  # the score at a logit of 0
    sample: str  # a text that its tokenizer takes
    takes_pairs: bool
    cuts_texts: bool  # into pairs or characters, which transformers' pipelines would not
    stock: bool  # transformers opens it
    onnx: bool
    base: BaseModel | None  # None if the weights began at random
    scores: Scores | None
    exported: bool  # and so `scores` are those of its source
    compression: CompressResult | None


def card_text(card: Card) -> str:
    """Render the card. It ends with its own hash, which tells it from a README.md that someone wrote or changed."""
    scores = quantities.by_numbered_data(card.scores) if card.scores else {}
    front = _front_matter(card, {} if card.exported else scores)
    values = {"card": card, "wording": card.wording, "scores": scores, "max_labels": MAX_LABELS}
    body = render(
        "card.md",
        **values,
        code=_code_span,
        score=quantities.format_score,
        sample_note=quantities.describe_sample,
        text=compress_text,
    )
    return _seal(f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n\n{body.strip()}\n\n")


def is_untouched(path: Path) -> bool:
    """Tell whether the file is a card just as `card_text` gave it."""
    return path.is_file() and not path.is_symlink() and is_sealed(path.read_bytes())


def is_sealed(content: bytes) -> bool:
    """Tell whether the last line holds the hash of the rest."""
    text = content.decode(errors="replace")
    return text == _seal(text.removesuffix("\n").rpartition("\n")[0] + "\n")


def _seal(text: str) -> str:
    return text + SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:16])


def _front_matter(card: Card, scores: dict[str, Metrics]) -> dict[str, Any]:
    searches = card.gives_vectors or card.reranks
    front: dict[str, Any] = {
        "library_name": "sentence-" * searches + "transformers" if card.stock else "bertsmith",
        "pipeline_tag": card.wording.pipeline,
        "tags": ["bertsmith", *["onnx"] * card.onnx],
    }
    if card.base and card.base.on_hub:
        front["base_model"] = card.base.name
    results = [
        {
            "task": {"type": card.wording.pipeline},
            "dataset": {"name": one_line(data), "type": "custom"},
            "metrics": [{"type": name, "value": round(value, 6)} for name, value in metrics.items()],
        }
        for data, metrics in scores.items()
    ]
    return front | ({"model-index": [{"name": card.wording.title, "results": results}]} if results else {})


def _code_span(text: str) -> str:
    """Make a code span, in which Markdown reads nothing. It must not stand in a table, where a bar would end it."""
    text = one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " if text != text.strip("` ") or not text else ""
    return f"{fence}{gap}{text}{gap}{fence}"
