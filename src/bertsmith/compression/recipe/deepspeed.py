"""Translates a DeepSpeed config into a recipe. docs/recipes.md lists the differences."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from bertsmith.compression.recipe import deepspeed_schema as ds
from bertsmith.compression.recipe.fields import (
    FieldError,
    KeyPath,
    check_at_least,
    check_block,
    check_keys,
    check_patterns,
    format_path,
    normalize_keys,
    validate_as,
)
from bertsmith.compression.recipe.schema import (
    ActivationQuantization,
    HeadPruning,
    Patterns,
    Recipe,
    Rule,
    SparsePruning,
    UnitPruning,
    WeightQuantization,
)
from bertsmith.inference.config_file import normalize_key

log = logging.getLogger(__name__)

SECTION = "compression_training"
SHARED, GROUPS = "shared_parameters", "different_groups"
EVERY_MODULE = "."
SNIP_DENSE_RATIO = 0.1
SNIP_KEYS = ("dense_ratio", "block_pattern", "schedule_offset_end", "schedule_offset_stride", "excluded_modules")
BLOCKS: dict[str, Any] = {field.name: field.type for field in fields(ds.CompressionTraining)}


def is_deepspeed(content: dict[str, Any]) -> bool:
    """Tell whether a config is DeepSpeed's. Keys such as fp16 are no proof: people also try them in recipes."""
    return any(normalize_key(key) in (SECTION, "train_batch_size", "zero_optimization") for key in content)


def from_deepspeed(content: dict[str, Any], path: Path) -> Recipe:
    """Translate a DeepSpeed config, and log the keys that have no meaning here."""
    section, engine = _split(content)
    ignored: list[KeyPath] = []
    recipe: dict[str, Any] = {"training": _training(validate_as(ds.Engine, engine, ignored=ignored))}
    # The keys of every block are checked, and the values only of those that are enabled.
    check_keys(ds.CompressionTraining, section, (SECTION,))
    for name, written in normalize_keys(section).items():
        place = (SECTION, name)
        if not _is_enabled(written, place):
            continue
        if name == "channel_pruning":
            raise FieldError(place, "is for convolutions, and these models have none. Disable it, or use row_pruning.")
        block = validate_as(BLOCKS[name], written, place)
        if name == "layer_reduction":
            recipe["layers"] = _layers(block, place)
            continue
        recipe[name] = tuple(TRANSLATORS[name](block, place))
        if not recipe[name]:
            raise FieldError(place, f"is enabled, but has no {GROUPS}. Add a group that names modules, or disable it.")
        if isinstance(block, ds.SparsePruning) and block.shared_parameters.method != "snip_momentum":
            ignored += [
                (*place, SHARED, key) for key in normalize_keys(normalize_keys(written)[SHARED]) if key in SNIP_KEYS
            ]
    if ignored:
        names = ", ".join(format_path(place, content) for place in ignored)
        log.info("Ignored in %s, as they have no meaning here: %s.", path, names)
    return Recipe(**recipe)


