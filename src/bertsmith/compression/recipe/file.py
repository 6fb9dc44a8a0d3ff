"""Reads a recipe in bertsmith's or DeepSpeed's format, and writes one in bertsmith's."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from bertsmith.compression.recipe.deepspeed import from_deepspeed, is_deepspeed
from bertsmith.compression.recipe.fields import Block, FieldError, format_path, validate_as
from bertsmith.compression.recipe.schema import Recipe
from bertsmith.errors import InputError
from bertsmith.inference.config_file import normalize_key, read_config_file
from bertsmith.inference.files import atomic
from bertsmith.options import Options, SplitOptions, TrainingOptions

# The options that change what is computed. Where and how fast it runs is no part of a recipe.
TRAINING_NAMES = (
    "batch_size", "accumulate", "dropout", "precision", "epochs", "steps", "minutes", "lr", "schedule", "warmup",
    "weight_decay", "layer_decay", "no_bias_correction", "clip", "eval_every", "patience", "exchange", "seed",
)  # fmt: skip

_OPTIONS = {field.name: field for field in (*fields(TrainingOptions), *fields(SplitOptions))}
_TYPES = {name: _OPTIONS[name].type for name in TRAINING_NAMES}
_Training: Any = type("Training", (Block,), {"__annotations__": _TYPES} | dict.fromkeys(_TYPES))


def read_recipe(path: Path) -> Recipe:
    subject = f"The recipe {path}"
    if (content := read_config_file(path, subject)) is None:
        raise InputError(f'{subject} is empty. A recipe looks like {{"layers": [0, 2, 4]}}.')
    try:
        if is_deepspeed(content):
            return from_deepspeed(content, path)
        recipe = validate_as(Recipe, content)
        return replace(recipe, training=_validate_training(recipe.training))
    except FieldError as error:
        place = f": {format_path(error.place, content)}" if error.place else ""
        raise InputError(f"{subject}{place} {error.problem}") from None


def write_recipe(path: Path, recipe: Recipe, remark: str = "") -> None:
    content = TypeAdapter(Recipe).dump_python(recipe, mode="json", exclude_defaults=True)
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=120)
    with atomic(path) as file:
        file.write_text(f"# {remark}\n{text}" if remark else text, encoding="utf-8")


def _validate_training(written: dict[str, Any]) -> dict[str, Any]:
    """Validate the `training` block, and return the options that it sets."""
    options = validate_as(_Training, written, ("training",))
    given = {name: getattr(options, name) for name in map(normalize_key, written)}
    for group in Options.exclusive:
        if len(exclusive := [name for name in group if name in given]) > 1:
            raise FieldError(
                ("training",), f"has {' and '.join(exclusive)}, which exclude each other. Give one of them."
            )
    return given
