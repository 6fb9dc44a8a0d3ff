"""The encoder with a head on each row's first token or mean, or in tagging on each word's first token."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bertsmith.data.batching import PASS_TOKENS
from bertsmith.data.documents import SplitRows
from bertsmith.data.tokens import Tokens
from bertsmith.kernels.runtime import autocast_to, send
from bertsmith.model.encoder import ACTIVATIONS, Encoder, Linear, hidden_norm
from bertsmith.model.network import Network
from bertsmith.model.packed import Packed
from bertsmith.model.spec import Spec
from bertsmith.tasks.head import head_class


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

    def with_spec(self, spec: Spec) -> "Classifier":
        """Build a network of this kind in other shapes, on the meta device."""
        return Classifier(spec, self.outputs)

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
        """Return the logits [answers, classes] of rows that fit the encoder, such as a document's windows."""
        return self.top(self.states(batch))

    def split(self, tokens: Tokens) -> SplitRows:
        """Split long rows into windows, if the classifier reads them so."""
        return SplitRows.of(tokens, self.spec.windows)

    def pool_windows(self, logits: Tensor, counts: np.ndarray) -> Tensor:
        """Reduce the windows' logits to those of rows that have `counts` windows each."""
        if (most := counts.max()) == 1:
            return logits
        numbers, last = np.arange(most), counts[:, None] - 1
        padded = send(counts.cumsum()[:, None] - 1 - last + np.minimum(numbers, last), logits.device)  # [rows, most]
        present = send((numbers <= last).astype(np.float32)[:, :, None], logits.device)
        gathered = logits.index_select(0, padded.flatten()).unflatten(0, padded.shape)
        scale = self.spec.logit_scale  # calibration must not change how the windows are weighted
        return head_class(self.task).pool_windows(gathered / scale, present) * scale

    def read(self, tokens: Tokens) -> Tensor:
        return self.read_rows(self.split(tokens), np.arange(len(tokens)), lambda batch, _: self(batch))

    def read_rows(
        self,
        split: SplitRows,
        rows: np.ndarray,
        forward: Callable[[Packed, np.ndarray], Tensor],
        pass_tokens: int = PASS_TOKENS,
    ) -> Tensor:
        """Compute these rows' logits. `forward` gives those of a batch of windows, whose indices it also gets.

        A document of many windows takes several passes. In training each runs again for its gradient, so that memory
        does not grow with the document.
        """

        def run(indices: np.ndarray) -> Tensor:
            return forward(Packed.of(split.windows.take(indices), self.device), indices)

        windows, counts = split.window_indices(rows), split.counts[rows]
        lengths = split.windows.lengths[windows]
        if len(windows) == len(rows) or lengths.sum() <= 2 * pass_tokens:
            return self.pool_windows(run(windows), counts)
        passes = np.array_split(windows, min(len(windows), lengths.sum() // pass_tokens))
        # `checkpoint` learns from its tensors which device's random state to restore.
        on_device = self.encoder.embeddings.norm.weight
        logits = [checkpoint(lambda each, _: run(each), each, on_device, use_reentrant=False) for each in passes]
        return self.pool_windows(torch.cat(logits), counts)

    def after_layers(self, hidden: Tensor, batch: Packed) -> Tensor:
        """Return the logits from the last sublayer's output, for callers that run the sublayers themselves."""
        return self.top(self.head_inputs(self.encoder.final_norm(hidden), batch))

    def top(self, states: Tensor) -> Tensor:
        """Apply the pooler and the head. There is no dropout here: a probe's large weights would amplify it."""
        # For the same reason, and because it costs nothing, the head never runs in 16 bits.
        with autocast_to(torch.float32, states.device):
            return self.head(self.pool(states.float()))
