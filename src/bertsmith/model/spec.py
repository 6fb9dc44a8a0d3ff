"""The settings that make the one encoder a BERT, a RoBERTa, a ModernBERT or a pruned copy of one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from bertsmith.registry import DEFAULT_TASK, TaskName
from bertsmith.tasks.base import task_class

T = TypeVar("T")
Activation = Literal["gelu", "gelu_tanh", "relu", "tanh"]


@dataclass(frozen=True)
class Spec:
    vocab_size: int
    embedding_size: int  # narrower than hidden_size in ELECTRA
    hidden_size: int
    head_size: int
    heads: tuple[int, ...]  # per layer; 0 leaves the sublayer its bias and norm
    widths: tuple[int, ...]  # feed-forward neurons per layer; likewise
    positions: int
    first_position: int  # RoBERTa counts from the padding id + 1
    segments: int  # 0 where there is no segment embedding
    activation: Activation
    pooler_activation: Activation
    norm_eps: float
    hidden_dropout: float
    attention_dropout: float
    attention_output_dropout: float
    task: TaskName = DEFAULT_TASK

    # From here on the defaults are BERT's, and only ModernBERT departs from them.
    norm_first: bool = False  # of a sublayer's input, not its sum; the lowest has none, and one ends the stack
    gated: bool = False  # a neuron's activation is multiplied by a second product
    rope_thetas: tuple[
        float, ...
    ] = ()  # per layer, the base of its rotary positions; then there is no table of positions
    sliding_windows: tuple[int | None, ...] = ()  # per layer, how many tokens to each side attention sees; None for all
    neuron_dropout: float | None = None  # where there is one, it takes the place of that on the feed-forward's output
    mean_pooling: bool = False  # a row's answer comes from the mean of its tokens, not from the first
    shared_pooler: bool = False  # it ends in a norm, and taggers and the masked language model have it too
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True
    pooler_bias: bool = True

    @property
    def per_token(self) -> bool:
        """Whether the head reads every token, as a tagger's does."""
        return task_class(self.task).per_token

    @property
    def max_length(self) -> int:
        return self.positions - self.first_position

    @property
    def has_pooler(self) -> bool:
        return self.shared_pooler or not self.per_token

    @property
    def first_only(self) -> bool:
        """Whether the head needs only each row's first token from the last layer."""
        return not (self.per_token or self.mean_pooling)

    def of_layers(self, layers: Sequence[int]) -> "Spec":
        def kept(per_layer: tuple[T, ...]) -> tuple[T, ...]:
            return tuple(per_layer[layer] for layer in layers if per_layer)

        return replace(
            self,
            heads=kept(self.heads),
            widths=kept(self.widths),
            rope_thetas=kept(self.rope_thetas),
            sliding_windows=kept(self.sliding_windows),
        )
