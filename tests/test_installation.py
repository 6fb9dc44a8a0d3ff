import json
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from contextlib import closing
from http.client import HTTPConnection
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import bertsmith
from bertsmith.installation import FULL_INSTALL

ROOT = Path(__file__).parent.parent
# Each takes from a tenth of a second to several to import.
HEAVY = {
    "fsspec", "huggingface_hub", "jinja2", "matplotlib", "numba", "numpy", "onnx", "onnxruntime", "pyarrow", "scipy",
    "tokenizers", "torch", "transformers",
}  # fmt: skip


def build(kind, project):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('{kind}')"
    subprocess.run([sys.executable, "-c", code], cwd=project, check=True)
    (built,) = (project / kind).iterdir()
    return built


def requirements(project):
    lines = tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]
    return {each.name: each for each in map(Requirement, lines)}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "src/bertsmith", folder / "src/bertsmith", ignore=lambda *_: ["__pycache__"])
    (folder / "runtime").mkdir()
    for name in ("pyproject.toml", "README.md", "runtime/pyproject.toml", "runtime/setup.py"):
        shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def light_wheel(checkout):
    return build("wheel", checkout / "runtime")


@pytest.fixture(scope="module")
def light_packages(light_wheel, tmp_path_factory):
    """A folder with the unpacked wheel, and links to just those installed packages that it requires."""
    folder, seen = tmp_path_factory.mktemp("site-packages"), set()
    path = [os.path.abspath(os.environ.get("BERTSMITH_TOKENIZERS_1", folder)), *sys.path]  # noqa: PTH100

    def link(distribution, extras):
        for each in map(Requirement, distribution.requires or ()):
            wanted = not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras))
            if wanted and (name := canonicalize_name(each.name)) not in seen:
                seen.add(name)
                found = next(iter(metadata.distributions(name=name, path=path)))
                for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                    if not (folder / top).exists():
                        (folder / top).symlink_to(found.locate_file(top))
                link(found, each.extras)

    shutil.unpack_archive(light_wheel, folder, "zip")
    link(*metadata.distributions(path=[str(folder)]), ())
    return folder


def light_python(packages, code):
    """Return the command that runs `code` where no other packages can be seen."""
    start = f"import sys; sys.path.append({str(packages)!r}); from bertsmith.cli import main"
    return [sys.executable, "-I", "-S", "-c", f"{start}\n{code}"]


def in_light_install(packages, commands):
    """Run commands in one process. Return each one's status, output and errors."""
    code = """
import contextlib, io, json
for command in json.load(sys.stdin):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(command)
    print(json.dumps([status, out.getvalue(), errors.getvalue()]))
"""
    command, given = light_python(packages, code), json.dumps(commands, default=str)
    done = subprocess.run(command, input=given, cwd=packages.parent, stdout=subprocess.PIPE, text=True, check=True)
    return list(map(json.loads, done.stdout.splitlines()))


