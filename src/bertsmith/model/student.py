"""A network without attention, whose cost is linear in a row's length, and its cascade with an encoder."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.data.batching import by_length
from bertsmith.data.tokens import Tokens
from bertsmith.inference.cores import limited_torch_threads
from bertsmith.inference.manifest import StudentSpec
from bertsmith.model.classifier import Classifier
from bertsmith.model.embedder import LEAST_NORM
from bertsmith.model.network import Network
from bertsmith.model.packed import Packed
from bertsmith.registry import TaskName
from bertsmith.tasks.base import task_class
from bertsmith.tasks.head import head_class

DROPOUT = 0.1
LARGEST_ACTIVATION = 127
LARGEST_GATE = 8.0  # the logit of a token's weight in the pooling; bounded, so that its exponential needs no shift
WINDOW = (-1, 0, 1)


class TokenVectors(nn.Module):
    def __init__(self, spec: StudentSpec) -> None:
        super().__init__()
        self.words: nn.Module = nn.Embedding.from_pretrained(torch.zeros(spec.rows, spec.width), freeze=False)
        # In a large vocabulary, a token without a row of its own shares that of a similar one.
        self.row_of_id = nn.Buffer(torch.zeros(spec.vocab_size, dtype=torch.int64))

    def forward(self, ids: Tensor) -> Tensor:
        return self.words(self.row_of_id[ids])


class ConvEncoder(nn.Module):
    """Token vectors under convolutions of width 3. All but the last are residual, and the last is twice as wide."""

    def __init__(self, spec: StudentSpec) -> None:
        super().__init__()
        self.width, self.dilations, self.embeddings = spec.width, spec.dilations, TokenVectors(spec)
        channels = [*[spec.width] * (len(spec.dilations) - 1), 2 * spec.width]
        self.layers = nn.ModuleList(nn.Linear(len(WINDOW) * spec.width, each) for each in channels)
        # [layers, width]: the int8 scale of each layer's input. Being fixed, it leaves a row independent of its batch.
        self.scales: Tensor | None
        self.register_buffer("scales", None, persistent=False)

    def forward(self, batch: Packed) -> Tensor:
        return self.states(batch)[-1]

    def states(self, batch: Packed) -> list[Tensor]:
        """Return each layer's input [tokens, width], and then the output [tokens, 2 * width]."""
        x, states = functional.dropout(self.embeddings(batch.ids), DROPOUT, self.training), []
        at, row = torch.arange(len(x), device=x.device), batch.row_of_token
        first, last = batch.first[row], functional.pad(batch.first[1:], (0, 1), value=len(x))[row] - 1
        for number, (layer, dilation) in enumerate(zip(self.layers, self.dilations, strict=True)):
            if self.scales is not None:
                x = (x / self.scales[number]).round().clamp(-128, LARGEST_ACTIVATION) * self.scales[number]
            states.append(x)
            # Past the end of a row, its last token stands in.
            window = torch.stack([(at + dilation * offset).clamp(first, last) for offset in WINDOW], 1)
            y = layer(x.index_select(0, window.flatten()).view(len(x), -1)).relu()
            x = y if layer is self.layers[-1] else x + y
        return [*states, x]


