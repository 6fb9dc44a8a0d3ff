"""A checkpoint is one safetensors file. Its header holds the JSON values, the format version and a checksum."""

import json
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from bertsmith.distributed.world import State
from bertsmith.inference.files import atomic, refuse_newer

FORMAT_VERSION = 1


class DamagedError(Exception):
    """The file is not as it was written."""


def write_checkpoint(path: Path, states: Mapping[str, State]) -> None:
    tensors = {name: value.contiguous() for name, value in flat(states).items() if isinstance(value, Tensor)}
    values = {name: value for name, value in flat(states).items() if name not in tensors}
    header = {"format_version": str(FORMAT_VERSION), "values": json.dumps(values)}
    with atomic(path) as file:
        save_file(tensors, file, header | {"checksum": _checksum(header, tensors)})  # from the tensors' own memory


def read_checkpoint(path: Path) -> dict[str, State]:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            version = header.get("format_version", "")
            refuse_newer(path, version.isdecimal() and int(version), FORMAT_VERSION)
            tensors = file.get_tensors()
    except SafetensorError as error:  # no OSError: a file that cannot be read now may be whole, and must not be dropped
        raise DamagedError(error) from error
    if header.pop("checksum", None) != _checksum(header, tensors):
        raise DamagedError("its checksum is wrong")
    return nested(json.loads(header["values"]) | tensors)


def flat(states: Mapping[str, State]) -> State:
    return {f"{part}/{name}": value for part, state in states.items() for name, value in state.items()}


def nested(values: State) -> dict[str, State]:
    states: dict[str, State] = defaultdict(dict)
    for key, value in values.items():
        part, _, name = key.partition("/")
        states[part][name] = value
    return states


def _checksum(header: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
