"""What training, scoring and export need of a network, whatever is inside it."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.data.batching import PASS_TOKENS, by_length
from bertsmith.data.tokens import Tokens
from bertsmith.inference.cores import limited_torch_threads
from bertsmith.model.packed import Packed
from bertsmith.registry import TaskName

CPU_BATCH_TOKENS = 2048  # of larger batches, glibc returns the activations' memory, and each pays its page faults anew


class WordEmbeddings(Protocol):
    words: nn.Module  # training swaps it for the rows that the data uses


class Backbone(Protocol):
    """Packed tokens in, hidden states out."""

    width: int
    layers: nn.ModuleList

    @property
    def embeddings(self) -> WordEmbeddings: ...


class Network(nn.Module):
    """A backbone with a task's head. Called on a `Packed` batch, it gives the logits [answers, outputs].

    `onnx_export.export.add_network` writes one into a graph.
    """

    task: TaskName
    outputs: int
    takes_token_types: bool  # whether its graph has that input

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        return by_length(lengths, max_tokens=CPU_BATCH_TOKENS if self.device.type == "cpu" else PASS_TOKENS)

    def read(self, tokens: Tokens) -> Tensor:
        """Compute the logits of rows of any length that the network takes."""
        return self(Packed.of(tokens, self.device))

    @torch.no_grad()
    @limited_torch_threads()
    def logits(self, tokens: Tokens) -> np.ndarray:
        return self.read(tokens).cpu().numpy()
