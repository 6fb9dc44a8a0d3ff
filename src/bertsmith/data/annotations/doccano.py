"""Read the classes in doccano's exports. Its spans need no reader of their own."""

from collections.abc import Iterable, Sequence

from bertsmith.data.annotations.tool import Export, Fields, Tool, objects
from bertsmith.data.formats.json_records import Record

LABELS = ("label", "labels", "cats", "annotations", "entities")  # by version and kind of project
OWN_KEYS = {"comments", "annotation_approver"}


def _recognizes(sample: Sequence[Fields]) -> bool:
    keys = sample[0].keys()
    if "id" not in keys or keys.isdisjoint(("text", "data")) or keys.isdisjoint(LABELS):
        return False
    if any("user" in each for row in sample for each in objects(row.get("annotations"))):
        return True
    # Versions 1.4 to 1.7 add no key of their own, and the first of them call the text `data`.
    in_lists = any(isinstance(row.get(key), list) for row in sample for key in LABELS)
    return bool(keys & OWN_KEYS) or "data" in keys or (in_lists and keys <= {"id", "text", "label", "cats", "entities"})


def _read(rows: Iterable[Record]) -> Export:
    export = Export([(number, _fields(row)) for number, row in rows])
    export.labels = [key for key in LABELS if any(row.get(key) for _, row in export.records)]
    return export


def _fields(row: Fields) -> Fields:
    fields = dict(row)
    if isinstance(joined := row.get("label"), str) and "#" in joined and all(joined.split("#")):  # C# is one class
        fields["label"] = joined.split("#")
    if (votes := objects(row.get("annotations"))) and "start_offset" not in votes[0]:
        fields["annotations"] = sorted({str(each.get("label")) for each in votes})
    return fields


DOCCANO = Tool(_recognizes, _read)
