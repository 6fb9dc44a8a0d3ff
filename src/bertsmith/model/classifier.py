"""The encoder with a head on each row's first token or mean, or in tagging on each word's first token."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bertsmith.kernels.precision import autocast_to
from bertsmith.model.encoder import ACTIVATIONS, Encoder, Linear, hidden_norm
from bertsmith.model.network import Network
from bertsmith.model.packed import Packed
from bertsmith.model.spec import Spec


class Classifier(Network):
    def __init__(self, spec: Spec, classes: int) -> None:
        """Build the network on the meta device. Its weights have no values until `assign`."""
        super().__init__()
        self.spec, self.task, self.outputs, self.takes_token_types = spec, spec.task, classes, spec.type_vocab_size > 1
        with torch.device("meta"):
            self.encoder = Encoder(spec)
            self.pooler = Linear(spec.hidden_size, spec.hidden_size, spec.pooler_bias) if spec.has_pooler else None
            self.pooler_norm = hidden_norm(spec, present=spec.shared_pooler)
            self.head = Linear(spec.hidden_size, classes)

    def assign(self, weights: Mapping[str, Tensor]) -> "Classifier":
        """Adopt these tensors as the weights, and switch to evaluation mode."""
        self.load_state_dict(weights, assign=True)
        return self.eval()

    def states(self, batch: Packed) -> Tensor:
        """Run the encoder, and return the states that the head reads [answers, hidden]."""
        return self.head_inputs(self.encoder(batch, first_only=True), batch)

    def head_inputs(self, hidden: Tensor, batch: Packed) -> Tensor:
        """Reduce the last hidden states to one for each word in tagging, or else one for each row."""
        if self.spec.per_token:
            return hidden if batch.word_starts is None else hidden.index_select(0, batch.word_starts)
        return batch.means(hidden) if self.spec.mean_pooling else batch.first_tokens(hidden)

    def pool(self, states: Tensor) -> Tensor:
        if self.pooler is None:
            return states
        return self.pooler_norm(ACTIVATIONS[self.spec.pooler_activation](self.pooler(states)))

    def forward(self, batch: Packed) -> Tensor:
        """Return the logits [answers, classes]."""
        return self.top(self.states(batch))

    def after_layers(self, hidden: Tensor, batch: Packed) -> Tensor:
        """Return the logits from the last sublayer's output, for callers that run the sublayers themselves."""
        return self.top(self.head_inputs(self.encoder.final_norm(hidden), batch))

    def top(self, states: Tensor) -> Tensor:
        """Apply the pooler and the head. There is no dropout here: a probe's large weights would amplify it."""
        # For the same reason, and because it costs nothing, the head never runs in 16 bits.
        with autocast_to(torch.float32, states.device):
            return self.head(self.pool(states.float()))
