"""Regression, multilabel and tagging through every verb, with transformers and seqeval as oracles."""

import csv
import json
import re

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file
from scipy.special import expit
from seqeval.metrics import f1_score

import bertsmith
from bertsmith import InputError
from bertsmith.cli import main
from bertsmith.data.batching import Shuffle
from bertsmith.data.schema.tags import spans, spans_to_tags
from bertsmith.model.io.folder import open_model
from tests import tiny
from tests.report.reading import run_snippets, sections

TASKS = ["regression", "multilabel", "tagging"]
TOPIC = {word: topic for topic, words in tiny.TOPICS.items() for word in words}
TAGGER = transformers.AutoModelForTokenClassification
TAGS = ["O", "B-animal", "I-animal", "B-fruit", "I-fruit"]


def sentences(count, seed=0, longest=8):
    rng = np.random.default_rng(seed)
    return [list(map(str, rng.choice([*TOPIC, *tiny.FILLERS], rng.integers(2, longest)))) for _ in range(count)]


def label(task, words):
    topics = [TOPIC.get(word) for word in words]
    if task == "regression":
        return 5000 + 1000 * topics.count("fruit") / len(words) + 0.5
    if task == "multilabel":
        return sorted(set(topics) - {None})
    return [f"B-{topic}" if topic in ("animal", "fruit") else "O" for topic in topics]


