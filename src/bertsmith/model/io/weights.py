"""Reading weight files, and matching their tensors to the encoder's."""

import re
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from bertsmith.errors import InputError
from bertsmith.inference.files import read_json
from bertsmith.inference.hub import HEADS_FILE, WEIGHT_FILES
from bertsmith.model.classifier import Classifier
from bertsmith.model.io.compact import PARTS, Compact
from bertsmith.model.io.config import ModelConfig, already_quantized
from bertsmith.model.io.families import unfuse

LANGUAGE = "language."
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
LFS_POINTER = b"version https://git-lfs"  # what a clone has in place of the weights if Git LFS is not installed


class StoredWeights(NamedTuple):
    weights: dict[str, Tensor]  # by our names
    compact: dict[str, Compact]  # how some of them were stored
    heads: dict[str, Tensor]  # of pretraining, where there is no task's head
    unused: list[str]  # by their stored names


def read_weights(folder: Path, config: ModelConfig, name: str) -> StoredWeights:
    """Read a folder's weights as fp32, under our names. Only the pooler and the head may be absent."""
    family = config.family

    def normalize(stored: str) -> str:
        # A bare encoder's names have no prefix, and the first checkpoints call a norm's weights gamma and beta.
        return re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", stored)).removeprefix(f"{family.prefix}.")

    stored = {normalize(key): tensor for file in _weight_files(folder, name) for key, tensor in _read(file).items()}
    _refuse_quantized(stored, name)
    stored = unfuse(stored, family.fused)
    for_language = dict(stored)  # a shared pooler is the language head's transform too
    weights, compact = {}, {}
    for own_key, expected in Classifier(config.spec, len(config.labels)).state_dict().items():
        stock_key = normalize(family.stock_name(own_key, per_token=config.spec.per_token))
        if parts := {
            part: stored.pop(f"{stock_key}.{part}").clone() for part in PARTS if f"{stock_key}.{part}" in stored
        }:
            compact[own_key] = Compact(expected.shape, parts)
            weights[own_key] = _expand(compact[own_key], f"{name}: {stock_key}")
            continue
        if stock_key not in stored and own_key.startswith("encoder."):
            raise InputError(
                f"{name} lacks the weight {stock_key}. Its config.json and its weights do not belong together."
            )
        if stock_key not in stored or (own_key.startswith("head.") and not config.labels):
            continue
        weights[own_key] = _pop_weight(stored, stock_key, expected, name)
    heads = {} if "head.weight" in weights else _language_head(for_language, config, name) | _other_heads(folder)
    unused = [key for key, tensor in stored.items() if key in for_language and tensor.is_floating_point()]
    return StoredWeights(weights, compact, heads, unused)


def assign_weights(module: nn.Module, folder: Path, name: str) -> None:
    """Fill a module from the weights in `folder`, which have the module's own names."""
    if not any((folder / file).exists() for file in WEIGHT_FILES):
        raise InputError(f"{name} has no weights: expected {' or '.join(WEIGHT_FILES)}. Restore the file.")
    stored, expected = _read(_weight_files(folder, name)[0]), module.state_dict()
    _refuse_quantized(stored, name)
    if stored.keys() != expected.keys():
        raise InputError(f"{name} has the weights {sorted(stored)}, but its config.json asks for {sorted(expected)}.")
    module.load_state_dict({key: _pop_weight(stored, key, shape, name) for key, shape in expected.items()}, assign=True)


def _refuse_quantized(stored: dict[str, Tensor], name: str) -> None:
    """Refuse integer and 8-bit float weights, which mean nothing without the scales of the tool that wrote them."""
    for key, tensor in stored.items():
        is_compact = key.rpartition(".")[2] in PARTS
        if not is_compact and re.search("weight|_packed_params", key) and getattr(tensor, "dtype", None) not in FLOATS:
            raise already_quantized(name, f"{key} is {getattr(tensor, 'dtype', 'packed')}")


def _pop_weight(stored: dict[str, Tensor], key: str, expected: Tensor, name: str) -> Tensor:
    """Check a stored weight's shape, and move it out of `stored` as an fp32 copy."""
    if stored[key].shape != expected.shape:
        actual = list(stored[key].shape)
        raise InputError(f"{name}: {key} has shape {actual}, but its config.json asks for {list(expected.shape)}.")
    # The copy lets go of the memory-mapped file, and separates tensors that were tied.
    return stored.pop(key).to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _language_head(stored: dict[str, Tensor], config: ModelConfig, name: str) -> dict[str, Tensor]:
    """Return the weights of the masked language model's head, or none if any is missing."""
    names, shapes = config.family.language, config.language_head().state_dict()
    if names.bias_key and not config.stock[names.bias_key]:
        stored[f"{names.bias}.bias"] = torch.zeros(shapes["bias"].shape)
    keys = {own_key: [key for key in names.stock_names(own_key, tied=False) if key in stored] for own_key in shapes}
    if not all(keys.values()):
        return {}
    head = {LANGUAGE + own_key: _pop_weight(stored, keys[own_key][0], shapes[own_key], name) for own_key in shapes}
    for copy in (*keys["bias"], *names.stock_names("decoder", tied=False)):
        stored.pop(copy, None)
    return head


def _other_heads(folder: Path) -> dict[str, Tensor]:
    stored = _read(folder / HEADS_FILE) if (folder / HEADS_FILE).exists() else {}
    return {key: tensor.to(torch.float32, copy=True) for key, tensor in stored.items()}


def _expand(compact: Compact, place: str) -> Tensor:
    try:
        if not all(part.isfinite().all() for part in compact.parts.values() if part.dtype == torch.float32):
            raise ValueError("it has numbers that are not finite")
        return compact.expand()
    except ValueError as error:
        raise InputError(f"{place} cannot be unpacked ({error}). Restore model.safetensors and config.json.") from error


def _weight_files(folder: Path, name: str) -> list[Path]:
    for file in WEIGHT_FILES:
        if (folder / file).exists():
            return [folder / file]
        if (index := folder / f"{file}.index.json").exists():
            if not isinstance(shards := read_json(index).get("weight_map"), dict):
                raise InputError(f"{index} has no weight_map. Save or download the model again.")
            return sorted({folder / Path(str(shard)).name for shard in shards.values()})
    raise InputError(
        f"{name} has no weights: expected {' or '.join(WEIGHT_FILES)}. "
        "Restore the file, or start from random ones: bertsmith finetune --from-scratch."
    )


def _read(file: Path) -> dict[str, Tensor]:
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except Exception as error:  # a damaged archive or pickle can raise nearly anything
        raise InputError(f"{file} {_explain_unreadable(file)}") from error


def _explain_unreadable(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            if opened.read(len(LFS_POINTER)) == LFS_POINTER:
                return "is only a pointer of Git LFS. Run git lfs pull in its folder, or give the model's Hub name."
    except OSError as error:
        return f"cannot be read ({error.strerror}). Save or download it again."
    return "is damaged or holds more than plain weights. Save or download it again."
