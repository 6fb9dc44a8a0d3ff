"""The keys of a DeepSpeed config that have a meaning here, with the defaults of DeepSpeed's code."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field

from bertsmith.compression.recipe.fields import Block, Several
from bertsmith.compression.recipe.schema import Bits, BlockPattern, Count, Factor, Patterns, Positive, Share


class Switch(Block):
    enabled: bool = False


class LayerReduction(Switch):
    keep_number_layer: Positive | None = None
    teacher_layer: Annotated[tuple[Count, ...], Field(min_length=1)]
    module_name_prefix: str = ""
    other_module_name: Patterns = ()


class Group(Block):
    modules: Annotated[Patterns, Field(min_length=1)] = ("*",)
    related_modules: Several[Patterns] = ()


class MixedQuantize(Switch):
    quantize_change_ratio: Annotated[float, Field(ge=0, le=1)] = 0.001


class WeightShared(Switch):
    schedule_offset: Count = 0
    quantize_groups: Positive = 1
    quantization_type: Literal["symmetric", "asymmetric"] = "symmetric"
    rounding: Literal["nearest", "stochastic"] = "nearest"
    quantize_weight_in_forward: bool = False
    fp16_mixed_quantize: MixedQuantize = MixedQuantize()
    quantizer_kernel: bool = False
    quantize_verbose: bool = False


class WeightParams(Block):
    target_bits: Bits
    start_bits: Annotated[int, Field(ge=1, le=32)]
    quantization_period: Count = 1


class WeightGroup(Group):
    params: WeightParams


class WeightQuantization(Block):
    shared_parameters: WeightShared
    different_groups: dict[str, WeightGroup] = field(default_factory=dict)


class ActivationShared(Switch):
    schedule_offset: Count = 1000
    quantization_type: Literal["symmetric", "asymmetric"] = "symmetric"
    range_calibration: Literal["dynamic", "static"] = "dynamic"


class ActivationParams(Block):
    bits: Bits


class ActivationGroup(Group):
    params: ActivationParams


class ActivationQuantization(Block):
    shared_parameters: ActivationShared
    different_groups: dict[str, ActivationGroup] = field(default_factory=dict)


class PruningParams(Block):
    dense_ratio: Share


class PruningGroup(Group):
    params: PruningParams


class Pruning(Block):
    different_groups: dict[str, PruningGroup] = field(default_factory=dict)


class SparseShared(Switch):
    schedule_offset: Count = 1000
    method: Literal["l1", "topk", "snip_momentum"] = "l1"
    # The rest is for snip_momentum alone.
    dense_ratio: Share | None = None
    block_pattern: BlockPattern = "4x1"
    schedule_offset_end: Count | None = None
    schedule_offset_stride: Positive = 1
    excluded_modules: Patterns = ()


class SparsePruning(Pruning):
    shared_parameters: SparseShared


class RowShared(Switch):
    schedule_offset: Count = 1000
    method: Literal["l1", "topk"] = "l1"


class RowPruning(Pruning):
    shared_parameters: RowShared


class HeadShared(RowShared):
    method: Literal["l1", "topk"] = "topk"
    num_heads: Positive | None = None


class HeadPruning(Pruning):
    shared_parameters: HeadShared


class CompressionTraining(Block):
    layer_reduction: LayerReduction
    weight_quantization: WeightQuantization
    activation_quantization: ActivationQuantization
    sparse_pruning: SparsePruning
    row_pruning: RowPruning
    head_pruning: HeadPruning
    channel_pruning: RowPruning


class HalfPrecision(Block):
    enabled: bool | Literal["auto"] | None = None


class OptimizerParams(Block):
    lr: Annotated[float, Field(gt=0)] | Literal["auto"] = "auto"
    weight_decay: Factor | Literal["auto"] = "auto"


class Optimizer(Block):
    params: OptimizerParams = OptimizerParams()


class Engine(Block):
    train_batch_size: Positive | Literal["auto"] = "auto"
    train_micro_batch_size_per_gpu: Positive | Literal["auto"] = "auto"
    gradient_accumulation_steps: Positive | Literal["auto"] = "auto"
    gradient_clipping: Factor | Literal["auto"] = "auto"
    fp16: HalfPrecision = HalfPrecision()
    bf16: HalfPrecision = HalfPrecision()
    bfloat16: HalfPrecision = HalfPrecision()  # an older name of bf16
    optimizer: Optimizer = Optimizer()
