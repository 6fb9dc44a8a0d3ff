"""Writes the same annotations as each tool exports them."""

import csv
import io
import json

import yaml


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(records):
    """As Label Studio writes CSV: what is no string is JSON."""
    writer = csv.DictWriter(file := io.StringIO(), list({key: 0 for record in records for key in record}))
    writer.writeheader()
    writer.writerows({key: v if isinstance(v, str) else json.dumps(v) for key, v in each.items()} for each in records)
    return file.getvalue()


def annotation(*values, name="kind", **more):
    return {"result": [{"from_name": name, "to_name": "t", "value": value} for value in values]} | more


def task(text, *annotations, **more):
    return {"id": 1, "data": {"text": text}, "annotations": list(annotations), "meta": {}} | more


def flat(number, text, answer, **more):
    own = {"annotator": 1, "annotation_id": number + 1, "created_at": "2024-01-02T03:04:05Z", "lead_time": 2.5}
    return {"text": text, "id": number + 1} | ({"kind": answer} if answer else {}) | own | more


def question(number, text, answer="accept", **more):
    return {"text": text, "_input_hash": number + 1, "_task_hash": -number, "answer": answer} | more


def regions(text, spans):
    return [{"start": start, "end": end, "text": text[start:end], "labels": [label]} for start, end, label in spans]


def objects(spans, start="start", end="end", label="label"):
    return [{start: first, end: last, label: name} for first, last, name in spans]


def rasa(rows):
    intents = [{"intent": intent, "examples": f"- {text}\n"} for text, intent in rows]
    others = [{kind: "city", "examples": "- Roma\n- [a-z](x)\n"} for kind in ("synonym", "regex", "lookup")]
    return yaml.safe_dump({"version": "3.1", "nlu": others + intents}, default_style="|", allow_unicode=True)


def marked(text, spans):
    forms = ["[{}]({})", '[{}]{{"entity": "{}", "role": "to"}}', "[{}]({}:value)", '[{}][{{"entity": "{}"}}]']
    for start, end, label in sorted(spans, reverse=True):
        text = text[:start] + forms[start % 4].format(text[start:end], label) + text[end:]
    return text


def _each(write, record):
    return lambda rows: write([record(number, *row) for number, row in enumerate(rows)])


def _cats(rows):
    names = sorted({name for _, classes in rows for name in classes})
    return [(text, {"cats": {name: float(name in classes) for name in names}}) for text, classes in rows]


def _choices(n, text, classes):
    return flat(n, text, classes[0] if len(classes) == 1 else {"choices": classes})


def _tokens(text):
    return [{"text": text, "start": 0, "end": len(text), "id": 0, "ws": False}]


