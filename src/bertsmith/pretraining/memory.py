"""Sizes a micro-batch to the memory."""

import os

import torch

from bertsmith.inference.cores import usable_memory
from bertsmith.pretraining.network import PretrainingNetwork
from bertsmith.training.job import default_pass_tokens

# Of a device's whole memory. What is free changes, and a resumed run must cut its steps as before.
GPU_SHARE, CPU_SHARE = 0.6, 0.2
WEIGHT_COPIES = 4  # with gradients and AdamW's two moments
FLOAT_BYTES = 4


def pass_tokens(network: PretrainingNetwork, length: int, *, recompute: bool) -> int:
    """Estimate how many tokens fit into one forward and backward pass."""
    spec, device = network.spec, network.device
    # What the backward pass needs of each layer. On a CPU, dropout keeps two copies of the attention scores.
    scores = 2 * length * (device.type == "cpu")
    layers = [
        6 * spec.hidden_size + heads * (5 * spec.head_size + scores) + (4 if spec.gated else 2) * width
        for heads, width in zip(spec.heads, spec.intermediate_sizes, strict=True)
    ]
    floats = max(layers) + (max(layers) + len(layers) * spec.hidden_size if recompute else sum(layers))
    if device.type == "cuda":
        weights = WEIGHT_COPIES * sum(weight.nbytes for weight in network.parameters())
        available = GPU_SHARE * (torch.cuda.get_device_properties(device).total_memory - weights)
    else:
        available = CPU_SHARE * usable_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return int(max(length, min(default_pass_tokens(device), available / (FLOAT_BYTES * floats))))
