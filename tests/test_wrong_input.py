"""Every verb answers wrong files and options with status 2 and one message, which has a remedy that the verb takes."""

import json
import re
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from bertsmith.cli import VERBS, main
from bertsmith.flags import flag_name

SAMPLES = Path(__file__).parent / "stored/0.1.0"
COMMANDS = {
    "build": "build {data} --model {model} --out new",
    "finetune": "finetune {data} --model {model} --out new",
    "compress": "compress {model} {data} --out new",
    "pretrain": "pretrain {data} --model {model} --out new",
    "check": "check {data} --model {model}",
    "audit": "audit {data} --model {model} --out new.csv",
    "profile": "profile {data} --model {model} --out new",
    "export": "export {model} --out new",
    "evaluate": "evaluate {model} {data}",
    "predict": "predict {model} {data} --out new.csv",
    "embed": "embed {model} {data} --out new.npy",
    "serve": "serve {model} --port 0",
}
FILES = {
    "empty.csv": b"",
    "latin.csv": "text,label\ncafé,a\n".encode("cp1252"),
    "zipped.csv": b"PK\x03\x04",
    "headless.csv": b"The cat is here and it plays.,cat\nThe ox is not here at all.,ox\n",
    "ragged.csv": b"text,label\ncat,a\nox,b,c\n",
    "gap.txt": b"cat\n\nox\n",
    "list.yaml": b"- 1",
    "deep.yaml": b"[" * 1000,
    "broken.yaml": b"layers: [",
    "windows.yaml": rb'test: "data\01.csv"',
}
EVERY = " ".join(VERBS)
LONG = "x" * 300


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = shutil.copytree(SAMPLES, tmp_path_factory.mktemp("wrong") / "samples")
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    (folder / "nothing").mkdir()
    (folder / "loop").symlink_to("loop")
    return folder


@pytest.fixture
def refusal(samples, monkeypatch, capsys):
    monkeypatch.chdir(samples)

    def message(verb, flags="", data="train.csv", model="model"):
        before = sorted(Path().rglob("*"))
        status = main(shlex.split(f"{COMMANDS[verb].format(data=data, model=model)} {flags}"))
        out, err = capsys.readouterr()
        assert (status, out, err.count("error: ")) == (2, "", 1), err
        assert sorted(Path().rglob("*")) == before
        said = err.partition("error: ")[2]
        takes = {flag_name(field.name) for field in fields(VERBS[verb])} | set(re.findall(r"--[\w-]+", flags))
        assert set(re.findall(r"--[\w-]+", said.partition(": bertsmith ")[0])) <= takes, said
        return said

    return message


@pytest.mark.parametrize("verb", [verb for verb in VERBS if "{data}" in COMMANDS[verb]])
def test_wrong_data(refusal, verb):
    for data, remedy in {
        "nowhere.csv": "Check the path",
        "train.csv/inside.csv": "Check the path",
        f"{LONG}.csv": "Check the path",
        "''": "is empty. Give a path",
        "nothing": "Give a",
        "empty.csv": "Give ",
        "latin.csv": "--encoding",
        "zipped.csv": "unpack it",
        "headless.csv": "Add --no-header",
        "ragged.csv": "line 3",
    }.items():
        assert remedy in refusal(verb, data=data)


@pytest.mark.parametrize("repeats", [1, 100])
def test_a_sentence_in_place_of_a_file(refusal, repeats):
    assert "give - as DATA" in refusal("predict", data=f"'{'I was charged twice. ' * repeats}'")


@pytest.mark.parametrize("verb", VERBS)
def test_wrong_model(refusal, verb):
    for model, remedy in {
        "./nowhere": "Check the path",
        "nobody/nothing": "Check the name",
        f"./{LONG}": "Check the path",
        "''": "is empty. Give a path",
        "train.csv": "A model is a folder",
        "nothing": "no config.json",
        "unfinished-tuning": "has not finished",
    }.items():
        assert remedy in refusal(verb, model=model)


