import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import bertsmith
from bertsmith.cli import main
from tests import tiny

ROOT = Path(__file__).parent.parent


def test_the_serving_example_answers_as_predict_does_without_bertsmith(exported, tmp_path):
    code = re.search("```python\n(.*?)```", (ROOT / "docs/serve.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    (tmp_path / "model").mkdir()
    for name in ("model.onnx", "tokenizer.json", "config.json"):
        shutil.copy(exported / name, tmp_path / "model")
    texts = ["cat " * 2000, *(text for text, _ in tiny.rows(20, seed=5))]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    without = "import sys; sys.modules |= dict.fromkeys(['bertsmith', 'torch', 'transformers', 'onnx'])"
    command = [sys.executable, "-c", f"{without}\n{code}\nprint(json.dumps(predict({texts})))"]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
    expected = bertsmith.predict(exported, tmp_path / "texts.txt")
    found = json.loads(output.splitlines()[-1])
    assert found == [[each.label, pytest.approx(each.score, abs=1e-5)] for each in expected]


def test_the_electra_recipe_learns_to_tag(tmp_path, monkeypatch):
    page = (ROOT / "docs/tasks.md").read_text(encoding="utf-8").replace("\\\n", "")
    command = shlex.split(re.search("bertsmith (.*--layer-decay.*)", page)[1])
    monkeypatch.chdir(tmp_path)
    tiny.save(Path("google/electra-base-discriminator"), "electra", kind=transformers.AutoModel)
    for name, seed in (("eng.train", 0), ("eng.testa", 1)):
        lines = (
            "".join(f"{word} {'O' if word in tiny.FILLERS else 'B-' + label}\n" for word in text.split()) + "\n"
            for text, label in tiny.rows(300, seed)
        )
        Path(name).write_text("".join(lines))
    assert main([*command, "--lr", "3e-3", "--steps", "40"]) == 0  # random weights need a higher rate
    assert bertsmith.evaluate("ner", "eng.testa").metrics["f1"] > 0.6


@pytest.mark.parametrize("example", [None, "three-layers.yaml", "ternary.yaml"])
def test_the_recipes_of_the_manual_and_the_examples_run(table, tmp_path, example):
    page = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    text = (ROOT / "examples/recipes" / example).read_text() if example else page.split("```")[1].removeprefix("yaml")
    (tmp_path / "given.yaml").write_text(text)
    model = tiny.save(tmp_path / "model", num_hidden_layers=6, hidden_size=48, intermediate_size=64)
    result = bertsmith.compress(model, table, out=tmp_path / "out", recipe=tmp_path / "given.yaml", steps=11)
    assert result.int8 and result.compressed.weights_bytes < 0.6 * result.original.weights_bytes
