"""Read spaCy's `cats`, which give each class a score from 0 to 1."""

from collections.abc import Iterable, Sequence
from typing import Any

from bertsmith.data.annotations.tool import Export, Fields, Tool, has_plain_label, yes_or_no
from bertsmith.data.formats.header import NUMBER
from bertsmith.data.formats.json.records import Record


def _recognizes(sample: Sequence[Fields]) -> bool:
    return any(isinstance(row.get("cats"), dict) and row["cats"] for row in sample) and not has_plain_label(sample)


def _read(rows: Iterable[Record]) -> Export:
    export, names = Export(labels=["cats"]), set[str]()
    for number, row in rows:
        scores = row["cats"] if isinstance(row["cats"], dict) else {}
        applies = {str(name): _applies(score) for name, score in scores.items() if score is not None}
        if not applies or None in applies.values():
            export.leave_out(number, "'cats' is empty, or has a score that is no number")
            continue
        names.update(applies)
        export.records.append((number, row | {"cats": [name for name in applies if applies[name]]}))
    if len(names) == 1:
        for _, row in export.records:
            row["cats"] = yes_or_no(min(names), bool(row["cats"]))
    export.multilabel = not all(row["cats"] for _, row in export.records)
    return export


def _applies(score: Any) -> bool | None:
    if isinstance(score, bool):
        return score
    return float(str(score).replace(",", ".")) >= 0.5 if NUMBER.fullmatch(str(score)) else None


SPACY = Tool(_recognizes, _read)
