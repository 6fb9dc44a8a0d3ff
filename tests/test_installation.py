import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Each takes from a tenth of a second to several to import.
HEAVY = {
    "fsspec", "huggingface_hub", "jinja2", "matplotlib", "numba", "numpy", "onnx", "onnxruntime", "pyarrow", "scipy",
    "tokenizers", "torch", "transformers",
}  # fmt: skip


def test_the_wheel_holds_every_file_of_the_package_and_the_command(tmp_path):
    package = shutil.copytree(ROOT / "src/bertsmith", tmp_path / "src/bertsmith", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)
    expected = {path.relative_to(package.parent).as_posix() for path in package.rglob("[!.]*") if path.is_file()}
    assert expected > {"bertsmith/py.typed", "bertsmith/report/templates/page.html.jinja"}
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        (entry_points,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
        assert b"bertsmith = bertsmith.cli:main" in wheel.read(entry_points)


@pytest.mark.parametrize("arguments", ["--version", "build --help"])
def test_help_and_version_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "bertsmith", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "bertsmith" in done.stdout and "argparse" in imported
    assert not imported & HEAVY
