"""report.html and README.md, as the verbs leave them."""

import csv
import json
import logging
import re
import shutil
from functools import partial

import pytest
from huggingface_hub import ModelCard

import bertsmith
from bertsmith.finetuning.job import Evaluator
from bertsmith.pretraining.job import PretrainingJob
from tests import faults, tiny
from tests.pretraining import corpora
from tests.report.reading import plot_texts, run_snippets, sections, table_rows


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(encoder, table, out):
    return lambda **more: bertsmith.finetune(table, **{"out": out, "model": encoder, "steps": 2} | more)


def page(folder):
    return (folder / "report.html").read_text(encoding="utf-8")


def record(folder):
    return json.loads((folder / "run.json").read_text())


def card_scores(folder):
    results = ModelCard.load(folder / "README.md").data.eval_results
    return {each.metric_type: each.metric_value for each in results if each.dataset_name == "eval"}


def calls(monkeypatch, owner, name):
    seen, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: seen.append(given) or original(*given))
    return seen


def test_a_tuned_folder_tells_of_its_run_and_of_no_text_or_path(tuned, encoder, table):
    found, metrics = sections(page(tuned)), record(tuned)["result"]["metrics"]
    headings = ["Scores", "Training", "Scores by class", "Most confused", "Calibration", "Precision against coverage"]
    assert list(found) == headings
    assert table_rows(found["Scores"])[1] == " | ".join(["eval", *(f"{each:.2%}" for each in metrics.values())])
    assert sorted(row.split()[0] for row in table_rows(found["Scores by class"])[1:]) == tiny.LABELS
    assert {"training loss", "accuracy", "kept"} <= plot_texts(page(tuned))[0]
    assert card_scores(tuned) == pytest.approx(metrics, abs=1e-6)
    card = (tuned / "README.md").read_text()
    assert f"a local folder, `{encoder.name}`" in card
    assert not any(each in page(tuned) + card for each in (str(table.parent.parent), *dict(tiny.rows(600))))


@pytest.mark.parametrize("held_out", [True, False])
def test_the_worst_mistakes_are_quoted_with_their_lines(run, out, table, unseen_table, held_out):
    run(report_examples=True, head_init="random", eval=() if held_out else unseen_table)
    with (table if held_out else unseen_table).open() as file:
        lines = list(csv.reader(file))
    quotes = [row.split(" | ") for row in table_rows(sections(page(out))["Worst mistakes"])[1:]]
    answers = bertsmith.load(out).predict([text for _, text, *_ in quotes])
    assert len(quotes) == 25
    for (place, text, wanted, found, score), answer in zip(quotes, answers, strict=True):
        assert lines[int(place.removeprefix("line ")) - 1] == [text, wanted]
        assert wanted != found == answer.label and float(score) == pytest.approx(answer.score, abs=0.006)
        assert text not in (out / "run.json").read_text() + (out / "README.md").read_text()


def test_the_kept_weights_are_not_scored_again(run, out, unseen_table, monkeypatch):
    scorings = calls(monkeypatch, Evaluator, "_predict")
    result = run(steps=6, eval_every=1, lr=0.05, warmup=1, head_init="random", eval=unseen_table)
    assert 0 < result.best_step < len(scorings) == 6
    assert result.metrics == bertsmith.evaluate(out, unseen_table).metrics


def test_a_best_step_from_before_a_resumption_is(run, out, unseen_table, monkeypatch):
    options = {"steps": 6, "eval_every": 1, "lr": 0.05, "warmup": 1, "head_init": "random", "eval": unseen_table}
    with faults.before(faults.STEP, 6, faults.crash), pytest.raises(SystemError):
        run(save_every=1, **options)
    scorings = calls(monkeypatch, Evaluator, "_predict")
    result = run(**options)
    assert result.best_step < 6 and len(scorings) == 2
    assert result.metrics == bertsmith.evaluate(out, unseen_table).metrics


@pytest.mark.pages
def test_pretraining(out, tmp_path, monkeypatch):
    encoder = corpora.save_model(tmp_path / "start", num_hidden_layers=1)
    corpus = corpora.write(tmp_path / "corpus.txt", corpora.random_documents(0, count=40))
    scorings = calls(monkeypatch, PretrainingJob, PretrainingJob.evaluate_losses.__name__)
    result = bertsmith.pretrain(corpus, out=out, model=encoder, steps=2, max_length=16, sentences="lines")
    (pretraining, validation), *_ = scorings
    assert len(scorings) == 3  # the start, the last step, and the test part
    assert result.metrics == pretraining.evaluate_losses(validation)
    assert table_rows(sections(page(out))["Losses by objective"])[1].startswith(
        f"mlm | {result.metrics['mlm_loss']:.4f}"
    )
    assert {"held-out loss", "mlm"} <= plot_texts(page(out))[0]
    assert card_scores(out) == pytest.approx(result.metrics, abs=1e-6)
    tiny.write_table(out / "train.csv", corpora.rows(24))
    assert re.fullmatch(r"torch.Size\(\[1, \d+, 32]\)\n", run_snippets(out)[1])
    assert f"`{encoder.name}`" in (tmp_path / "tuned/README.md").read_text()  # handed on