def test_each_wheel_holds_every_file_of_the_package_and_the_command(checkout, light_wheel, tmp_path):
    package = checkout / "src/bertsmith"
    expected = {path.relative_to(package.parent).as_posix() for path in package.rglob("[!.]*") if path.is_file()}
    assert expected > {"bertsmith/py.typed", "bertsmith/report/templates/page.html.jinja"}
    with tarfile.open(build("sdist", checkout / "runtime")) as archive:
        archive.extractall(tmp_path, filter="data")
    assert not (checkout / "runtime/src").exists() and not (checkout / "src/bertsmith.egg-info").exists()
    wheels = build("wheel", checkout), light_wheel, build("wheel", *tmp_path.iterdir())
    for path in wheels:
        with zipfile.ZipFile(path) as wheel:
            assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
            (entry_points,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
            assert b"bertsmith = bertsmith.cli:main" in wheel.read(entry_points)
    # With one name and two versions, pip replaces either with the other.
    versions = [bertsmith.__version__ + local for local in ("", "+runtime", "+runtime")]
    assert [path.name.split("-")[:2] for path in wheels] == [["bertsmith", version] for version in versions]


def test_the_light_install_asks_for_a_part_of_what_the_full_one_does(light_packages):
    full, light = requirements(ROOT), requirements(ROOT / "runtime")
    assert [name for name in light if light[name] != full.get(name)] == ["tokenizers"]
    assert light["tokenizers"].specifier.contains("1.0.0")
    assert not [name for name in FULL_INSTALL if (light_packages / name).exists()]
    sizes = (
        Path(top, name).stat().st_size for top, _, names in os.walk(light_packages, followlinks=True) for name in names
    )
    assert 50e6 < sum(sizes) < 300e6


def test_the_light_install_predicts_and_evaluates_every_task(light_packages, of_each_task, tmp_path):
    for task, (model, data) in of_each_task.items():
        commands = [
            ["predict", model, data, "--json", "--out", (sheet := tmp_path / f"{task}.xlsx")],
            ["evaluate", model, sheet, "--json", "--label", "label_2" if task == "classification" else "label"],
            ["evaluate", model, data],
        ]
        statuses, (answers, scores, summary), errors = zip(*in_light_install(light_packages, commands), strict=True)
        assert statuses == (0, 0, 0), errors
        expected = bertsmith.predict(model, data).to_json()
        close = json.loads(expected, parse_float=lambda number: pytest.approx(float(number), abs=1e-4))
        assert list(map(json.loads, answers.splitlines())) == close
        assert json.loads(scores)["metrics"] == pytest.approx(bertsmith.evaluate(model, data).metrics, abs=1e-4)
        assert "90 examples (onnx)" in summary


def test_the_light_install_embeds(light_packages, encoder, table, tmp_path):
    bertsmith.export(encoder, out=tmp_path / "model", task="embedding")
    ((status, _, errors),) = in_light_install(
        light_packages, [["embed", tmp_path / "model", table, "--out", tmp_path / "a.npy"]]
    )
    assert status == 0, errors
    assert np.load(tmp_path / "a.npy") == pytest.approx(bertsmith.embed(encoder, table).vectors, abs=1e-4)


def test_the_light_install_serves(light_packages, of_each_task):
    model, _ = of_each_task["classification"]
    command = [*light_python(light_packages, "sys.exit(main())"), "serve", model, "--port", "0", "--json"]
    with subprocess.Popen(command, cwd=light_packages.parent, stdout=subprocess.PIPE) as server:
        try:
            with closing(HTTPConnection(urlsplit(json.loads(server.stdout.readline())["url"]).netloc)) as client:
                client.request("POST", "/predict", '{"inputs": "cat dog"}', {"Content-Type": "application/json"})
                best, *_ = json.load(client.getresponse())
        finally:
            server.terminate()
    (expected,) = bertsmith.load(model).predict("cat dog")
    assert best == pytest.approx({"label": expected.label, "score": expected.score}, abs=1e-4)


def test_what_the_light_install_cannot_do_says_what_to_install(light_packages, of_each_task, bert, tmp_path):
    model, data = of_each_task["classification"]
    bertsmith.predict(model, data, out=(parquet := tmp_path / "rows.parquet"))
    out = ["--out", tmp_path / "new"]
    full = [
        *([verb, data, *out] for verb in ("build", "finetune", "pretrain", "profile")),
        ["check", data],
        ["compress", model, data, *out],
        ["export", model, *out],
        ["embed", model, data, "--out", tmp_path / "new.npy"],
        ["predict", bert, data],
        ["evaluate", model, data, "--backend", "torch"],
    ]
    arrow = [["predict", model, parquet], ["predict", model, data, "--out", tmp_path / "new.parquet"]]
    remedies = ["pip install ."] * len(full) + ["pip install pyarrow"] * len(arrow)
    for (status, _, errors), remedy in zip(in_light_install(light_packages, full + arrow), remedies, strict=True):
        assert status == 2 and remedy in errors, errors
    assert list(tmp_path.iterdir()) == [parquet]


@pytest.mark.parametrize("arguments", ["--version", "build --help"])
def test_help_and_version_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "bertsmith", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "bertsmith" in done.stdout and "argparse" in imported
    assert not imported & HEAVY
