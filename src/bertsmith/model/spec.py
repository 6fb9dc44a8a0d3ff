"""The settings that make the one encoder a BERT, a RoBERTa, an MPNet, a ModernBERT or a pruned copy of one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from bertsmith.data.documents import Windows
from bertsmith.registry import DEFAULT_TASK, TaskName
from bertsmith.tasks.base import task_class

T = TypeVar("T")
Activation = Literal["gelu", "gelu_tanh", "relu", "tanh"]


@dataclass(frozen=True)
class Spec:
    """An encoder's architecture, and the task of its head."""

    vocab_size: int
    embedding_size: int  # narrower than hidden_size in ELECTRA
    hidden_size: int
    head_size: int
    heads: tuple[int, ...]  # per layer; with 0, the sublayer has only its bias and norm
    intermediate_sizes: tuple[int, ...]  # feed-forward neurons per layer; likewise
    positions: int
    first_position: int  # RoBERTa and MPNet count from the padding id + 1
    type_vocab_size: int  # 0 where there are no token type embeddings
    activation: Activation
    pooler_activation: Activation
    norm_eps: float
    hidden_dropout: float
    attention_dropout: float
    attention_output_dropout: float
    task: TaskName = DEFAULT_TASK
    windows: Windows | None = None  # how the classifier splits a long row; stored in the manifest
    logit_scale: float = 1.0  # calibration's factor in the head's weights; likewise
    bias_columns: int = 0  # of MPNet's relative position bias: one for each head of a layer before any pruning

    # From here on the defaults are BERT's, and only ModernBERT departs from them.
    norm_first: bool = False  # pre-norm: the first sublayer has no norm, and a final one ends the stack
    gated: bool = False  # a neuron's activation is multiplied by a second product
    rope_thetas: tuple[float, ...] = ()  # per layer; rotary positions replace the position embeddings
    sliding_windows: tuple[int | None, ...] = ()  # per layer, how many tokens to each side attention sees; None for all
    neuron_dropout: float | None = None  # after the activation; it replaces the dropout on the feed-forward's output
    mean_pooling: bool = False  # a row's answer comes from the mean of its tokens, not from the first
    shared_pooler: bool = False  # the pooler ends in a norm, and taggers and the masked language model use it too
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
        """Return the spec of an encoder that has only these layers."""

        def select(per_layer: tuple[T, ...]) -> tuple[T, ...]:
            return tuple(per_layer[layer] for layer in layers if per_layer)

        return replace(
            self,
            heads=select(self.heads),
            intermediate_sizes=select(self.intermediate_sizes),
            rope_thetas=select(self.rope_thetas),
            sliding_windows=select(self.sliding_windows),
        )
