"""What processes tell each other beside gradients. It travels as safetensors: torch's own way is a pickle."""

import json
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

State = dict[str, Any]  # each value is a tensor or a JSON value

VALUES = "/values"


def packed(state: State) -> Tensor:
    tensors = {name: value.contiguous() for name, value in state.items() if isinstance(value, Tensor)}
    values = json.dumps({name: value for name, value in state.items() if name not in tensors})
    return _as_tensor(save(tensors | {VALUES: _as_tensor(values.encode())}))


def unpacked(message: Tensor) -> State:
    tensors = load(message.numpy().tobytes())
    return json.loads(tensors.pop(VALUES).numpy().tobytes()) | tensors


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
