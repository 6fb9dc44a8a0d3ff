"""Read what Prodigy's `db-out` writes: a row for each question that was answered."""

from collections.abc import Iterable, Sequence

from bertsmith.data.annotations.tool import Export, Fields, Tool, objects, yes_or_no
from bertsmith.data.formats.header import fold
from bertsmith.data.formats.json.records import Record

ANSWERS = ("accept", "reject", "ignore")
LABELS = ("accept", "label", "spans")  # of the interfaces choice, classification, and ner or spans
BOOKKEEPING = ("answer", "tokens", "options", "config", "versions", "sessions", "score", "priority")
ONE_SPAN_VIEWS = ("ner", "spans", "pos")  # each asks about a single span of a text


def _recognizes(sample: Sequence[Fields]) -> bool:
    answers = [_answer(row) for row in sample if row.get("answer")]
    return 2 * sum(each in ANSWERS for each in answers) > len(answers) and any(key in sample[0] for key in LABELS)


def _answer(row: Fields) -> str:
    return fold(str(row.get("answer")))


def _read(rows: Iterable[Record]) -> Export:
    export = Export()
    questions = []
    for number, row in rows:
        match row.get("config"):
            case {"choice_style": "multiple"}:
                export.multilabel = True
        questions.append((number, _answer(row), _text_of(number, row), row.get("_view_id"), _fields(row)))
    export.labels = [key for key in LABELS if any(fields.get(key) for *_, fields in questions)]
    if "accept" in export.labels and "label" in export.labels:  # beside options, the label is a heading
        export.labels.remove("label")
    # With one label in the whole file, a rejection says that the text is of the other class.
    asked = {str(fields.get("label")) for *_, fields in questions}
    binary = "label" in export.labels and len(asked) == 1
    texts: dict[object, list[tuple[int, object, Fields]]] = {}
    for number, answer, text, view, fields in questions:
        if binary and answer in ("accept", "reject"):
            fields["label"] = yes_or_no(str(fields["label"]), answer == "accept")
        elif answer != "accept":
            export.leave_out(number, "rejected, ignored or not answered in Prodigy")
            continue
        texts.setdefault(text, []).append((number, view, fields))
    for answers in texts.values():
        (number, view, first), versions = answers[0], [fields for *_, fields in answers]
        if len(versions) > 1 and view in ONE_SPAN_VIEWS:
            versions = [first | {"spans": [span for each in versions for span in objects(each.get("spans"))]}]
        elif len(versions) > 1 and export.labels == ["label"] and not binary:
            versions = [first | {"label": sorted({str(each["label"]) for each in versions} - {""})}]
        export.add_majority(number, versions)
    return export


def _text_of(number: int, row: Fields) -> object:
    """Return what the answers about one text have in common."""
    return (str(row["_input_hash"]), str(row.get("text"))) if row.get("_input_hash") else number


def _fields(row: Fields) -> Fields:
    fields = {key: value for key, value in row.items() if key not in BOOKKEEPING and not key.startswith("_")}
    if spans := objects(row.get("spans")):
        accepted = (span for span in spans if span.get("answer", "accept") == "accept")
        fields["spans"] = [{key: span.get(key) for key in ("start", "end", "label")} for span in accepted]
    if isinstance(row.get("accept"), list):  # an option may be numbered, and have its name as its text
        names = {str(each.get("id")): each.get("text") for each in objects(row.get("options"))}
        fields["accept"] = [(str(each).isdecimal() and names.get(str(each))) or each for each in row["accept"]]
    return fields


PRODIGY = Tool(_recognizes, _read)