@pytest.mark.pages
def test_compression_and_its_export(tuned, table, out, tmp_path):
    (tmp_path / "recipe.yaml").write_text("rounds: [{heads: [1, 0, 0], widths: [1, 0, 0], steps: 0}]")
    result = bertsmith.compress(tuned, table, out=out, recipe=tmp_path / "recipe.yaml", report_examples=True)
    found = sections(page(out))
    classes = [row.split(" | ") for row in table_rows(found["Scores by class"])[1:]]
    for column, side in ((5, result.after), (6, result.before)):
        assert sum(float(row[column][:-1]) for row in classes) / 300 == pytest.approx(side.metrics["f1"], abs=1e-3)
    assert result.after.metrics != result.before.metrics and "Worst mistakes" in found
    assert {"before", "after"} <= plot_texts(found["Calibration"])[0]
    assert card_scores(out) == pytest.approx(result.after.metrics, abs=1e-6)
    assert len(run_snippets(out)) == 1  # transformers cannot open it

    bertsmith.export(out, out=tmp_path / "stock", format="transformers")
    card = ModelCard.load(tmp_path / "stock/README.md")
    assert card.data.library_name == "transformers" and not card.data.eval_results
    assert f"accuracy {result.after.metrics['accuracy']:.2%}" in card.text and "exported from" in card.text
    ours, theirs = (re.search("label.{1,4}'(\\w+)'", each)[1] for each in run_snippets(tmp_path / "stock"))
    assert ours == theirs


def test_the_base_is_handed_on_past_a_readme_of_the_user(run, out, encoder, tmp_path):
    run()
    (out / "README.md").write_text("Mine")
    run(overwrite=True)
    run(model=out, out=tmp_path / "next")
    assert (out / "README.md").read_text() == "Mine"
    assert f"a local folder, `{encoder.name}`" in (tmp_path / "next/README.md").read_text()


def test_a_model_from_the_hub_is_the_base_and_random_weights_have_none(run, out, encoder, tmp_path, monkeypatch):
    cached, commit = tmp_path / "models--owner--name", "a" * 40
    shutil.copytree(encoder, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    run(model="owner/name")
    assert ModelCard.load(out / "README.md").data.base_model == "owner/name"
    run(model="owner/name", from_scratch=True, overwrite=True)
    assert ModelCard.load(out / "README.md").data.base_model is None


@pytest.mark.parametrize(
    ("target", "name"),
    [("report.curves.svg", "report.html"), ("runs.cards.card_text", "README.md")],
)
def test_a_document_that_fails_loses_no_model(run, out, tmp_path, target, name, caplog, request):
    with faults.before(f"bertsmith.{target}", 1, faults.crash), pytest.raises(AssertionError, match=name):
        run(out=tmp_path / "strict")  # what any other test would see
    request.addfinalizer(partial(logging.setLogRecordFactory, logging.getLogRecordFactory()))
    logging.setLogRecordFactory(logging.LogRecord)
    with faults.before(f"bertsmith.{target}", 1, faults.crash):
        first = run(upload=str(tmp_path / "copy"))
    assert f"{name} could not be written" in caplog.text
    assert {file.name for file in out.iterdir()} == {"run.json", *record(out)["files"]} - {name}
    assert bertsmith.load(tmp_path / "copy").labels == tiny.LABELS
    with faults.before(faults.STEP, 1, faults.forbid):
        assert run() == first


def test_a_finished_run_needs_neither_document(run, out, tmp_path):
    first = run()
    (out / "README.md").unlink()
    (out / "report.html").unlink()
    assert run(upload=str(tmp_path / "copy")) == first


def test_users_files_beside_a_run_from_before_these_documents_stay(run, out, tmp_path, caplog):
    first, stored, names = run(), record(out), ("README.md", "report.html")
    del stored["options"]["report_examples"]
    (out / "run.json").write_text(json.dumps(stored | {"files": [n for n in stored["files"] if n not in names]}))
    for name in names:
        (out / name).write_text("mine")
    assert run() == first
    for _ in range(2):
        run(overwrite=True, upload=str(tmp_path / "copy"))
        assert [(out / name).read_text() for name in names] == ["mine", "mine"]
    assert caplog.text.count("is yours") == 4
    assert not any((tmp_path / "copy" / name).exists() for name in names)


@pytest.mark.parametrize("edit", [lambda text: text + "More.\n", lambda text: text.replace("# Text", "# My")])
def test_a_card_is_replaced_only_until_it_is_edited(run, out, tuned, edit):
    bertsmith.export(tuned, out=out)
    run(overwrite=True)
    card = out / "README.md"
    assert "exported" not in card.read_text()
    card.write_text(mine := edit(card.read_text()))
    bertsmith.export(tuned, out=out, overwrite=True)
    assert card.read_text() == mine


def test_a_readme_written_during_a_run_stays(run, out):
    with faults.before(faults.STEP, 1, lambda *_: (out / "README.md").write_bytes(b"\xff mine")):
        run()
    assert (out / "README.md").read_bytes() == b"\xff mine"