# By file name, what writes rows of a text and its classes.
CLASSES = {
    "label-studio.json": _each(json.dumps, lambda n, text, c: task(text, annotation({"choices": c}))),
    "label-studio-0.9.json": _each(
        json.dumps, lambda n, text, c: {"data": {"text": text}, "completions": [annotation({"choices": c})]}
    ),
    "label-studio-min.json": _each(json.dumps, _choices),
    "label-studio.csv": _each(table, _choices),
    "doccano.jsonl": _each(jsonl, lambda n, text, c: {"id": n, "text": text, "label": c, "Comments": []}),
    "doccano-1.4.jsonl": _each(jsonl, lambda n, text, c: {"id": n, "data": text, "label": c}),
    "doccano-1.0.jsonl": _each(
        jsonl, lambda n, text, c: {"id": n, "text": text, "annotations": [{"label": x, "user": 1} for x in c]}
    ),
    "doccano.csv": _each(table, lambda n, text, c: {"id": n, "text": text, "label": "#".join(c), "Comments": ""}),
    "prodigy.jsonl": _each(jsonl, lambda n, text, c: question(n, text, accept=c, options=[{"id": x} for x in c])),
    "prodigy-binary.jsonl": lambda rows: jsonl(
        question(n, text, label=name) for n, (text, classes) in enumerate(rows) for name in classes
    ),
    "spacy.json": lambda rows: json.dumps(_cats(rows)),
    "spacy.jsonl": lambda rows: jsonl({"text": text} | cats for text, cats in _cats(rows)),
    "fasttext.train": _each("".join, lambda n, text, c: "".join(f"__label__{x} " for x in c) + f"{text}\n"),
    "fasttext.txt": _each("".join, lambda n, text, c: text + "".join(f" __label__{x}" for x in c) + "\n"),
}
# Likewise for rows of a text and its spans.
SPANS = {
    "label-studio.json": _each(json.dumps, lambda n, text, s: task(text, annotation(*regions(text, s)))),
    "label-studio-min.json": _each(json.dumps, lambda n, text, s: flat(n, text, regions(text, s))),
    "label-studio.csv": _each(table, lambda n, text, s: flat(n, text, regions(text, s))),
    "doccano.jsonl": _each(jsonl, lambda n, text, s: {"id": n, "text": text, "label": s, "Comments": []}),
    "doccano-1.4.jsonl": _each(jsonl, lambda n, text, s: {"id": n, "data": text, "label": s}),
    "doccano-1.0.jsonl": _each(
        jsonl, lambda n, text, s: {"id": n, "text": text, "meta": {}, "annotation_approver": None, "labels": s}
    ),
    "doccano-relations.jsonl": _each(
        jsonl,
        lambda n, text, s: (
            {"id": n, "text": text, "entities": objects(s, "start_offset", "end_offset")}
            | {"relations": [{"id": 1, "from_id": 1, "to_id": 2, "type": "in"}], "Comments": []}
        ),
    ),
    "prodigy.jsonl": _each(jsonl, lambda n, text, s: question(n, text, tokens=_tokens(text), spans=objects(s))),
    "spacy.json": _each(json.dumps, lambda n, text, s: [text, {"entities": s}]),
    "spacy.jsonl": _each(jsonl, lambda n, text, s: [text, {"entities": s}]),
    "spacy-wrapped.json": lambda rows: json.dumps(
        {"classes": ["PER"], "annotations": [[text, {"entities": s}] for text, s in rows]}
    ),
    "spacy-docs.jsonl": _each(jsonl, lambda n, text, s: {"text": text, "ents": objects(s), "tokens": _tokens(text)}),
    "pandas.csv": _each(table, lambda n, text, s: {"text": text, "entities": repr(list(map(tuple, s)))}),
}
TREEBANK = """\
# sent_id = 1
# text = Ada King can't.
1	Ada	Ada	PROPN	NNP	_	3	nsubj	_	_
2	King	King	PROPN	NNP	_	1	flat	_	_
3-4	can't	_	_	_	_	_	_	_	SpaceAfter=No
3	ca	can	AUX	MD	_	0	root	_	_
4	n't	not	PART	RB	_	3	advmod	_	_
4.1	go	go	VERB	VB	_	_	_	3:xcomp	_
5	.	.	PUNCT	.	_	3	punct	_	_

# sent_id = 2
1	#	#	SYM	NN	_	0	root	_	_
2	10 000	10 000	NUM	CD	_	1	nummod	_	_

"""


def samples():
    """Yield the kind, name and contents of a small file in each format."""
    classes = [("my card was charged", ["billing"]), ("it is late, and I paid", ["billing", "shipping"])]
    classes += [("where is the box", ["shipping"])]
    spans = [("😀 Ada King saw Rome.", [[2, 10, "PER"], [15, 19, "LOC"]]), ("in Oslo", [[3, 7, "LOC"]])]
    yield from (("classes", name, write(classes)) for name, write in CLASSES.items())
    yield from (("spans", name, write(spans)) for name, write in SPANS.items())
    yield "spans", "nlu.yml", rasa((marked(*row), intent) for row, intent in zip(spans, "ab", strict=True))
    yield "tags", "treebank.conllu", TREEBANK
    yield "classes", "frame.json", '{"text":{"0":"a cat","1":"a dog"},"label":{"0":"a","1":"b"}}'
    yield "classes", "split.json", '{"columns":["text","label"],"index":[0,1],"data":[["a cat","a"],["a dog","b"]]}'
