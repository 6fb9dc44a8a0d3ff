"""From rows in memory to JSON Lines. pandas and datasets are never imported: a caller who has such rows has them."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.errors import InputError

BATCH_ROWS = 1024


def write_records(rows: Iterable[Any], path: Path, source: str) -> None:
    encoder, number = json.JSONEncoder(ensure_ascii=False, default=_as_json), 0
    # Half of a surrogate pair gets JSON's own escape, and is refused only if its column is read.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for number, row in enumerate(_rows(rows, source), 1):
            record = _record(row, f"{source}, row {number}")
            try:
                line = encoder.encode(record)
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"{source}, row {number}: {error}. Leave that column out.") from None
            file.write(f"{line}\n")
    if not number:
        raise InputError(f"{source} has no rows. Give at least one.")


def _rows(rows: Any, source: str) -> Iterable[Any]:
    if _is(rows, "pandas", "DataFrame"):
        return _of_frame(rows, source)
    if _is(rows, "datasets", "Dataset", "IterableDataset") and rows.features:
        return _of_dataset(rows)
    if _is(rows, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise InputError(f'{source} has the splits {", ".join(rows)}. Choose one, as in dataset["train"].')
    if isinstance(rows, Mapping | Set):
        raise InputError(f"{source} is a {type(rows).__name__}. Give a list with a dict for each row, or a frame.")
    return rows


def _is(value: object, library: str, *classes: str) -> bool:
    return isinstance(value, tuple(getattr(sys.modules.get(library), name, ()) for name in classes))


def _record(row: object, place: str) -> dict[str, Any]:
    if isinstance(row, Mapping):
        return {str(name): value for name, value in row.items()}
    if isinstance(row, str) or _is_missing(row):
        return {"text": row}
    raise InputError(
        f"{place} is a {type(row).__name__}. Give each row as a text, or as a dict such as "
        '{"text": "Hello", "label": "greeting"}.'
    )


def _of_frame(frame: Any, source: str) -> Iterator[dict[str, Any]]:
    """An index is a column if it has a name, as one of identifiers has."""
    columns = [(str(name), column) for name, column in frame.items()]
    levels = [(at, name) for at, name in enumerate(frame.index.names) if name is not None and name not in frame.columns]
    columns += [(str(name), frame.index.get_level_values(at)) for at, name in levels]
    names = [name for name, _ in columns]
    if len(set(names)) < len(names):
        raise InputError(f"{source} has several columns named {max(names, key=names.count)!r}. Rename or drop one.")
    # Of the arrays, since a column itself would widen a float32 0.1 to 0.10000000149.
    return (dict(zip(names, row, strict=True)) for row in zip(*(each.array for _, each in columns), strict=True))


def _of_dataset(dataset: Any) -> Iterator[dict[str, Any]]:
    """As stored, so that a format for torch changes nothing, and no image or sound is decoded."""
    readers = {name: _reader(feature) for name, feature in dataset.features.items()}
    for batch in dataset.with_format("arrow").iter(BATCH_ROWS):
        for row in batch.to_pylist():
            yield {name: readers[name](value) for name, value in row.items()}


def _reader(feature: Any) -> Callable[[Any], Any]:
    if _is(feature, "datasets", "ClassLabel"):
        return dict(enumerate(feature.names)).get  # -1 stands for no label
    if _is(feature, "datasets", "Value") and feature.dtype == "float32":
        return lambda value: value and np.float32(value)
    if inner := feature[0] if isinstance(feature, list) else getattr(feature, "feature", None):
        item = _reader(inner)
        return lambda values: list(map(item, values)) if isinstance(values, list) else values
    return lambda value: value


def _is_missing(value: object) -> bool:
    if isinstance(value, float):
        return value != value
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _as_json(value: Any) -> Any:
    """For what JSON lacks. What has no text of its own becomes an object: an error only in a column that is read."""
    if _is_missing(value):
        return None
    if isinstance(value, np.floating):
        return float(str(value))
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return sorted(value, key=str)
    if hasattr(value, "tolist") and not isinstance(value, np.generic):  # an array or a tensor
        return value.tolist()
    if isinstance(value, bytes | bytearray) or str(value) == repr(value):
        return {"python": type(value).__name__}
    return str(value)
