import gc
import os
import pkgutil
import signal
from importlib import import_module

# Before the libraries are imported: no test reaches the Hub, and none reports to anyone.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "ORT_DISABLE_TELEMETRY": "1"}

import pytest
import torch
import transformers
from matplotlib.figure import Figure

import bertsmith
from tests import quick, tiny  # noqa: F401

# The package imports most modules on first use. One that was first imported while a test had patched a name would keep
# the patch, through `from ... import`, for every later test.
for module in pkgutil.walk_packages(bertsmith.__path__, "bertsmith."):
    if module.name != "bertsmith.__main__":
        import_module(module.name)


# A shell's background job ignores Ctrl-C, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """By default, collections would walk the libraries' million objects again and again."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test leaves a tokenized corpus in the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def quick_plots(request, monkeypatch):
    """Skip matplotlib's rendering, which takes longer than most tiny runs. Plots are still built, and pages filled."""
    if not request.node.get_closest_marker("pages") and request.path.parent.name != "report":
        monkeypatch.setattr(Figure, "savefig", lambda _, file, **__: file.write("<svg></svg>\n"))


@pytest.fixture(scope="session", params=tiny.FAMILIES)
def family_folder(request, tmp_path_factory):
    """A classifier of each family with random weights, saved by transformers."""
    return tiny.save(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """A BERT with no head."""
    return tiny.save(tmp_path_factory.mktemp("encoder"), kind=transformers.AutoModel)


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    return tiny.write_table(tmp_path_factory.mktemp("data") / "train.csv", tiny.rows(600))


@pytest.fixture(scope="session")
def unseen_table(tmp_path_factory):
    return tiny.write_table(tmp_path_factory.mktemp("data") / "test.csv", tiny.rows(150, seed=7))


@pytest.fixture(scope="session")
def tuned(encoder, table, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    bertsmith.finetune(table, out=out, model=encoder, steps=120, lr=2e-3, device="cpu")
    return out


@pytest.fixture(scope="session")
def exported(tuned, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported")
    bertsmith.export(tuned, out=out)
    return out


@pytest.fixture(scope="session")
def of_each_task(encoder, tmp_path_factory):
    """By task, an exported model whose head is only probed, and its training file."""
    folder, made = tmp_path_factory.mktemp("tasks"), {}
    labels = {
        "classification": lambda _, label: label,
        "regression": lambda text, _: len(text) / 4,
        "multilabel": lambda text, label: label + "|old" * ("old" in text),
        "tagging": lambda text, label: " ".join("O" if word in tiny.FILLERS else f"B-{label}" for word in text.split()),
    }
    for task, label in labels.items():
        data = tiny.write_table(folder / f"{task}.csv", [(row[0], label(*row)) for row in tiny.rows(90)])
        bertsmith.finetune(data, out=folder / f"{task}-tuned", model=encoder, task=task, steps=0, device="cpu")
        bertsmith.export(folder / f"{task}-tuned", out=folder / task)
        made[task] = folder / task, data
    return made
