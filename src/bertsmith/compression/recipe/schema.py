"""The schema of a recipe, which says all that a compression does. docs/recipes.md explains these fields."""

from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import Field

from bertsmith.choices import Distill
from bertsmith.compression.recipe.fields import Block, FieldError, Several, check_at_least, check_block, check_patterns

Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Bits = Annotated[int, Field(ge=1, le=8)]
Factor = Annotated[float, Field(ge=0)]
Weight = Factor | tuple[Factor, Factor]  # a pair: at the first step and at the last, and linear between
Layers = Count | tuple[Count, Count]  # a pair only for the losses that relate two layers
BlockPattern = Annotated[str, Field(pattern=r"^[1-9]\d?[x:][1-9]\d?$")]
Patterns = Several[str]  # unanchored regular expressions over transformers' module names
MatchLoss = Literal[
    "hidden_mse", "cosine", "pkd", "fsp", "nst",
    "attention_mse", "attention_ce", "attention_mse_pooled", "attention_ce_pooled",
]  # fmt: skip


class Match(Block):
    """A loss between a teacher's and a student's hidden states or attention scores.

    Hidden state 0 is the embedding, and n the output of the nth layer. Attention n is that of the nth layer.
    """

    teacher: Layers
    student: Layers
    loss: MatchLoss = "hidden_mse"
    weight: Weight = 1.0
    first_only: bool = False  # match the hidden states of each row's first token only

    def check(self) -> None:
        is_attention = self.loss.startswith("attention")
        for side, layers in (("teacher", self.teacher), ("student", self.student)):
            if isinstance(layers, tuple) and self.loss not in ("fsp", "nst"):
                raise FieldError((side,), f"is a pair, which only fsp and nst take. Give {self.loss} one layer.")
            if is_attention and layers == 0:
                raise FieldError((side,), "is 0, the embedding, which has no attention. Count the layers from 1.")
        if is_attention and self.first_only:
            raise FieldError(("first_only",), f"is for hidden states, and not for {self.loss}. Remove it.")


class Distillation(Block):
    """The terms of the distillation loss, and their weights."""

    mode: Distill | None = None
    temperature: Annotated[float, Field(gt=0)] = 2.0
    soft_loss: Literal["ce", "mse"] = "ce"
    soft_weight: Weight = 1.0
    hard_weight: Weight = 0.0
    noise: Annotated[float, Field(ge=0, lt=1)] = 0.0  # the share of tokens that are replaced, for both models
    matches: Several[Match] | None = None  # None: those of the mode


class Round(Block):
    """One round of pruning to these sizes per layer, refitting and training."""

    heads: tuple[Count, ...] | None = None
    widths: tuple[Count, ...] | None = None
    hidden_size: Positive | None = None
    steps: Count | None = None
    simulate_int8: bool = False

    def check(self) -> None:
        if self.heads is not None and self.widths is not None and len(self.heads) != len(self.widths):
            problem = f"has heads for {len(self.heads)} layers and widths for {len(self.widths)}"
            raise FieldError((), f"{problem}. Give both for every layer.")


class Rule(Block):
    """A quantization or pruning technique that acts during training on the modules that it names."""

    modules: Annotated[Patterns, Field(min_length=1)]
    start: Count = 0  # the first optimizer step, from 0, that it acts on

    def check(self) -> None:
        for name in ("modules", "excluded", "related"):
            check_patterns(getattr(self, name, ()), (name,))


class WeightQuantization(Rule):
    bits: Bits
    groups: Positive = 1  # equal chunks of the flattened matrix; embeddings have one for each row
    symmetric: bool = True
    stochastic: bool = False
    start_bits: Annotated[int, Field(ge=1, le=32)] | None = (
        None  # the bits fall from this by one after 1, 2, 4, ... periods
    )
    period: Count = 0
    blend: Share | None = None  # the float weights' share starts at 1, and falls by this much with each step

    def check(self) -> None:
        super().check()
        check_at_least(self.start_bits, self.bits, "bits", ("start_bits",))
        if self.period and self.start_bits is None:
            raise FieldError(("period",), "does nothing without start_bits. Add those, or remove it.")


class ActivationQuantization(Rule):
    bits: Bits = 8
    symmetric: bool = True
    static: bool = False  # one running range, not one for each token


class SparsePruning(Rule):
    """Masks single weights, or blocks of them."""

    keep: Share
    method: Literal["l1", "topk", "snip_momentum"] = "l1"
    block: BlockPattern = "1x1"
    end: Count | None = None  # sparsity rises from `start` to this step
    stride: Positive = 1  # steps between two rises
    excluded: Patterns = ()

    def check(self) -> None:
        super().check()
        check_at_least(self.end, self.start, "start", ("end",))
        check_block(self.block, ("block",))


class UnitPruning(Rule):
    """Removes whole neurons or heads."""

    keep: Share
    method: Literal["l1", "topk"] = "l1"
    related: Patterns = ()  # modules that shrink with these; they do so unnamed too, so this is only checked


class HeadPruning(UnitPruning):
    num_heads: Positive | None = None  # checked against the model


class StudentRecipe(Block):
    """A student without attention. The rounds then shape the encoder that it defers to."""

    layers: Annotated[int, Field(ge=1, le=12)] = 1  # convolutions
    taught_tokens: Positive = 1_000_000  # the most tokens of real text that the teacher labels
    edited_tokens: Annotated[int, Field(ge=1, le=100_000_000)] = 100_000  # the same for edited rows
    steps: Positive = 1500
    temperature: Annotated[float, Field(gt=0)] = 1.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1  # before the head
    token_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0  # a tagger has none
    int8: bool = True
    deferred: Annotated[float, Field(ge=0, lt=1)] = 0.0  # the share of the evaluation rows that the encoder answers
    queries_only: bool = False  # it answers an embedder's queries, and the encoder all other texts


UNPRUNED = (Round(steps=0),)


class Recipe(Block):
    """Everything that a compression does, and that recipe.yaml records."""

    student: StudentRecipe | None = None
    layers: Annotated[tuple[Count, ...], Field(min_length=1)] | None = None  # those to keep, from 0
    vocab_size: Positive | None = None
    rounds: Annotated[Several[Round], Field(min_length=1)] = (Round(),)
    # The rules act in the last round.
    weight_quantization: Several[WeightQuantization] = ()
    activation_quantization: Several[ActivationQuantization] = ()
    sparse_pruning: Several[SparsePruning] = ()
    row_pruning: Several[UnitPruning] = ()
    head_pruning: Several[HeadPruning] = ()
    int8: bool | None = None  # whether model.onnx is int8; by default it is if weights are quantized
    distillation: Distillation = Distillation()
    training: dict[str, Any] = field(default_factory=dict)  # options by their names; flags win

    @property
    def exports_int8(self) -> bool:
        return bool(self.weight_quantization) if self.int8 is None else self.int8