class Student(Network):
    """A `ConvEncoder` with a head on each token, or on a weighted mean and the maximum of a row's tokens.

    An embedder's also has a bag of words: token vectors as wide as its output, which no convolution could afford.
    """

    def __init__(self, spec: StudentSpec, task: TaskName, outputs: int, *, takes_token_types: bool) -> None:
        super().__init__()
        self.spec, self.task, self.outputs, self.takes_token_types = spec, task, outputs, takes_token_types
        self.per_token = task_class(task).per_token
        self.encoder, self.dropout = ConvEncoder(spec), DROPOUT
        self.gate = None if self.per_token else nn.Linear(2 * spec.width, 1)
        self.bag = nn.Embedding.from_pretrained(torch.zeros(spec.rows, spec.bag), freeze=False) if spec.bag else None
        features = (2 if self.per_token else 4) * spec.width + spec.bag
        self.head = nn.Linear(features, outputs + head_class(task).extra_outputs)
        self.eval()

    def forward(self, batch: Packed) -> Tensor:
        answers = self._answers(self.raw_outputs(batch), batch)
        return functional.normalize(answers, dim=1, eps=LEAST_NORM) if self.spec.normalize else answers

    def raw_outputs(self, batch: Packed) -> Tensor:
        """Return [rows, or in tagging all tokens; outputs and the task's extra ones]."""
        states = self.encoder(batch)
        if self.gate is not None:
            weights = self.gate(states).clamp(-LARGEST_GATE, LARGEST_GATE).exp()  # [tokens, 1]
            means = batch.sums(weights * states) / batch.sums(weights)
            states = torch.cat([2 * means, _row_maxima(states, batch)], 1)  # the 2 evens out their sizes
            if self.bag is not None:
                words = self.bag(self.encoder.embeddings.row_of_id[batch.ids])
                states = torch.cat([states, 2 * batch.sums(weights * words) / batch.sums(weights)], 1)
        return self.head(functional.dropout(states, self.dropout, self.training))

    @torch.no_grad()
    @limited_torch_threads()
    def doubts(self, tokens: Tokens) -> np.ndarray:
        """Return how unsure the student is of each row [rows]: in tagging, of its most doubtful token."""
        batch = Packed.of(tokens, self.device)
        doubts = head_class(self.task).doubt(self.raw_outputs(batch))
        return (_row_maxima(doubts[:, None], batch)[:, 0] if self.per_token else doubts).cpu().numpy()

    def all_doubts(self, tokens: Tokens) -> np.ndarray:
        """Return the doubts of more rows than one batch holds."""
        batches, doubts = by_length(tokens.lengths, max_rows=256), np.empty(len(tokens), np.float32)
        for rows in batches:
            doubts[rows] = self.doubts(tokens.take(rows))
        return doubts

    def _answers(self, outputs: Tensor, batch: Packed) -> Tensor:
        logits = outputs[:, : self.outputs] * self.spec.logit_scale
        return logits if batch.word_starts is None else logits.index_select(0, batch.word_starts)


def _row_maxima(values: Tensor, batch: Packed) -> Tensor:
    """Reduce [tokens, width] to [rows, width]."""
    rows = batch.row_of_token[:, None].expand_as(values)
    return values.new_zeros(len(batch.first), values.shape[1]).scatter_reduce(
        0, rows, values, "amax", include_self=False
    )


class TwoSided(Network):
    """An embedder whose queries a student answers, in the space of the encoder, which answers all other texts."""

    def __init__(self, student: Student, encoder: Classifier) -> None:
        super().__init__()
        self.student, self.encoder = student, encoder
        self.task, self.outputs, self.takes_token_types = encoder.task, encoder.outputs, encoder.takes_token_types

    def logits(self, tokens: Tokens) -> np.ndarray:
        return self.encoder.logits(tokens)

    def for_queries(self) -> Student:
        return self.student


class Cascade(Network):
    """A student that passes each row to an encoder if its doubt is above a threshold."""

    def __init__(self, student: Student, encoder: Classifier, threshold: float) -> None:
        super().__init__()
        self.student, self.encoder, self.threshold = student, encoder, threshold
        self.task, self.outputs, self.takes_token_types = encoder.task, encoder.outputs, encoder.takes_token_types

    def logits(self, tokens: Tokens) -> np.ndarray:
        logits = self.student.logits(tokens)
        if len(deferred := np.flatnonzero(self.student.doubts(tokens) > self.threshold)):
            logits[tokens.answer_indices(deferred)] = self.encoder.logits(tokens.take(deferred))
        return logits
