"""`audit` puts planted errors first, and leads back to their rows."""

import csv
import json

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest

import bertsmith
from bertsmith.cli import main
from tests import tiny

PLANTED = [4, 41, 77]  # from 0


def other(label):
    return tiny.LABELS[tiny.LABELS.index(label) - 1]


def plant(rows, change=other):
    return [(*row[:-1], change(row[-1])) if at in PLANTED else row for at, row in enumerate(rows)]


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def first_rows(ranked):
    return sorted(int(row["row"]) - 1 for row in ranked[: len(PLANTED)])


@pytest.fixture
def audit(encoder, tmp_path):
    def run(rows, header=("text", "label"), **options):
        data = tiny.write_table(tmp_path / "data.csv", rows, header)
        result = bertsmith.audit(data, out=tmp_path / "out.csv", model=encoder, device="cpu", **options)
        return result, read(tmp_path / "out.csv")

    return run


def test_wrong_labels_come_first_with_the_right_ones(audit):
    clean = tiny.rows(150)
    result, ranked = audit(plant(clean))
    assert list(ranked[0]) == ["row", "text", "label", "suggested", "score", "line"]
    assert sorted(int(row["row"]) for row in ranked) == list(range(1, 151))
    assert first_rows(ranked) == PLANTED
    assert all((row["text"], row["suggested"]) == clean[int(row["row"]) - 1] for row in ranked[:3])
    scores = [float(row["score"]) for row in ranked]
    assert scores == sorted(scores, reverse=True) and 0 <= scores[-1] < 0.5 < scores[2] <= 1
    assert (result.examples, result.suspects, result.too_rare) == (150, 3, [])
    assert result.confusions == [("colour", "fruit", 2), ("animal", "colour", 1)]
    assert result.metrics["accuracy"] == pytest.approx(np.mean([row["label"] == row["suggested"] for row in ranked]))


def test_copies_do_not_vouch_for_each_other(audit):
    copies = [(text, "fruit") for text in ("unused1 cat dog", "Unused1  CAT dog") * 6]
    _, ranked = audit([*tiny.rows(120), *copies])
    assert {(int(row["row"]), row["suggested"]) for row in ranked[:12]} == {(at, "animal") for at in range(121, 133)}


def test_classes_of_a_row_or_two_do_not_top_the_list(audit, caplog):
    rare = [("unused1 unused2", "once"), ("unused3 unused4", "twice"), ("unused5 my", "twice")]
    result, ranked = audit([*plant(tiny.rows(150)), *rare, *[("unused6 old", "copied")] * 4])
    assert first_rows(ranked) == PLANTED
    assert all(float(row["score"]) < 0.1 for row in ranked if row["label"] not in tiny.LABELS)
    assert result.too_rare == ["copied", "once", "twice"] and "cannot be judged" in caplog.text


def test_long_documents_without_keywords(audit):
    rows = [("the " * 130 + f"unused{at % 20} unused{at // 20}", tiny.LABELS[at % 3]) for at in range(24)]
    assert audit(rows)[0].suspects == 0


def test_labels_that_the_texts_do_not_tell_are_not_predicted(audit):
    labels = np.random.default_rng(0).permutation(tiny.LABELS * 50)
    result, _ = audit([(text, label) for (text, _), label in zip(tiny.rows(150), labels, strict=True)])
    assert result.metrics["accuracy"] < 0.45 and result.suspects == 0


@pytest.mark.parametrize("seed", range(2))
def test_a_row_leads_back_to_the_file_whatever_was_left_out(audit, tmp_path, seed):
    rng = np.random.default_rng(seed)
    forms = [("{}", "{}"), ("{}", "{}"), ("{}\nmy", "{}"), ("", "{}"), ("{}", ""), ("", "")]
    rows = [
        (f"id{at}", *map(str.format, forms[rng.integers(len(forms)) if at > 9 else 0], row))
        for at, row in enumerate(tiny.rows(60, seed))
    ]
    rows.insert(30, ("id", "text", "label"))
    _, ranked = audit(rows, ("id", "text", "label"))
    lines = (tmp_path / "data.csv").read_text().splitlines()
    assert len(ranked) == sum(map(all, rows)) - 1
    for row in ranked:
        assert rows[int(row["row"]) - 1] == (row["id"], row["text"], row["label"])
        assert lines[int(row["line"]) - 1].startswith(row["id"] + ",")


