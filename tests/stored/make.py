"""Writes one sample of each stored format, and what this release reads from it: python -m tests.stored.make

The folder is named for the release, and is never written again. Its texts are model-written.
"""

import json
import shutil
from contextlib import chdir, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import bertsmith
from bertsmith.pretraining.corpus.store import Store
from bertsmith.training.checkpoints import saved_checkpoints
from tests import faults, quick, tiny  # noqa: F401
from tests.pretraining import corpora

TEXTS = ["The cat one .", "green playing two", "Playful ox", "six bananas"]
SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
SHARED = {"batch_size": 8, "dropout": 0, "device": "cpu"}
PRETRAINING = {"sentences": "lines", "objectives": "mlm,so", "max_length": 24, "steps": 4, **SHARED}
# A probe would bring every score to 1, where it tells nothing about the weights.
TUNING = {
    "model": "encoder",
    "head_init": "random",
    "steps": 16,
    "lr": 1e-2,
    "save_every": 8,
    "eval_every": 5,
    **SHARED,
}
COMPRESSION = {"recipe": "recipe.yaml", "steps": 6, "save_every": 3, **SHARED}
# Between them, these rules write every part that a packed matrix can have.
RECIPE = """\
weight_quantization:
- {modules: [layer.0.attention.self], bits: 4, groups: 2, symmetric: false}
- {modules: [word_embeddings, layer.1.attention.self], bits: 2}
sparse_pruning:
- {modules: [layer.0.attention.self.query, layer.1.attention.output.dense], keep: 0.6}
row_pruning:
- {modules: [layer.0.intermediate.dense], keep: 0.5}
activation_quantization:
- {modules: [layer.1.attention.self], bits: 8}
training: {lr: 1e-3}
"""


def answers(model, backend):
    return [asdict(each) for each in bertsmith.load(model, backend=backend).predict(TEXTS)]


def vectors(model):
    with TemporaryDirectory() as folder:
        Path(folder, "texts.txt").write_text("\n".join(TEXTS))
        bertsmith.embed(model, Path(folder, "texts.txt"), out=Path(folder, "vectors.npy"), device="cpu")
        return np.load(Path(folder, "vectors.npy")).tolist()


def arrays(folder):
    store = Store(folder)
    whole = {
        name: getattr(store, name).tolist() for name in ("ids", "flags", "sentences", "documents", "counts", "idf")
    }
    terms = [store.term_counts(document) for document in range(len(store.documents) - 1)]
    return whole | {
        name: np.concatenate([each[at] for each in terms]).tolist() for at, name in enumerate(("terms", "term_counts"))
    }


def _make():
    corpora.write(Path("corpus.txt"), corpora.random_documents(0, count=16, longest=5))
    rows = [(f"The {topic} {number} .", topic) for number in corpora.COUNT for topic in corpora.TOPICS]
    tiny.write_table(Path("train.csv"), rows + [(f"playful {text}", label) for text, label in rows])
    Path("recipe.yaml").write_text(RECIPE)

    corpora.save_model(Path("start"), max_position_embeddings=32, **SHAPE)
    bertsmith.pretrain("corpus.txt", model="start", out="encoder", store="stores", **PRETRAINING)
    next(Path("stores").glob("[!.]*")).rename("store")
    tuned = bertsmith.finetune("train.csv", out="model", **TUNING)
    bertsmith.compress("model", "train.csv", out="packed", **COMPRESSION)
    with faults.before(faults.STEP, 10, faults.crash), suppress(SystemError):
        bertsmith.finetune("train.csv", out="unfinished-tuning", **TUNING)
    with faults.before(faults.STEP, 5, faults.crash), suppress(SystemError):
        bertsmith.compress("model", "train.csv", out="unfinished-compression", **COMPRESSION)
    Path("cascade.yaml").write_text("student: {steps: 40, edited_tokens: 5000, deferred: 0.5}\nint8: true\n")
    bertsmith.compress("model", "train.csv", out="cascade", recipe="cascade.yaml", device="cpu")
    assert list(saved_checkpoints(Path("unfinished-tuning"))) == [8]

    shutil.rmtree("start")
    shutil.rmtree("stores")
    for page in Path().glob("*/report.html"):  # large, and nothing reads them
        page.unlink()
    recorded = {
        "vectors": {name: vectors(name) for name in ("encoder", "model", "packed")},
        "answers": {
            "model": {"torch": answers("model", "torch")},
            "packed": {backend: answers("packed", backend) for backend in ("torch", "onnx")},
            "cascade": {backend: answers("cascade", backend) for backend in ("torch", "onnx")},
        },
        "result": asdict(tuned),
        "store": arrays(Path("store")),
    }
    Path("recorded.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    (release := Path(__file__).parent / bertsmith.__version__).mkdir()
    with chdir(release):  # so that run.json holds no path of a machine
        _make()
