import csv
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import bertsmith
from bertsmith.cli import VERBS, main
from tests import tiny

GOOD = "text,label\n" + "".join(f"{text},{label}\n" for text, label in tiny.rows(30))


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


def start(*arguments, flags=()):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, *flags, "-m", "bertsmith", *map(str, arguments)], text=True, **pipes)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "data.csv"),
        ("", [], "is empty"),
        ("text,label\n", [], "no rows"),
        ("text,label\ncat,a\ndog,a\n", [], "only one class"),
        (GOOD + "cat,animal,extra\n", [], "line 32"),
        (GOOD, ["--label", "topic"], "topic"),
        (GOOD, ["--eval", "nowhere.csv"], "nowhere.csv"),
        (GOOD, ["--model", "nobody/no-such-model"], "nobody/no-such-model"),
        (GOOD, ["--model", "./no/folder"], "no model folder"),
        (GOOD, ["--epochs", "-1"], "--epochs -1"),
        (GOOD, ["--lr", "nan"], "--lr nan"),
        (GOOD, ["--schedule", "wavy"], "'linear'"),
        (GOOD, ["--epochs", "1", "--steps", "1"], "exclude each other"),
        (GOOD, ["--speedup", "2", "--max-drop", "1"], "exclude each other"),
        (GOOD, ["--compress-steps", "-5"], "--compress-steps -5"),
        (GOOD, ["--max-length", "100001"], "at most 100000"),
        (GOOD, ["--max-length", "2"], "no room"),
        (GOOD, ["--device", "cuda:99"], "--device cpu"),
        (GOOD, ["--epoch", "1"], "--epoch"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_gets_status_2_and_one_message(command, encoder, tmp_path, content, flags, message):
    if content is not None:
        (tmp_path / "data.csv").write_text(content)
    status, out, err = command("build", tmp_path / "data.csv", "--out", tmp_path / "out", "--model", encoder, *flags)
    assert (status, out, err.count("error: ")) == (2, "", 1)
    assert message in err.partition("error: ")[2]
    assert not (tmp_path / "out").exists()


def test_json_has_the_promised_keys_and_people_get_a_table(command, encoder, table, tmp_path):
    arguments = ("build", table, "--out", tmp_path, "--model", encoder, "--steps", 5, "--test", table, "--max-drop", 5)
    arguments += ("--method", "prune")
    result = json.loads(command(*arguments, "--json")[1])
    for side in ("before", "after"):
        assert result[side].keys() >= {"metrics", "test_metrics", "bytes", "examples_per_second", "latency_ms"}
    assert result["finetune"].keys() >= {"steps", "train_seconds", "examples_per_second", "tokens_per_second"}
    status, shown, _ = command(*arguments)
    assert status == 0
    for expected in ("size", "throughput", "latency", f"{result['after']['test_metrics']['accuracy']:.2%}"):
        assert expected in shown
    assert json.loads(command("evaluate", tmp_path, table, "--json")[1])["metrics"] == result["after"]["test_metrics"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.yaml", "epochs: 9\nlr: 1e-3\nbatch-size: 4\nseed: 7"), ("a.toml", "epochs=9\nlr=1e-3\nbatch_size=4\nseed=7")],
)
def test_flags_win_over_the_config(command, encoder, table, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    out = tmp_path / "out"
    command("finetune", table, "--out", out, "--model", encoder, "--config", tmp_path / name, "--steps", 1, "--seed", 0)
    options = json.loads((out / "run.json").read_text())["options"]
    assert [options[key] for key in ("epochs", "steps", "lr", "batch_size", "seed")] == [None, 1, 1e-3, 4, 0]


def test_a_misspelt_config_key_is_named(command, table, tmp_path):
    (tmp_path / "a.yaml").write_text("epoch: 3")
    assert "Did you mean epochs?" in command("finetune", table, "--config", tmp_path / "a.yaml")[2]


@pytest.mark.parametrize("verb", VERBS)
def test_each_verb_has_help_and_a_function(verb, capsys):
    with pytest.raises(SystemExit):
        main([verb, "--help"])
    assert f"usage: bertsmith {verb}" in capsys.readouterr().out
    assert getattr(bertsmith, verb).__name__ == verb


def test_predict_answers_each_line_as_it_comes_and_never_imports_torch(exported):
    with start("predict", exported, "-", "--json", flags=["-v"]) as process:
        imports = ThreadPoolExecutor().submit(process.stderr.read)
        for text, label in (("cat dog", "animal"), ("plum fig", "fruit")):
            print(text, file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["label"] == label
        process.stdin.close()
        assert process.wait() == 0
        assert "import 'onnxruntime'" in imports.result()
        assert "import 'torch'" not in imports.result()


def test_an_interrupt_is_status_130(exported):
    with start("predict", exported, "-") as process:
        print("cat dog", file=process.stdin, flush=True)
        assert process.stdout.readline().startswith("animal\t")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert process.stderr.read() == "error: Interrupted.\n"


def test_predict_lines_up_with_its_input_and_overwrites_nothing(command, exported, tmp_path):
    data = tiny.write_table(tmp_path / "new.csv", [(1, "red blue"), (2, ""), (3, "cat dog")], ("id", "text"))
    out = tmp_path / "answers.jsonl"
    assert command("predict", exported, data, "--out", out)[:2] == (0, "")
    labels = [json.loads(line)["label"] for line in out.read_text().splitlines()]
    assert (len(labels), labels[0], labels[2]) == (3, "colour", "animal")
    assert "--overwrite" in command("predict", exported, data, "--out", out)[2]
    assert "is the input" in command("predict", exported, data, "--out", data, "--overwrite")[2]


def test_labels_stay_text_in_spreadsheets_and_terminals(command, encoder, tmp_path):
    names = dict(zip(tiny.LABELS, ["=1+1", "-1", "[red]\x1b[2J"], strict=True))
    data = tiny.write_table(tmp_path / "t.csv", [(text, names[label]) for text, label in tiny.rows(90)])
    bertsmith.finetune(data, out=tmp_path / "model", model=encoder, steps=0)
    command("predict", tmp_path / "model", data, "--out", tmp_path / "answers.csv")
    with (tmp_path / "answers.csv").open(newline="") as file:
        assert {row["label"] for row in csv.DictReader(file)} == {"'=1+1", "-1", "[red]\x1b[2J"}
    assert "[red]\\x1b[2J\t" in command("predict", tmp_path / "model", data)[1]
