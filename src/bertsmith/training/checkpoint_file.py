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

from bertsmith.distributed.world import State, split_state
from bertsmith.inference.files import atomic, refuse_newer

FORMAT_VERSION = 1


class DamagedError(Exception):
    """The file is not as it was written."""


def write_checkpoint(path: Path, states: Mapping[str, State]) -> None:
    """Write the states of named components to one file, atomically."""
    tensors, values = split_state(flatten_states(states))
    header = {"format_version": str(FORMAT_VERSION), "values": json.dumps(values)}
    with atomic(path) as file:
        save_file(tensors, file, header | {"checksum": _checksum(header, tensors)})  # from the tensors' own memory


def read_checkpoint(path: Path) -> dict[str, State]:
    """Read the states by component. Raise DamagedError if the file is truncated or its checksum is wrong."""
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
    return unflatten_states(json.loads(header["values"]) | tensors)


def flatten_states(states: Mapping[str, State]) -> State:
    """Merge the components' states into one, under keys of the form component/name."""
    return {f"{component}/{name}": value for component, state in states.items() for name, value in state.items()}


def unflatten_states(values: State) -> dict[str, State]:
    """Split a state by component: the inverse of `flatten_states`."""
    states: dict[str, State] = defaultdict(dict)
    for key, value in values.items():
        component, _, name = key.partition("/")
        states[component][name] = value
    return states


def _checksum(header: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
