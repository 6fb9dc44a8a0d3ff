"""config.json, in and out."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bertsmith.errors import InputError
from bertsmith.model.families import FAMILIES, Config, Family
from bertsmith.model.spec import Spec
from bertsmith.options import TaskName
from bertsmith.runtime.files import read_json
from bertsmith.runtime.manifest import MANIFEST, class_labels

# transformers knows no such model type, so it refuses a pruned folder instead of loading it wrongly.
OWN_TYPE = "bertsmith"
# How the name of transformers' class ends, and its problem_type.
HEADS: dict[TaskName, tuple[str, str | None]] = {
    "classification": ("ForSequenceClassification", "single_label_classification"),
    "regression": ("ForSequenceClassification", "regression"),
    "multilabel": ("ForSequenceClassification", "multi_label_classification"),
    "tagging": ("ForTokenClassification", None),
}


@dataclass(frozen=True)
class ModelConfig:
    stock: Config  # transformers' settings of the unpruned model, with all defaults filled in
    spec: Spec
    task: TaskName
    labels: list[str]  # empty unless the model has a head for that task

    @property
    def family(self) -> Family:
        return FAMILIES[self.stock["model_type"]]

    @property
    def unpruned(self) -> Spec:
        return replace(self.family.spec(self.stock), per_token=self.spec.per_token)

    @property
    def is_stock(self) -> bool:
        return (self.spec.heads, self.spec.widths) == (self.unpruned.heads, self.unpruned.widths)

    def to_json(self) -> dict[str, Any]:
        ending, problem = HEADS[self.task]
        config = {
            **{key: value for key, value in self.stock.items() if not key.startswith("_") and key != "auto_map"},
            "architectures": [self.family.title + ending],
            "problem_type": problem,
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: index for index, label in enumerate(self.labels)},
            "dtype": "float32",
        }
        if not self.is_stock:
            pruned = {"family": config["model_type"], "heads": self.spec.heads, "widths": self.spec.widths}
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
    task = _task(config)
    spec = replace(spec, per_token=task == "tagging")
    return ModelConfig(config, spec, task or "classification", class_labels(config) if task else [])


def _task(config: Config) -> TaskName | None:
    """A tagger's head has the name and shape of a classifier's: only the class name tells them apart."""
    outputs = len(class_labels(config))
    name = next(iter(config.get("architectures") or ()), "ForSequenceClassification")
    problem = config.get("problem_type") or ("regression" if outputs == 1 else "single_label_classification")
    for task, (ending, its_problem) in HEADS.items():
        if name.endswith(ending) and its_problem in (None, problem):
            return task if task == "multilabel" or (outputs == 1) == (task == "regression") else None
    return None
