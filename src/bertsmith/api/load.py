"""bertsmith.load, and the choice of backend that `evaluate` and `predict` share."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bertsmith.choices import Backend, Location, Pooling
from bertsmith.data.segmentation import Segmentation
from bertsmith.data.tokenizer_versions import require_version_0
from bertsmith.errors import InputError
from bertsmith.global_state import preserve_global_state
from bertsmith.inference.files import read_tokenizer
from bertsmith.inference.hub import ONNX_FILE, fetch_onnx, locate
from bertsmith.inference.manifest import MANIFEST, owns_graph, read_manifest
from bertsmith.inference.predictor import LoadedModel, Runnable, assemble_model
from bertsmith.inference.ranking import as_ranker
from bertsmith.inference.session import with_deferred_output
from bertsmith.inference.text_model import TextModel
from bertsmith.installation import require_full_install
from bertsmith.registry import VECTOR_TASK, SearchTask, TaskName, gives_vectors, ranks

log = logging.getLogger(__name__)

ATTEMPTS = 30  # a swap has fewer steps


def load(
    model: Location,
    *,
    backend: Backend | None = None,
    device: str = "auto",
    max_length: int | None = None,
    task: SearchTask | None = None,
) -> TextModel:
    """Load a model from a folder or a Hub name. It runs model.onnx if there is one, and then never imports torch."""
    if task and not (gives_vectors(task) or ranks(task)):
        raise InputError(f"task {task!r:.80}: a trained model knows its task. Leave it out, or give {VECTOR_TASK!r}.")
    with preserve_global_state():
        return TextModel(load_model(model, backend, device, max_length, task=task))


def load_model(
    model: Location,
    backend: Backend | None,
    device: str,
    max_length: int | None,
    *,
    bulk: bool = False,
    count_deferred: bool = False,
    task: TaskName | None = None,
    pooling: Pooling | None = None,
) -> LoadedModel:
    """Read a model for prediction. `bulk` says that many rows will come, so no memory is spent on latency.

    `task` and `pooling` can ask for the vectors of a model that is no embedder, or has other modules.
    """
    # A run may replace the model meanwhile, and files of two models must never be mixed.
    for _ in range(ATTEMPTS):
        before = _file_identities(Path(model))
        try:
            loaded = _read_model(model, backend, device, max_length, task, pooling, bulk, count_deferred)
        except (InputError, OSError):
            if _file_identities(Path(model)) == before:
                raise
        else:
            if _file_identities(Path(model)) == before:
                return loaded
    raise InputError(f"The files of {model} keep changing while they are read. Wait for whatever writes them.")


def _file_identities(folder: Path) -> list[tuple[int, int]]:
    """Return the times and sizes of a model's files, and of the links that stand for them during a swap."""
    identities = []
    for name in ("config.json", MANIFEST, "tokenizer.json", "tokenizer_config.json", "model.safetensors", ONNX_FILE):
        with suppress(OSError, ValueError):
            identities += [
                (each.st_mtime_ns, each.st_size) for each in ((folder / name).lstat(), (folder / name).stat())
            ]
    return identities


def _read_model(
    model: Location,
    backend: Backend | None,
    device: str,
    max_length: int | None,
    task: TaskName | None,
    pooling: Pooling | None,
    bulk: bool,
    count_deferred: bool,
) -> LoadedModel:
    if backend not in (None, "onnx", "torch"):
        raise InputError(f"--backend {backend} is unknown. Use onnx or torch.")
    folder = locate(model)
    manifest = read_manifest(folder)
    other_vectors = pooling or (gives_vectors(task) and not (manifest and manifest.embedding))
    lacking = "model.onnx from bertsmith" + " with these vectors" * bool(other_vectors)
    # Only bertsmith's graphs are run: other tools' have not been compared with PyTorch.
    graph = fetch_onnx(model, folder) if manifest and backend != "torch" and not other_vectors else None
    if graph and not owns_graph(folder, graph):
        log.warning(f"{graph} is not used: this model was saved without one, so it is another's. Remove it.")
        graph = None
    network: Runnable | Path | bytes
    if graph and manifest:
        if device not in ("auto", "cpu"):
            raise InputError(f"--device {device}: model.onnx runs on the CPU. Add --backend torch.")
        is_cascade = manifest.student and manifest.student.threshold is not None
        network = with_deferred_output(graph) if count_deferred and is_cascade else graph
        tokenizer = read_tokenizer(folder)
    elif backend == "onnx":
        flags = f" --task {VECTOR_TASK}" * bool(other_vectors)
        raise InputError(f"{model} has no {lacking}. Write one: bertsmith export {model}{flags} --out DIR")
    else:
        require_full_install("--backend torch" if backend else f"{model}, which has no {lacking},")
        if not manifest:
            require_version_0(f"{model}, which bertsmith did not write,")
        from bertsmith.model.io.student import open_network
        from bertsmith.training.device import choose_device

        weights, opened = open_network(model, task, pooling)
        network, tokenizer, manifest = weights.to(choose_device(device)), opened.tokenizer, opened.manifest
    manifest = (as_ranker(manifest, model) if ranks(task) else manifest).with_length(max_length)
    if max_length and not manifest.segmentation:  # the caller knows what the tagger was trained on
        manifest = replace(manifest, segmentation=Segmentation(window=max_length, by_sentence=False))
    return assemble_model(network, tokenizer, manifest, "throughput" if bulk else "both")
