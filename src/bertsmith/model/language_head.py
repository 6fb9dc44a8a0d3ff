"""The head of a masked language model."""

import torch
from torch import Tensor, nn

from bertsmith.model.encoder import ACTIVATIONS, Linear
from bertsmith.model.spec import Activation, Spec


class Transform(nn.Module):
    """A dense layer, an activation and a norm, as BERT has before its decoder."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        eps: float,
        activation: Activation = "gelu",
        *,
        bias: bool = True,
        norm_bias: bool = True,
    ) -> None:
        super().__init__()
        self.dense, self.norm = Linear(inputs, outputs, bias), nn.LayerNorm(outputs, eps, bias=norm_bias)
        self._activation = activation

    def forward(self, states: Tensor) -> Tensor:
        return self.norm(ACTIVATIONS[self._activation](self.dense(states)))


class LanguageHead(nn.Module):
    """The weights of a masked language model's head. A tied one uses the word embeddings as its decoder."""

    def __init__(self, spec: Spec, activation: Activation, *, tied: bool) -> None:
        super().__init__()
        biases = {"bias": spec.pooler_bias, "norm_bias": spec.norm_bias}
        self.transform = Transform(spec.hidden_size, spec.embedding_size, spec.norm_eps, activation, **biases)
        self.bias = nn.Parameter(torch.empty(spec.vocab_size))
        self.decoder = None if tied else nn.Parameter(torch.empty(spec.vocab_size, spec.embedding_size))