def write(path, task, rows):
    if task == "tagging":
        blocks = ("".join(f"{word} {tag}\n" for word, tag in zip(row, label(task, row), strict=True)) for row in rows)
        path.with_suffix(".txt").write_text("\n".join(blocks))
        return path.with_suffix(".txt")
    path.write_text("".join(json.dumps({"text": " ".join(row), "label": label(task, row)}) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def trained(encoder, tmp_path_factory):
    def train(task):
        folder = tmp_path_factory.mktemp(task)
        data, test = (write(folder / f"{n}.jsonl", task, sentences(count, n)) for n, count in enumerate((900, 100)))
        result = bertsmith.finetune(data, out=folder / "out", model=encoder, test=test, steps=200, lr=3e-3)
        return folder / "out", data, test, result

    return {task: train(task) for task in TASKS}


def oracle_tags(folder, words):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(words, is_split_into_words=True, return_tensors="pt")
    model = TAGGER.from_pretrained(folder).eval()
    return [model.config.id2label[index] for index in model(**inputs).logits[0, 1:-1].argmax(1).tolist()]


@pytest.mark.parametrize(
    ("task", "section", "ours", "theirs"),
    [
        ("regression", "Errors by range", "[ValuePrediction(value=5", "[{'label': 'value', 'score': 5"),
        ("multilabel", "Scores by class", "[LabelsPrediction(", "[[{'label': "),
        ("tagging", "Scores by entity type", "[EntitiesPrediction(", "[["),
    ],
)
@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")  # the tiny one has no pieces
def test_each_task_has_its_page_and_its_card(trained, task, section, ours, theirs):
    folder = trained[task][0]
    assert section in sections((folder / "report.html").read_text(encoding="utf-8"))
    first, second = run_snippets(folder)
    assert first.startswith(ours) and second.startswith(theirs)


@pytest.mark.parametrize("task", TASKS)
def test_each_task_is_inferred_learnt_exported_and_pruned(trained, task, tmp_path):
    folder, data, test, result = trained[task]
    assert bertsmith.load(folder).task == task
    assert next(iter(result.test_metrics.values())) > 0.9
    assert bertsmith.evaluate(folder, test).metrics == result.test_metrics

    bertsmith.export(folder, out=tmp_path / "onnx")
    assert bertsmith.evaluate(tmp_path / "onnx", test).metrics == pytest.approx(result.test_metrics, rel=1e-3)

    small = bertsmith.compress(folder, data, out=tmp_path / "small", method="prune", test=test, max_drop=5)
    metric = small.drop_metric
    assert sum(small.heads) + sum(small.widths) < 3 * (4 + 64)
    assert small.drop_interval[0] < small.before.metrics[metric] - small.after.metrics[metric] < 0.05
    assert bertsmith.evaluate(tmp_path / "small", test).metrics == small.after.test_metrics

    bertsmith.export(tmp_path / "small", out=tmp_path / "stock", format="transformers")
    pruned, stock = (bertsmith.evaluate(tmp_path / name, test, backend="torch").metrics for name in ("small", "stock"))
    assert stock == pytest.approx(pruned, rel=1e-3)
    again = bertsmith.finetune(data, out=tmp_path / "again", model=tmp_path / "small", test=test, steps=0)
    assert again.test_metrics == (
        pytest.approx(pruned, abs=0.05) if task == "multilabel" else pruned
    )  # a new threshold


@pytest.mark.parametrize("task", TASKS)
def test_build_and_the_files_that_predict_writes(trained, encoder, task, tmp_path, capsys):
    _, data, test, _ = trained[task]
    assert (
        main(
            [
                "build",
                str(data),
                "--out",
                str(tmp_path / "m"),
                "--model",
                str(encoder),
                "--steps",
                "3",
                "--method",
                "prune",
            ]
        )
        == 0
    )
    assert f"The drop in {'pearson' if task == 'regression' else 'f1'}" in capsys.readouterr().out
    key = {"regression": "value", "multilabel": "labels", "tagging": "entities"}[task]
    assert main(["predict", str(tmp_path / "m"), str(test), "--json", "--out", str(tmp_path / "a.csv")]) == 0
    assert [key in json.loads(line) for line in capsys.readouterr().out.splitlines()] == [True] * 100
    assert [key in row for row in csv.DictReader((tmp_path / "a.csv").read_text().splitlines())] == [True] * 100


def test_values_and_label_sets_equal_transformers(trained):
    texts = [(" ".join(words),) for words in sentences(20, seed=5)]
    folder = trained["regression"][0]
    values = [each.value for each in bertsmith.load(folder).predict(texts)]
    assert values == pytest.approx(tiny.oracle_logits(folder, texts)[:, 0], abs=0.01)
    assert trained["regression"][3].test_metrics["rmse"] < 100

    folder = trained["multilabel"][0]
    for found, scores in zip(
        bertsmith.load(folder).predict(texts), expit(tiny.oracle_logits(folder, texts)), strict=True
    ):
        expected = {name: score for name, score in zip(tiny.LABELS, scores, strict=True) if score > 0.5}
        assert dict(zip(found.labels, found.scores, strict=True)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_tagger_of_each_family_equals_transformers_and_seqeval(family, tmp_path):
    folder, rows = tiny.save(tmp_path / "m", family, TAGGER, id2label=dict(enumerate(TAGS))), sentences(12)
    expected = f1_score([label("tagging", row) for row in rows], [oracle_tags(folder, row) for row in rows])
    data = write(tmp_path / "a", "tagging", rows)
    assert bertsmith.evaluate(folder, data).metrics["f1"] == pytest.approx(expected)

    bertsmith.export(folder, out=tmp_path / "onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(rows, is_split_into_words=True, padding=True, return_tensors="pt")
    real, logits = inputs.attention_mask.numpy() == 1, TAGGER.from_pretrained(tmp_path / "onnx")(**inputs).logits
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    for side in ("right", "left"):
        padded = dict(tokenizer(rows, is_split_into_words=True, padding=True, padding_side=side, return_tensors="np"))
        found = session.run(None, padded)[0][padded["attention_mask"] == 1]
        np.testing.assert_allclose(found, logits.detach().numpy()[real], atol=1e-4)


@pytest.mark.parametrize("task", TASKS)
def test_steps_in_several_passes_equal_a_plain_loop_on_transformers_own_loss(task, encoder, tmp_path):
    rows = sentences(20)
    data = write(tmp_path / "a.jsonl", task, rows)
    if task == "regression":  # with a spread near 1, where the loss has no other unit
        data.write_text("".join(json.dumps({"text": " ".join(row), "label": len(row) / 2}) + "\n" for row in rows))
    plain = {"head_init": "random", "dropout": 0, "label_smoothing": 0, "eval": data, "task": task, "eval_every": 99}
    plain |= {"batch_size": 8, "accumulate": 3, "lr": 1e-3, "schedule": "constant", "warmup": 0, "weight_decay": 0}
    for steps in (0, 6):
        bertsmith.finetune(data, out=tmp_path / str(steps), model=encoder, steps=steps, **plain)
        open_model(tmp_path / str(steps)).with_logit_scale(1).save(tmp_path / str(steps))

    model = TAGGER.from_pretrained(tmp_path / "0") if task == "tagging" else tiny.oracle(tmp_path / "0")
    if task == "multilabel":  # a saved head's bias also holds the tuned threshold, which is one for all labels
        model.classifier.bias.data.zero_()
    inputs, ids = tiny.oracle_inputs(encoder, [(" ".join(row),) for row in rows]), model.config.label2id
    width = inputs["input_ids"].shape[1]
    targets = {
        "regression": lambda row: len(row) / 2,
        "multilabel": lambda row: [float(name in label(task, row)) for name in ids],
        "tagging": lambda row: [-100, *(ids[tag] for tag in label(task, row)), *[-100] * width][:width],
    }
    inputs["labels"], optimizer = torch.tensor(list(map(targets[task], rows))), torch.optim.Adam(model.parameters())
    for step in range(6):
        model(**{name: tensor[Shuffle(20, 8, seed=0).batch(step)] for name, tensor in inputs.items()}).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    weights = load_file(tmp_path / "6/model.safetensors")
    if task == "multilabel":
        weights["classifier.bias"] -= (weights["classifier.bias"] - model.classifier.bias.data).mean()
    for name, weight in weights.items():
        if "key.bias" not in name:  # its gradient is rounding noise
            torch.testing.assert_close(weight, model.state_dict()[name], atol=5e-5, rtol=0)


def test_entities_have_offsets_into_the_raw_text_however_long(trained, tmp_path):
    text = "  my cat,\u200b the  (pear) " + "a very old fox. " * 40
    expected = [(TOPIC[found[0]], *found.span()) for found in re.finditer("cat|pear|fox", text)]
    model = bertsmith.load(trained["tagging"][0], max_length=10)
    found, nothing, words = model.predict([text, "", ["the", "fig"]])
    entities = [entity for entity in found.entities if entity.text in TOPIC]  # it has never seen punctuation
    assert [(each.label, each.start, each.end) for each in entities] == expected
    assert all(text[each.start : each.end] == each.text for each in found.entities)
    assert (nothing.entities, words.entities[0].start, words.entities[0].text) == ([], 4, "fig")

    (tmp_path / "a.txt").write_text(f"{text}\n\n", encoding="utf-8")
    from_file = bertsmith.predict(trained["tagging"][0], tmp_path / "a.txt", max_length=10)
    assert [[(each.start, each.end) for each in row.entities] for row in from_file] == [
        [(each.start, each.end) for each in found.entities],
        [],
    ]


def test_every_gold_entity_counts_in_any_scheme(trained, tmp_path, caplog):
    folder, words = trained["tagging"][0], ["the", "cat", "a", "fig", "my", "red"] * 30
    tags = [f"B-{TOPIC[word].upper()}" if word in TOPIC else "O" for word in words]
    for name, scheme in (
        ("iob1", [tag.replace("B-", "I-") for tag in tags]),
        ("es", spans_to_tags(spans(tags), 180, ends=True)),
    ):
        (tmp_path / name).write_text("".join(f"{word}\t{tag}\n" for word, tag in zip(words, scheme, strict=True)))
        metrics = bertsmith.evaluate(folder, tmp_path / name, max_length=9).metrics
        assert (metrics["precision"], metrics["recall"], metrics["recall/COLOUR"]) == pytest.approx((1, 2 / 3, 0))
    assert "no class 'COLOUR'" in caplog.text


def test_numbered_tags_are_refused_without_their_names(trained, encoder, tmp_path):
    (data := tmp_path / "a.jsonl").write_text(json.dumps({"tokens": ["cat", "a", "fig"], "ner_tags": [1, 0, 3]}))
    with pytest.raises(InputError, match="--classes FILE"):
        bertsmith.evaluate(trained["tagging"][0], data)
    with pytest.raises(InputError, match="numbers for tags"):
        bertsmith.finetune(data, out=tmp_path / "out", model=encoder)


def test_a_tagger_of_characters_reads_raw_text_by_character(encoder, tmp_path):
    (data := tmp_path / "a.bio").write_text(
        "".join(f"a\tB-X\n{other}\tO\n\n" for other in "中国人民1234567890"), encoding="utf-8"
    )
    bertsmith.finetune(data, out=tmp_path / "out", model=encoder, eval=data, steps=40, lr=3e-3)
    assert [(each.start, each.end) for each in bertsmith.load(tmp_path / "out").predict("a1")[0].entities] == [(0, 1)]


def test_a_model_of_one_task_starts_another_and_scores_no_other(trained, table, tuned, tmp_path, caplog):
    caplog.set_level("INFO")
    bertsmith.finetune(table, out=tmp_path / "a", model=trained["tagging"][0], steps=0)
    assert "New weights: pooler, head" in caplog.text
    bertsmith.finetune(trained["tagging"][1], out=tmp_path / "b", model=tuned, steps=0)
    assert not TAGGER.from_pretrained(tmp_path / "b", output_loading_info=True)[1]["unexpected_keys"]
    with pytest.raises(InputError, match="trained for classification"):
        bertsmith.evaluate(tuned, table, task="regression")


@pytest.mark.parametrize("task", TASKS)
def test_speedup_takes_raw_texts(trained, task, tmp_path):
    (tmp_path / "a.txt").write_text("".join(" ".join(row) + "\n" for row in sentences(60)))
    result = bertsmith.compress(trained[task][0], tmp_path / "a.txt", out=tmp_path / "out", method="prune", speedup=1)
    assert (result.after.metrics, result.drop_interval) == ({}, None)


def test_a_layouts_first_metric_picks_the_best(encoder, tmp_path):
    (data := tmp_path / "a.tsv").write_text("".join(f"x\t{int(y == 'fruit')}\t\t{text}\n" for text, y in tiny.rows(60)))
    result = bertsmith.finetune(data, out=tmp_path / "out", model=encoder, layout="cola", steps=1)
    assert list(result.metrics) == list(bertsmith.evaluate(tmp_path / "out", data).metrics) == ["mcc", "accuracy", "f1"]


def test_the_separator_is_remembered(encoder, tmp_path):
    data = tiny.write_table(tmp_path / "a.csv", [(text, f"{label}/any") for text, label in tiny.rows(60)])
    result = bertsmith.finetune(data, out=tmp_path / "out", model=encoder, separator="/", steps=0, test=data)
    assert bertsmith.evaluate(tmp_path / "out", data).metrics == result.test_metrics


def test_classes_that_look_like_lists_stay_classes_for_their_model(encoder, tmp_path):
    names = ["Arts", "Arts, Music", "Sports", "Sports, Music"]
    data = tiny.write_table(tmp_path / "a.csv", [(text, names[n % 4]) for n, (text, _) in enumerate(tiny.rows(40))])
    first = bertsmith.finetune(data, out=tmp_path / "a", model=encoder, steps=0, task="classification")
    assert bertsmith.finetune(data, out=tmp_path / "a", model=encoder, steps=0) == first
    bertsmith.finetune(data, out=tmp_path / "b", model=tmp_path / "a", steps=0)
    assert bertsmith.load(tmp_path / "b").labels == names


def test_a_regressor_is_rescaled_to_other_units_and_a_total_is_pointed_out(trained, tmp_path, caplog):
    rows = [(" ".join(words), label("regression", words) / 1000 - 3) for words in sentences(200)]
    options = {"model": trained["regression"][0], "task": "regression"}
    result = bertsmith.finetune(tiny.write_table(tmp_path / "a.csv", rows), out=tmp_path / "out", steps=0, **options)
    assert result.metrics["rmse"] < 0.1
    warnings = bertsmith.check(tiny.write_table(tmp_path / "b.csv", [*rows, ("Total", 440)]), **options).warnings
    assert "far from all other values in line 202" in warnings[0]


def test_a_regressor_that_only_knows_nothing_is_not_rescaled(tmp_path):
    start = tiny.save(tmp_path / "start", id2label={0: "value"}, initializer_range=0.02)
    texts = [(text,) for text, _ in tiny.rows(40)]
    values = tiny.oracle_logits(start, texts)[:, 0] + np.tile([1.0, -1.0], 20)
    data = tiny.write_table(
        tmp_path / "a.csv", [(*text, value) for text, value in zip(texts, values + 0.2, strict=True)]
    )
    bertsmith.finetune(data, out=tmp_path / "out", model=start, task="regression", eval=data, steps=0)
    np.testing.assert_array_equal(tiny.oracle_logits(tmp_path / "out", texts), tiny.oracle_logits(start, texts))


def test_a_byte_level_tagger_ships_the_tokens_that_it_was_trained_on(tmp_path):
    vocabulary = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "a", "b", "Ġ"]
    start = tiny.save(tmp_path / "start", "roberta", transformers.AutoModel)
    transformers.RobertaTokenizer({token: n for n, token in enumerate(vocabulary)}, []).save_pretrained(start)
    (tmp_path / "a.bio").write_text("".join(f"a\tB-X\n{'b' * n}\tO\n\n" for n in range(1, 12)))
    bertsmith.finetune(tmp_path / "a.bio", out=tmp_path / "out", model=start, steps=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer(["a", "b"], is_split_into_words=True).tokens() == ["<s>", "Ġ", "a", "Ġ", "b", "</s>"]


def test_split_text_trains_on_more_pairs_and_answers_single_texts(encoder, table, unseen_table, tmp_path):
    result = bertsmith.finetune(table, out=tmp_path, model=encoder, split_text=3, epochs=2, lr=2e-3, test=unseen_table)
    held = len(json.loads((tmp_path / "bertsmith.json").read_text())["held_out"]["rows"])
    assert result.examples_per_second * result.train_seconds == pytest.approx(2 * 3 * (600 - held))
    assert bertsmith.evaluate(tmp_path, unseen_table).metrics == result.test_metrics
    (found,) = bertsmith.load(tmp_path).predict("cat dog")
    assert found.score == pytest.approx(torch.tensor(tiny.oracle_logits(tmp_path, [("cat", "dog")])).softmax(1).max())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_random_weights_from_a_config(family, table, tmp_path):
    tiny.config(family, initializer_range=0.05).save_pretrained(tmp_path / "config")
    tiny.tokenizer(family).save_pretrained(tmp_path / "config")
    options = {"model": tmp_path / "config", "lr": 3e-3}
    with pytest.raises(InputError, match="--from-scratch"):
        bertsmith.finetune(table, out=tmp_path / "start", **options)
    bertsmith.finetune(table, out=tmp_path / "start", from_scratch=True, steps=0, **options)
    for name, weight in load_file(tmp_path / "start/model.safetensors").items():
        expected = (0, 0.05) if weight.ndim > 1 else (float(name.endswith("weight")), 0)
        assert (weight.mean(), weight.std()) == pytest.approx(expected, abs=0.02)
    assert bertsmith.finetune(table, out=tmp_path / "end", from_scratch=True, steps=80, **options).metrics["f1"] > 0.9


@pytest.mark.cuda
@pytest.mark.parametrize("task", TASKS)
def test_each_task_builds_on_a_gpu(task, encoder, tmp_path):
    data = write(tmp_path / "a.jsonl", task, sentences(900))
    result = bertsmith.build(
        data, out=tmp_path / "out", method="prune", model=encoder, steps=200, lr=3e-3, device="cuda"
    )
    assert result.after.metrics[result.drop_metric] > 0.85
