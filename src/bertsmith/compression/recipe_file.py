"""Reads a recipe, ours or DeepSpeed's, and writes ours."""

from dataclasses import MISSING, fields, is_dataclass, make_dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from bertsmith.compression.deepspeed import from_deepspeed, is_deepspeed
from bertsmith.compression.recipe import Block, Match, Recipe, Round, Rule, SparsePruning, WeightQuantization
from bertsmith.compression.recipe_fields import (
    as_written,
    check_at_least,
    check_block,
    check_patterns,
    shaped,
    validated,
)
from bertsmith.compression.recipe_text import Fault, Place, parse
from bertsmith.errors import InputError
from bertsmith.options import Options, SplitOptions, TrainingOptions
from bertsmith.runtime.files import atomic

RECIPE_FILE = "recipe.yaml"
# The options that change what is computed. Where and how fast it runs is no part of a recipe.
TRAINING_NAMES = (
    "batch_size", "accumulate", "dropout", "precision", "epochs", "steps", "minutes", "lr", "schedule", "warmup",
    "weight_decay", "layer_decay", "no_bias_correction", "clip", "eval_every", "patience", "exchange", "seed",
)  # fmt: skip

_OPTIONS = {field.name: field for field in (*fields(TrainingOptions), *fields(SplitOptions))}
_Training: Any = make_dataclass(
    "Training",
    [(name, _OPTIONS[name].type, _OPTIONS[name].default) for name in TRAINING_NAMES],
    bases=(Block,),
    frozen=True,
)


def read_recipe(path: Path) -> Recipe:
    content: dict[str, Any] = {}
    try:
        content = parse(path)
        return from_deepspeed(content, path) if is_deepspeed(content) else _from_ours(content)
    except Fault as fault:
        subject = f"The recipe {path}: {as_written(fault.place, content)}" if fault.place else f"The recipe {path}"
        raise InputError(f"{subject} {fault.complaint}") from None


def write_recipe(path: Path, recipe: Recipe, remark: str = "") -> None:
    text = f"# {remark}\n" if remark else ""
    text += yaml.safe_dump(_without_defaults(recipe), sort_keys=False, default_flow_style=None, width=120)
    with atomic(path) as file:
        file.write_text(text, encoding="utf-8")


def _without_defaults(value: Any) -> Any:
    if is_dataclass(value):
        defaults = {
            field.name: field.default if field.default_factory is MISSING else field.default_factory()
            for field in fields(value)
        }
        return {name: _without_defaults(item) for name, item in vars(value).items() if item != defaults[name]}
    return [_without_defaults(item) for item in value] if isinstance(value, tuple) else value


def _from_ours(content: dict[str, Any]) -> Recipe:
    recipe = validated(Recipe, shaped(Recipe, content))
    for name, items in vars(recipe).items():
        for position, item in enumerate(items if isinstance(items, tuple) else ()):
            if isinstance(item, Round):
                _check_round(item, (name, position))
            elif isinstance(item, Rule):
                _check_rule(item, (name, position))
    for position, match in enumerate(recipe.distillation.matches or ()):
        _check_match(match, ("distillation", "matches", position))
    return replace(recipe, training=_training(recipe.training, ("training",)))


def _training(written: dict[str, Any], place: Place) -> dict[str, Any]:
    given = shaped(_Training, written, place)
    for group in Options.rivals:
        if len(rivals := [name for name in group if name in given]) > 1:
            raise Fault(place, f"has {' and '.join(rivals)}, which exclude each other. Give one of them.")
    options = validated(_Training, given, place)
    return {name: getattr(options, name) for name in given}


def _check_round(sizes: Round, place: Place) -> None:
    if sizes.heads is not None and sizes.widths is not None and len(sizes.heads) != len(sizes.widths):
        found = f"has heads for {len(sizes.heads)} layers and widths for {len(sizes.widths)}"
        raise Fault(place, f"{found}. Give both for every layer.")


def _check_rule(rule: Rule, place: Place) -> None:
    for name in ("modules", "excluded", "related"):
        check_patterns(getattr(rule, name, ()), (*place, name))
    if isinstance(rule, WeightQuantization):
        check_at_least(rule.start_bits, rule.bits, "bits", (*place, "start_bits"))
        if rule.period and rule.start_bits is None:
            raise Fault((*place, "period"), "does nothing without start_bits. Add those, or remove it.")
    if isinstance(rule, SparsePruning):
        check_at_least(rule.end, rule.start, "start", (*place, "end"))
        check_block(rule.block, (*place, "block"))


def _check_match(match: Match, place: Place) -> None:
    of_attention = match.loss.startswith("attention")
    for side, layers in (("teacher", match.teacher), ("student", match.student)):
        if isinstance(layers, tuple) and match.loss not in ("fsp", "nst"):
            raise Fault((*place, side), f"is a pair, which only fsp and nst take. Give {match.loss} one layer.")
        if of_attention and layers == 0:
            raise Fault((*place, side), "is 0, the embedding, which has no attention. Count the layers from 1.")
    if of_attention and match.first_only:
        raise Fault((*place, "first_only"), f"is for hidden states, and not for {match.loss}. Remove it.")
