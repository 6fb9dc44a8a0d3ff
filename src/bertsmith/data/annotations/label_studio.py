"""Read Label Studio's exports: JSON, with a task a row, and JSON-MIN, CSV and TSV, with an annotation a row."""

from collections.abc import Iterable, Sequence
from typing import Any

from bertsmith.data.annotations.tool import Export, Fields, Tool, has_plain_label, objects
from bertsmith.data.formats.header import fold
from bertsmith.data.formats.json.records import Record

ANNOTATIONS = ("annotations", "completions")  # the second before version 1.0
BOOKKEEPING = {"id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement"}


def _are_tasks(sample: Sequence[Fields]) -> bool:
    """Tell whether the rows are tasks of which some were annotated. Others are a table of their data."""
    annotations = (each for task in sample if isinstance(task.get("data"), dict) for each in _annotations(task))
    return any("result" in each for each in annotations)


def _read_tasks(tasks: Iterable[Record]) -> Export:
    export, labels = Export(), dict[str, None]()
    texts = []
    for number, task in tasks:
        done = [each for each in _annotations(task) if not (each.get("was_cancelled") or each.get("skipped"))]
        if not done or not isinstance(task.get("data"), dict):
            export.leave_out(number, "skipped or not annotated in Label Studio")
            continue
        done = [each for each in done if each.get("ground_truth")] or done
        done.sort(key=lambda each: str(each.get("updated_at") or each.get("created_at") or ""))
        export.add_majority(number, list(map(_answers, done)))
        labels |= dict.fromkeys(export.records[-1][1])
        # The table has a column for each key of `data`, and for each path that an option names.
        data_keys = set(map(fold, task["data"]))
        texts.append({key: value for key, value in task.items() if key in data_keys or "." in key})
    # Data that was imported under a control's name must not stand in for a missing answer.
    blank = dict.fromkeys(labels, "")
    export.records = [(at, data | blank | answers) for data, (at, answers) in zip(texts, export.records, strict=True)]
    export.labels = list(labels)
    return export


def _annotations(task: Fields) -> list[Fields]:
    return [each for key in ANNOTATIONS for each in objects(task.get(key))]


def _answers(annotation: Fields) -> Fields:
    """Return an annotation's answer to each control, by the control's name. Relations have none."""
    values: dict[str, list[Fields]] = {}
    for result in objects(annotation.get("result")):
        if isinstance(result.get("from_name"), str) and isinstance(result.get("value"), dict):
            values.setdefault(fold(result["from_name"]), []).append(result["value"])
    return {name: answer for name, each in values.items() if (answer := _answer(each)) is not None}


def _answer(values: Any) -> Any:
    """Turn a control's values into classes, a number or spans. Return None for anything else, such as a comment."""
    match [values] if isinstance(values, dict) else values:
        case [{"start": _, "labels": _}, *_] as regions:
            return [_essentials(region) for region in regions]
        case [{"start": _}, *_]:  # an answer about one span, and not about the text
            return None
        case [{"choices": list(choices)}]:
            return choices
        case [{"taxonomy": list(paths)}]:
            return [" > ".join(map(str, path)) if isinstance(path, list) else path for path in paths]
        case [{"rating": number}] | [{"number": number}]:
            return number
    return None


def _essentials(region: Any) -> Any:
    keys = ("start", "end", "text", "labels")
    return {key: region.get(key) for key in keys} if isinstance(region, dict) else region


def _are_annotations(sample: Sequence[Fields]) -> bool:
    if {"annotation_id", "annotator", "id"} <= sample[0].keys():
        return True
    # A copy may have kept only two columns.
    keys = {key for row in sample for key, value in row.items() if isinstance(value, dict) and {*value} == {"choices"}}
    return bool(keys) and not has_plain_label(sample, besides=keys)


def _read_annotations(rows: Iterable[Record]) -> Export:
    export, labels = Export(), dict[str, None]()
    tasks: dict[object, list[tuple[str, int, Fields]]] = {}
    for number, row in rows:
        answers = {name: answer for name, value in row.items() if (answer := _answer(value)) is not None}
        labels |= dict.fromkeys(answers)
        fields = {name: value for name, value in row.items() if name not in BOOKKEEPING} | answers
        # Files of several projects get concatenated, so an id alone does not identify a task.
        longest = max((value for value in fields.values() if isinstance(value, str)), key=len, default="")
        task = (str(row["id"]), longest) if row.get("id") and row.get("annotation_id") else number
        if row.get("annotation_id") == "" and not row.get("annotator"):
            export.leave_out(number, "not annotated in Label Studio")
        else:
            tasks.setdefault(task, []).append((str(row.get("updated_at") or ""), number, fields))
    for versions in tasks.values():
        export.add_majority(versions[0][1], [fields for _, _, fields in sorted(versions)])
    export.labels = list(labels)
    return export


LABEL_STUDIO_TASKS = Tool(_are_tasks, _read_tasks)
LABEL_STUDIO_ANNOTATIONS = Tool(_are_annotations, _read_annotations)
