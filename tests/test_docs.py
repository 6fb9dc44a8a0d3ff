import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_serving_example_runs(exported, tmp_path, monkeypatch, capsys):
    code = re.search("```python\n(.*?)```", (ROOT / "docs/serve.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    shutil.copytree(exported, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    exec(code.replace("I was charged twice", "the old red blue").replace("The app closes at once", "cat dog"), {})
    assert capsys.readouterr().out == "['colour', 'animal']\n"