def test_rows_that_an_annotator_rejected_are_counted(encoder, tmp_path):
    records = [
        {"text": text, "accept": [label], "options": [], "answer": "accept" if at % 7 else "ignore", "_input_hash": at}
        for at, (text, label) in enumerate(tiny.rows(40))
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    bertsmith.audit(tmp_path / "a.jsonl", out=tmp_path / "out.csv", model=encoder)
    ranked = read(tmp_path / "out.csv")
    assert len(ranked) == 34 and all(records[int(row["row"]) - 1]["text"] == row["text"] for row in ranked)


def test_several_labels_with_one_missing(audit):
    rows = [
        (f"{text} unused1", f"{label}|extra") if at % 2 or at in PLANTED else (text, label)
        for at, (text, label) in enumerate(tiny.rows(150))
    ]
    result, ranked = audit(plant(rows, lambda label: label.removesuffix("|extra")))
    assert result.task == "multilabel" and first_rows(ranked) == PLANTED
    assert all(set(row["suggested"].split("|")) == {row["label"], "extra"} for row in ranked[:3])
    assert result.confusions[0] == ("", "extra", 3)


def test_values(audit):
    rows = [(text, 1000.5 + 10 * tiny.LABELS.index(label)) for text, label in tiny.rows(150)]
    _, ranked = audit(plant(rows, lambda value: value + 25), task="regression")
    assert first_rows(ranked) == PLANTED
    assert all(float(row["label"]) - float(row["suggested"]) == pytest.approx(25, abs=6) for row in ranked[:3])


def test_tagging_names_the_words(encoder, tmp_path):
    sentences = [
        [(word, "O" if word in tiny.FILLERS else f"S-{label}") for word in f"the {text} my".split()]
        for text, label in tiny.rows(150)
    ]
    for at in PLANTED:
        sentences[at].append(("cat", "S-fruit"))
    for at in range(100, 130):
        sentences[at].append((tiny.WORDS[4 + at % 12], f"S-{tiny.LABELS[at % 12 // 4]}"))
    text = "\n".join("".join(f"{word} {tag}\n" for word, tag in each) for each in sentences)
    (tmp_path / "a.conll").write_text(text)
    bertsmith.audit(tmp_path / "a.conll", out=tmp_path / "out.csv", model=encoder)
    ranked = read(tmp_path / "out.csv")
    assert first_rows(ranked) == PLANTED
    for row in ranked[:3]:
        length = len(sentences[int(row["row"]) - 1])
        assert row["words"] == f"cat ({length})"
        assert row["label"].endswith("cat (fruit)") and row["suggested"].endswith("cat (animal)")
        assert text.splitlines()[int(row["line"]) + length - 2] == "cat S-fruit"


def test_pairs(audit):
    rng, words = np.random.default_rng(0), tiny.WORDS[4:]
    firsts = [rng.choice(words, 6, replace=False) for _ in range(150)]
    rows = [
        (" ".join(each[:3]), " ".join(each[2::-1] if at % 2 else each[3:]), "same" if at % 2 else "other")
        for at, each in enumerate(firsts)
    ]
    _, ranked = audit(plant(rows, {"same": "other", "other": "same"}.get), ("sentence1", "sentence2", "label"))
    assert first_rows(ranked) == PLANTED
    assert (ranked[0]["text"], ranked[0]["text_pair"]) == rows[int(ranked[0]["row"]) - 1][:2]


def test_one_word_at_the_end_of_a_long_document_decides(audit):
    rng = np.random.default_rng(0)
    fillers = (" ".join(rng.choice(tiny.UNUSED, 140, p=rng.dirichlet([0.3] * 20))) for _ in range(120))
    rows = [(f"{text} {tiny.TOPICS[label][0]}", label) for text, label in zip(fillers, tiny.LABELS * 40, strict=True)]
    assert first_rows(audit(plant(rows))[1]) == PLANTED


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl", ".parquet"])
def test_text_stays_text_and_numbers_are_numbers(encoder, tmp_path, suffix):
    rows = [{"text": f"={text}", "label": f"@{label}", "score": "+x"} for text, label in tiny.rows(30)]
    bertsmith.audit(rows, out=(out := tmp_path / f"out{suffix}"), model=encoder)
    if suffix == ".csv":
        first = read(out)[0]
        assert all(first[name][0] == "'" for name in ("text", "label", "suggested", "score_3"))
        return
    if suffix == ".xlsx":
        names, cells = list(openpyxl.load_workbook(out).active.iter_rows(max_row=2))
        assert [cell.data_type for cell in cells] == list("nsssns")
        first = {name.value: cell.value for name, cell in zip(names, cells, strict=True)}
    elif suffix == ".jsonl":
        first = json.loads(out.read_text().splitlines()[0])
    else:
        first = pyarrow.parquet.read_table(out).to_pylist()[0]
    assert rows[first["row"] - 1] == {"text": first["text"], "label": first["label"], "score": first["score_3"]}
    assert isinstance(first["score"], float)


def test_the_command_replaces_no_file_unasked_and_never_its_input(encoder, tmp_path, capsys):
    data, out = tiny.write_table(tmp_path / "a.csv", plant(tiny.rows(150))), tmp_path / "out.csv"
    given = data.read_bytes()
    out.write_text("mine")
    (tmp_path / "link.csv").symlink_to(data)
    command = ["audit", str(data), "--model", str(encoder), "--out"]
    assert main([*command, str(out)]) == 2 and out.read_text() == "mine"
    assert main([*command, str(tmp_path / "link.csv"), "--overwrite"]) == 2 and data.read_bytes() == given
    assert main([*command, str(out), "--overwrite"]) == 0 and len(read(out)) == 150
    assert "Suspects: 3 of 150" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rows", "out", "message"),
    [
        (tiny.rows(6) * 5, "out.csv", "6 different texts"),
        ([(text, f"c{at // 2}") for at, (text, _) in enumerate(tiny.rows(20))], "out.csv", "No class"),
        ([*tiny.rows(30), ("cat " * 9000, "animal")], "out.xlsx", "does not fit into xlsx"),
    ],
)
def test_refusals(encoder, tmp_path, rows, out, message):
    with pytest.raises(bertsmith.InputError, match=message):
        bertsmith.audit(tiny.write_table(tmp_path / "a.csv", rows), out=tmp_path / out, model=encoder)
    assert not (tmp_path / out).exists()


def test_a_model_that_was_trained_on_the_rows_is_refused(of_each_task, tmp_path):
    model, data = of_each_task["classification"]
    with pytest.raises(bertsmith.InputError, match="would vouch"):
        bertsmith.audit(data, out=tmp_path / "out.csv", model=model.with_name("classification-tuned"))