def _split(content: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Split a config into the compression section and the engine's keys around it."""
    sections = [key for key in content if normalize_key(key) == SECTION]
    if len(sections) != 1:
        raise FieldError((), f"looks like a DeepSpeed config, which needs one {SECTION}. It has {len(sections)}.")
    for key in content:
        # As ignored engine keys, these would leave the user thinking that they had acted.
        if normalize_key(key) in BLOCKS:
            raise FieldError((key,), f"is outside {SECTION}. Move it in there.")
        if normalize_key(key) in {field.name for field in fields(Recipe)}:
            raise FieldError(
                (key,), "is a key of bertsmith's recipes, but this is a DeepSpeed config. Use flags instead."
            )
    return content[sections[0]], {key: value for key, value in content.items() if key not in sections}


def _is_enabled(block: dict[str, Any], place: KeyPath) -> bool:
    if SHARED in (block := normalize_keys(block)):
        block, place = normalize_keys(block[SHARED]), (*place, SHARED)
    return validate_as(bool, block.get("enabled", False), (*place, "enabled"))


def _training(engine: ds.Engine) -> dict[str, Any]:
    """Translate the engine's keys into training options."""
    total, accumulate = _batches(engine)
    options = {
        "batch_size": total,
        "accumulate": accumulate if accumulate > 1 else "auto",
        "clip": engine.gradient_clipping,
        "precision": _precision(engine),
        **vars(engine.optimizer.params),
    }
    return {name: value for name, value in options.items() if value != "auto"}


def _batches(engine: ds.Engine) -> tuple[int | str, int]:
    """Return the batch size and the number of micro-batches in a step."""
    total, micro = engine.train_batch_size, engine.train_micro_batch_size_per_gpu
    steps = 1 if engine.gradient_accumulation_steps == "auto" else engine.gradient_accumulation_steps
    if micro == "auto":
        return total, steps
    if total == "auto":
        return micro * steps, steps
    if total % (micro * steps):  # the quotient is the number of GPUs
        product = "train_micro_batch_size_per_gpu times gradient_accumulation_steps"
        raise FieldError(
            ("train_batch_size",), f"is {total}, but it should be a multiple of {product}, {micro * steps}."
        )
    return total, total // micro if engine.gradient_accumulation_steps == "auto" else steps


def _precision(engine: ds.Engine) -> str:
    switches = [("fp16", engine.fp16.enabled), ("bf16", engine.bf16.enabled), ("bf16", engine.bfloat16.enabled)]
    chosen = {name for name, enabled in switches if enabled is True}
    if len(chosen) > 1:
        raise FieldError(("fp16", "enabled"), "is true, and so is that of bf16. Enable one of them.")
    if chosen:
        return chosen.pop()
    return "fp32" if {enabled for _, enabled in switches} - {None} == {False} else "auto"


def _layers(block: ds.LayerReduction, place: KeyPath) -> tuple[int, ...]:
    if block.keep_number_layer not in (None, len(block.teacher_layer)):
        problem = f"is {block.keep_number_layer}, but teacher_layer names {len(block.teacher_layer)}"
        raise FieldError((*place, "keep_number_layer"), f"{problem}. Make them agree.")
    return block.teacher_layer


def _patterns(written: Patterns, place: KeyPath) -> Patterns:
    patterns = tuple(EVERY_MODULE if pattern == "*" else pattern for pattern in written)
    check_patterns(patterns, place)
    return patterns


def _weight_rules(block: ds.WeightQuantization, place: KeyPath) -> Iterator[WeightQuantization]:
    shared, mixing = block.shared_parameters, block.shared_parameters.fp16_mixed_quantize
    gradual = not shared.quantize_weight_in_forward
    if gradual and mixing.enabled and not mixing.quantize_change_ratio:
        ratio = (*place, SHARED, "fp16_mixed_quantize", "quantize_change_ratio")
        raise FieldError(ratio, "is 0, so the weights would stay in float for ever. Raise it; 0.001 is usual.")
    for name, group in block.different_groups.items():
        here, params = (*place, GROUPS, name), group.params
        if gradual:
            check_at_least(params.start_bits, params.target_bits, "target_bits", (*here, "params", "start_bits"))
        yield WeightQuantization(
            modules=_patterns(group.modules, (*here, "modules")),
            start=shared.schedule_offset,
            bits=params.target_bits,
            groups=shared.quantize_groups,
            symmetric=shared.quantization_type == "symmetric",
            stochastic=shared.rounding == "stochastic",
            start_bits=params.start_bits if gradual else None,
            period=params.quantization_period if gradual else 0,
            blend=mixing.quantize_change_ratio if gradual and mixing.enabled else None,
        )


def _activation_rules(block: ds.ActivationQuantization, place: KeyPath) -> Iterator[ActivationQuantization]:
    shared = block.shared_parameters
    for name, group in block.different_groups.items():
        yield ActivationQuantization(
            modules=_patterns(group.modules, (*place, GROUPS, name, "modules")),
            start=shared.schedule_offset,
            bits=group.params.bits,
            symmetric=shared.quantization_type == "symmetric",
            static=shared.range_calibration == "static",
        )


def _sparse_rules(block: ds.SparsePruning, place: KeyPath) -> Iterator[SparsePruning]:
    shared = block.shared_parameters
    snip = shared.method == "snip_momentum"
    common: dict[str, Any] = {"start": shared.schedule_offset, "method": shared.method}
    if snip:
        end = shared.schedule_offset_end
        check_at_least(end, shared.schedule_offset, "schedule_offset", (*place, SHARED, "schedule_offset_end"))
        check_block(shared.block_pattern, (*place, SHARED, "block_pattern"))
        excluded = _patterns(shared.excluded_modules, (*place, SHARED, "excluded_modules"))
        common |= {
            "block": shared.block_pattern,
            "end": end,
            "stride": shared.schedule_offset_stride,
            "excluded": excluded,
        }
        if not block.different_groups:
            yield SparsePruning(modules=(EVERY_MODULE,), keep=shared.dense_ratio or SNIP_DENSE_RATIO, **common)
    for name, group in block.different_groups.items():
        here, keep = (*place, GROUPS, name), group.params.dense_ratio
        if snip and shared.dense_ratio not in (None, keep):
            problem = f"is {keep}, but that of {SHARED} is {shared.dense_ratio}"
            raise FieldError((*here, "params", "dense_ratio"), f"{problem}. Remove the group, or the shared ratio.")
        yield SparsePruning(modules=_patterns(group.modules, (*here, "modules")), keep=keep, **common)


def _unit_rules(block: ds.RowPruning | ds.HeadPruning, place: KeyPath) -> Iterator[UnitPruning]:
    for name, group in block.different_groups.items():
        related = tuple(pattern for patterns in group.related_modules for pattern in patterns)
        yield UnitPruning(
            modules=_patterns(group.modules, (*place, GROUPS, name, "modules")),
            start=block.shared_parameters.schedule_offset,
            keep=group.params.dense_ratio,
            method=block.shared_parameters.method,
            related=_patterns(related, (*place, GROUPS, name, "related_modules")),
        )


def _head_rules(block: ds.HeadPruning, place: KeyPath) -> Iterator[HeadPruning]:
    for rule in _unit_rules(block, place):
        yield HeadPruning(**vars(rule), num_heads=block.shared_parameters.num_heads)


TRANSLATORS: dict[str, Callable[[Any, KeyPath], Iterator[Rule]]] = {
    "weight_quantization": _weight_rules,
    "activation_quantization": _activation_rules,
    "sparse_pruning": _sparse_rules,
    "row_pruning": _unit_rules,
    "head_pruning": _head_rules,
}
