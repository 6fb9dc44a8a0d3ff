"""bertsmith.load, and the choice of backend that `evaluate` and `predict` share."""

from bertsmith.as_found import as_found
from bertsmith.data.tokenizer_versions import require_version_0
from bertsmith.data.tokens import limit_length
from bertsmith.errors import InputError
from bertsmith.options import Backend, Location
from bertsmith.runtime.cores import usable_cores
from bertsmith.runtime.files import read_tokenizer
from bertsmith.runtime.hub import fetch_onnx, locate
from bertsmith.runtime.manifest import read_manifest
from bertsmith.runtime.predictor import Network, Parts, Predictor
from bertsmith.runtime.session import BATCH_TOKENS, Session


def load(
    model: Location, *, backend: Backend | None = None, device: str = "auto", max_length: int | None = None
) -> Predictor:
    """A model from a folder or a Hub name. It runs model.onnx if there is one, and then never imports torch."""
    with as_found():
        return Predictor(load_parts(model, backend, device, max_length))


def load_parts(
    model: Location, backend: Backend | None, device: str, max_length: int | None, *, bulk: bool = False
) -> Parts:
    """In `bulk` work each core runs batches of its own, for throughput. Otherwise all share one, for latency."""
    if backend not in (None, "onnx", "torch"):
        raise InputError(f"--backend {backend} is unknown. Use onnx or torch.")
    folder = locate(model)
    manifest = read_manifest(folder)
    # Only our own graphs are run: other tools' have not been compared with PyTorch.
    graph = fetch_onnx(model, folder) if manifest and backend != "torch" else None
    network: Network
    if graph and manifest:
        if device not in ("auto", "cpu"):
            raise InputError(f"--device {device}: model.onnx runs on the CPU. Add --backend torch.")
        # Attention over a long row takes so much memory that only one may run at a time.
        apart, cores = bulk and (max_length or manifest.max_length) <= BATCH_TOKENS, usable_cores()
        network = Session(graph, threads=1, lanes=cores) if apart else Session(graph, threads=cores)
        tokenizer = read_tokenizer(folder)
    elif backend == "onnx":
        raise InputError(f"{model} has no model.onnx from bertsmith. Write one: bertsmith export {model} --out DIR")
    else:
        if not manifest:
            require_version_0(f"{model}, which bertsmith did not write,")
        from bertsmith.model.folder import open_model
        from bertsmith.training.hardware import choose_device

        opened = open_model(model)
        network, tokenizer, manifest = opened.classifier().to(choose_device(device)), opened.tokenizer, opened.manifest
    manifest = manifest.with_length(max_length)
    limit_length(tokenizer, manifest.max_length, pair=manifest.takes_pairs)
    return Parts(network, tokenizer, manifest)