@pytest.mark.parametrize(
    ("verbs", "flags", "remedy"),
    [
        (EVERY, "--jsn-lines", "--help"),
        (EVERY, "extra.csv", "does not take"),
        (EVERY, "--config nowhere.yaml", "Check the path"),
        (EVERY, "--config broken.yaml", "line 1: expected"),
        ("check", "--config deep.yaml", "Write an option a line"),
        ("build finetune compress pretrain", "--epochs 1e308", "less than"),
        ("build compress", "--temperature 1e308", "less than"),
        (EVERY, "--config list.yaml", "must map option names"),
        (EVERY, "--config train.csv", "must end in"),
        ("build finetune compress pretrain profile", "--batch_size=8", "Did you mean --batch-size?"),
        ("finetune export", "--speedup 2", "an option of build, compress."),
        ("build finetune compress pretrain profile", "--batch-size 0", "greater than or equal to 1"),
        ("build finetune compress pretrain profile", "--precision fp16 --device cpu", "use fp32 or bf16"),
        ("build finetune compress pretrain", "--exchange topk:2", "at most 1"),
        ("build finetune compress pretrain check", "--eval nowhere.csv", "Check the path"),
        ("build finetune compress pretrain profile evaluate predict embed", "--device gpu", "Use auto, cpu"),
        ("build finetune compress pretrain check profile evaluate predict embed", "--text body", "one of 'text'"),
        ("build finetune compress pretrain check profile evaluate predict embed", "--encoding hex", "utf-8"),
        ("compress pretrain evaluate predict embed", "--max-length 99", "at most 32"),
        ("build finetune check profile", "--max-length 100001", "at most 100000"),
        ("build finetune compress check profile evaluate predict", "--layout mnli", "Leave out --layout"),
        ("build finetune compress check evaluate", "--classes nowhere.txt", "Check the path"),
        ("build finetune compress check evaluate", "--classes gap.txt", "no class on line 2"),
        ("check", f"--label {'9' * 5000}", "a position from 1"),
        ("finetune check", "--task regression", "not a number"),
        ("evaluate predict", "--task tagging", "Leave them out"),
        ("evaluate predict", "--backend onnx", "bertsmith export"),
        ("build finetune compress pretrain profile export", "--out empty.csv", "Give a new or empty folder"),
        ("build finetune compress pretrain profile export", "--out empty.csv/new", "Choose another folder"),
        ("build finetune compress pretrain profile export", "--out store", "Give a new or empty folder"),
        ("build finetune compress pretrain profile export", "--out packed", "add --overwrite"),
        ("build finetune compress pretrain profile export", "--upload nosuch://a", "unknown protocol"),
        ("build finetune compress pretrain profile export", "--out loop", "Choose another folder"),
        ("build finetune compress pretrain profile export", "--upload loop", "is no folder"),
        ("finetune export", "--upload empty.csv/copy", "empty.csv is no folder"),
        ("build finetune compress pretrain", "--test ''", "--test is empty"),
        ("finetune", "--config windows.yaml", "single quotes"),
        ("pretrain", "--store loop", "Name another folder"),
        ("predict embed", "--out new.xls", "ends in"),
        ("predict", "--top-k 0", "greater than or equal to 1"),
        ("predict embed", "--out nowhere/new.jsonl", "Make it"),
        ("build compress", "--recipe broken.yaml", "line 1"),
        ("compress", "--teacher encoder", "Fine-tune it"),
        ("pretrain", "--objectives mlm,nps", "Choose from"),
        ("pretrain", "--vocab train.csv", "Add --size"),
        ("pretrain", "--store empty.csv", "Name another folder"),
        ("profile", "--exchanges auto", "Leave out auto"),
        ("export", "--format transformers --int8", "--format onnx"),
        ("embed", "--pooling projection", "Use --pooling mean"),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_wrong_options(refusal, verbs, flags, remedy):
    for verb in verbs.split():
        assert remedy in refusal(verb, flags)


@pytest.mark.parametrize(
    ("file", "content", "remedy"),
    [
        ("config.json", b"[" * 5000, "Restore the file"),
        ("config.json", {"vocab_size": None}, "vocab_size"),
        ("config.json", {"intermediate_size": -1}, "intermediate_sizes is negative"),
        ("config.json", {"layer_norm_eps": "small"}, "Restore the file"),
        ("config.json", {"architectures": [1]}, "Restore the file"),
        ("config.json", {"id2label": ["cat", "ox"]}, "map numbers to names"),
        ("config.json", {"model_type": ["bert"]}, "These architectures work"),
        ("config.json", {"hidden_act": "silu"}, "Choose another model"),
        ("model.safetensors", None, "Restore the file"),
        ("model.safetensors", b"", "download it again"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors.index.json", b"{}", "no weight_map"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "gone.safetensors"}}', "No such file"),
        ("tokenizer.json", b"{}", "Restore the file"),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_damaged_model(refusal, tmp_path, file, content, remedy):
    path = shutil.copytree("model", tmp_path / "damaged") / file
    if isinstance(content, dict):
        content = json.dumps(json.loads(path.read_text()) | content).encode()
    path.with_name(file.removesuffix(".index.json")).unlink()
    if content is not None:
        path.write_bytes(content)
    for verb in ("finetune", "evaluate", "export"):
        assert remedy in refusal(verb, model=path.parent)


def test_a_name_that_is_not_utf8_is_no_fault(samples, tmp_path):
    out = tmp_path / "caf\udce9"
    assert main(["export", str(samples / "model"), "--out", str(out), "--format", "transformers"]) == 0
    assert json.loads((out / "run.json").read_text())["verb"] == "export"
