"""Read the classes in doccano's exports, and find the texts that nobody has annotated yet."""

import re
from collections.abc import Iterable, Sequence

from bertsmith.data.annotations.tool import Export, Fields, Tool, objects
from bertsmith.data.formats.json.records import Record

LABELS = ("label", "labels", "cats", "annotations", "entities")  # by version and kind of project
OWN_KEYS = {"comments", "annotation_approver"}
IN_A_NAME = re.compile(r"(?<![^\s#])#|#(?!\S)")  # as in C# or "line #1"; any other joins classes
CHANCE = 1e-6  # of so many texts in a row that have nothing to annotate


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
    keys = [key for key in LABELS if any(row.get(key) for _, row in export.records)]
    export.labels = [key for key in keys if key != "entities"]  # spans are found in any table
    if not OWN_KEYS.isdisjoint(export.records[0][1]):
        reached = _count_reached([any(row.get(key) != [] for key in keys) for _, row in export.records])
        for number, _ in export.records[reached:]:
            export.leave_out(number, "after the last that was annotated in doccano")
        del export.records[reached:]
    return export


def _count_reached(annotated: Sequence[bool]) -> int:
    """Return how many texts the annotators have seen. An export has the others too, as if nothing applied to them."""
    reached = max((at for at, each in enumerate(annotated, 1) if each), default=len(annotated))
    share_empty = (reached - sum(annotated) + 1) / (reached + 2)
    return reached if share_empty ** (len(annotated) - reached) < CHANCE else len(annotated)


def _fields(row: Fields) -> Fields:
    fields = dict(row)
    if isinstance(joined := row.get("label"), str) and "#" in joined and not IN_A_NAME.search(joined):
        fields["label"] = joined.split("#")
    if (votes := objects(row.get("annotations"))) and "start_offset" not in votes[0]:
        fields["annotations"] = sorted({str(each.get("label")) for each in votes})
    return fields


DOCCANO = Tool(_recognizes, _read)
