"""The settings that make the one encoder a BERT, a RoBERTa or a pruned copy of either."""

from dataclasses import dataclass
from typing import Literal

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
    per_token: bool = False  # a tagger: the head reads every token, and there is no pooler

    @property
    def max_length(self) -> int:
        return self.positions - self.first_position
