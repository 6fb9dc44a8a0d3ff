"""config.json, in and out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bertsmith.errors import InputError
from bertsmith.model.families import FAMILIES, Config, Family
from bertsmith.model.spec import Spec
from bertsmith.runtime.files import read_json
from bertsmith.runtime.manifest import MANIFEST, class_labels

# transformers knows no such model type, so it refuses a pruned folder instead of loading it wrongly.
OWN_TYPE = "bertsmith"


@dataclass(frozen=True)
class ModelConfig:
    stock: Config  # transformers' settings of the unpruned model, with all defaults filled in
    spec: Spec
    labels: list[str]  # empty unless the model is a trained single-label classifier

    @property
    def family(self) -> Family:
        return FAMILIES[self.stock["model_type"]]

    def is_stock(self, spec: Spec) -> bool:
        unpruned = self.family.spec(self.stock)
        return (spec.heads, spec.widths) == (unpruned.heads, unpruned.widths)

    def to_json(self, spec: Spec, labels: Sequence[str]) -> dict[str, Any]:
        config = {
            **{key: value for key, value in self.stock.items() if not key.startswith("_") and key != "auto_map"},
            "architectures": [f"{self.family.title}ForSequenceClassification"],
            "problem_type": "single_label_classification",
            "id2label": dict(enumerate(labels)),
            "label2id": {label: index for index, label in enumerate(labels)},
            "dtype": "float32",
        }
        if not self.is_stock(spec):
            pruned = {"family": config["model_type"], "heads": spec.heads, "widths": spec.widths}
            config |= {"model_type": OWN_TYPE, OWN_TYPE: pruned}
        return config


def read_config(folder: Path, name: str) -> ModelConfig:
    config = read_json(folder / "config.json")
    pruned = config.pop(OWN_TYPE, {})
    kind = config["model_type"] = pruned.get("family", config.get("model_type"))
    if kind not in FAMILIES:
        found = f"is a {kind} model" if kind else "has no model_type in its config.json"
        raise InputError(f"{name} {found}. These architectures work: {', '.join(FAMILIES)}.")
    try:
        if not (folder / MANIFEST).exists():
            from transformers import AutoConfig  # takes seconds, and our own folders have no defaults to fill in

            config = AutoConfig.for_model(**config).to_dict()
        spec = FAMILIES[kind].spec(config)
    except Exception as error:  # transformers has an exception class for each kind of wrong field
        raise InputError(f"{name} has a config.json that cannot be used: {error}") from error
    if pruned:
        spec = replace(spec, heads=tuple(pruned["heads"]), widths=tuple(pruned["widths"]))
    return ModelConfig(config, spec, _labels(config))


def _labels(config: Config) -> list[str]:
    names = class_labels(config)
    # A tagger's head has the name and shape of a classifier's: only the class name tells them apart.
    classifies = all(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    single_label = config.get("problem_type") in (None, "single_label_classification") and len(names) > 1
    return names if classifies and single_label else []
