"""Write rows that a caller holds in memory as JSON Lines.

pandas and datasets are never imported here: a caller who has such rows has already imported them.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.errors import InputError

BATCH_ROWS = 1024


def write_records(rows: Iterable[Any], path: Path, source: str) -> None:
    """Write texts, dicts, a pandas frame or a Hugging Face dataset to `path`, one object a line."""
    encoder, number = json.JSONEncoder(ensure_ascii=False, default=_as_json), 0
    # Half of a surrogate pair gets JSON's own escape, and is refused only if its column is read.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for number, row in enumerate(_iterate_rows(rows, source), 1):
            record = _to_record(row, f"{source}, row {number}")
            try:
                line = encoder.encode(record)
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"{source}, row {number}: {error}. Leave that column out.") from None
            file.write(f"{line}\n")
    if not number:
        raise InputError(f"{source} has no rows. Give at least one.")


def _iterate_rows(rows: Any, source: str) -> Iterable[Any]:
    if _is_instance(rows, "pandas", "DataFrame"):
        return _frame_rows(rows, source)
    if _is_instance(rows, "datasets", "Dataset", "IterableDataset") and rows.features:
        return _dataset_rows(rows)
    if _is_instance(rows, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise InputError(f'{source} has the splits {", ".join(rows)}. Choose one, as in dataset["train"].')
    if isinstance(rows, Mapping | Set):
        raise InputError(f"{source} is a {type(rows).__name__}. Give a list with a dict for each row, or a frame.")
    return rows


def _is_instance(value: object, library: str, *classes: str) -> bool:
    """Test for a library's classes without importing the library."""
    return isinstance(value, tuple(getattr(sys.modules.get(library), name, ()) for name in classes))


def _to_record(row: object, place: str) -> dict[str, Any]:
    if isinstance(row, Mapping):
        return {str(name): value for name, value in row.items()}
    if isinstance(row, str) or is_missing(row):
        return {"text": row}
    raise InputError(
        f"{place} is a {type(row).__name__}. Give each row as a text, or as a dict such as "
        '{"text": "Hello", "label": "greeting"}.'
    )


def _frame_rows(frame: Any, source: str) -> Iterator[dict[str, Any]]:
    """Iterate over a frame's rows. A named index, such as one of identifiers, counts as a column."""
    columns = [(str(name), column) for name, column in frame.items()]
    levels = [(at, name) for at, name in enumerate(frame.index.names) if name is not None and name not in frame.columns]
    columns += [(str(name), frame.index.get_level_values(at)) for at, name in levels]
    names = [name for name, _ in columns]
    if len(set(names)) < len(names):
        raise InputError(f"{source} has several columns named {max(names, key=names.count)!r}. Rename or drop one.")
    # Iterate over the arrays: a Series would widen a float32 0.1 to 0.10000000149.
    return (dict(zip(names, row, strict=True)) for row in zip(*(each.array for _, each in columns), strict=True))


def _dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """Iterate over the stored values, so that a torch format changes nothing and no image or sound is decoded."""
    converters = {name: _converter(feature) for name, feature in dataset.features.items()}
    for batch in dataset.with_format("arrow").iter(BATCH_ROWS):
        for row in batch.to_pylist():
            yield {name: converters[name](value) for name, value in row.items()}


def _converter(feature: Any) -> Callable[[Any], Any]:
    """Return the function that converts a stored value of this feature, such as a class id to its name."""
    if _is_instance(feature, "datasets", "ClassLabel"):
        return dict(enumerate(feature.names)).get  # -1 stands for no label
    if _is_instance(feature, "datasets", "Value") and feature.dtype == "float32":
        return lambda value: value and np.float32(value)
    if inner := feature[0] if isinstance(feature, list) else getattr(feature, "feature", None):
        item = _converter(inner)
        return lambda values: list(map(item, values)) if isinstance(values, list) else values
    return lambda value: value


def is_missing(value: object) -> bool:
    if isinstance(value, float):
        return value != value
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _as_json(value: Any) -> Any:
    """Convert a value whose type JSON lacks.

    One with no text form becomes an object, which is an error only in a column that is read.
    """
    if is_missing(value):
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
