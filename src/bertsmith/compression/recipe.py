"""A recipe: everything that a compression does. Our YAML has these very fields, and docs/recipes.md explains them."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from bertsmith.options import Distill

Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Bits = Annotated[int, Field(ge=1, le=8)]
Factor = Annotated[float, Field(ge=0)]
Weight = Factor | tuple[Factor, Factor]  # a pair: at the first step and at the last, and linear between
Layers = Count | tuple[Count, Count]  # a pair only for the losses that relate two layers
BlockPattern = Annotated[str, Field(pattern=r"^[1-9]\d?[x:][1-9]\d?$")]
Patterns = tuple[str, ...]  # unanchored regular expressions over transformers' module names
MatchLoss = Literal[
    "hidden_mse", "cosine", "pkd", "fsp", "nst",
    "attention_mse", "attention_ce", "attention_mse_pooled", "attention_ce_pooled",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Block:
    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True, kw_only=True)
class Match(Block):
    """Hidden state 0 is the embedding, and n the output of the nth layer. Attention n is that of the nth layer."""

    teacher: Layers
    student: Layers
    loss: MatchLoss = "hidden_mse"
    weight: Weight = 1.0
    first_only: bool = False  # of hidden states, only each row's first token


@dataclass(frozen=True, kw_only=True)
class Distillation(Block):
    mode: Distill | None = None
    temperature: Annotated[float, Field(gt=0)] = 2.0
    soft_loss: Literal["ce", "mse"] = "ce"
    soft_weight: Weight = 1.0
    hard_weight: Weight = 0.0
    noise: Annotated[float, Field(ge=0, lt=1)] = 0.0  # the share of tokens that are replaced, for both models
    matches: tuple[Match, ...] | None = None  # None: those of the mode


@dataclass(frozen=True, kw_only=True)
class Round(Block):
    """Prune to these sizes per layer and refit, then train."""

    heads: tuple[Count, ...] | None = None
    widths: tuple[Count, ...] | None = None
    hidden_size: Positive | None = None
    steps: Count | None = None
    simulate_int8: bool = False


@dataclass(frozen=True, kw_only=True)
class Rule(Block):
    modules: Annotated[Patterns, Field(min_length=1)]
    start: Count = 0  # the first optimizer step, from 0, that it acts on


@dataclass(frozen=True, kw_only=True)
class WeightQuantization(Rule):
    bits: Bits
    groups: Positive = 1  # equal chunks of the flattened matrix; embeddings have one for each row
    symmetric: bool = True
    stochastic: bool = False
    start_bits: Annotated[int, Field(ge=1, le=32)] | None = None  # one fewer after 1, 2, 4, ... periods
    period: Count = 0
    blend: Share | None = None  # the float weights' share starts at 1, and falls by this much with each step


@dataclass(frozen=True, kw_only=True)
class ActivationQuantization(Rule):
    bits: Bits = 8
    symmetric: bool = True
    static: bool = False  # one running range, not one for each token


@dataclass(frozen=True, kw_only=True)
class SparsePruning(Rule):
    keep: Share
    method: Literal["l1", "topk", "snip_momentum"] = "l1"
    block: BlockPattern = "1x1"
    end: Count | None = None  # sparsity rises from `start` to this step,
    stride: Positive = 1  # once in so many steps
    excluded: Patterns = ()


@dataclass(frozen=True, kw_only=True)
class UnitPruning(Rule):
    keep: Share
    method: Literal["l1", "topk"] = "l1"
    related: Patterns = ()  # these follow in any case; if named, they are checked


@dataclass(frozen=True, kw_only=True)
class HeadPruning(UnitPruning):
    num_heads: Positive | None = None  # checked against the model


@dataclass(frozen=True, kw_only=True)
class Recipe(Block):
    layers: Annotated[tuple[Count, ...], Field(min_length=1)] | None = None  # those to keep, from 0
    vocab_size: Positive | None = None
    rounds: Annotated[tuple[Round, ...], Field(min_length=1)] = (Round(),)
    # The rules act in the last round.
    weight_quantization: tuple[WeightQuantization, ...] = ()
    activation_quantization: tuple[ActivationQuantization, ...] = ()
    sparse_pruning: tuple[SparsePruning, ...] = ()
    row_pruning: tuple[UnitPruning, ...] = ()
    head_pruning: tuple[HeadPruning, ...] = ()
    int8: bool | None = None  # of model.onnx; None: if weights are quantized
    distillation: Distillation = Distillation()
    training: dict[str, Any] = field(default_factory=dict)  # options by their names; flags win

    @property
    def exports_int8(self) -> bool:
        return bool(self.weight_quantization) if self.int8 is None else self.int8
