"""Reading and writing config.json."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from bertsmith.errors import InputError
from bertsmith.inference.files import read_json
from bertsmith.inference.manifest import MANIFEST, class_labels
from bertsmith.model.classifier import Classifier
from bertsmith.model.io.families import FAMILIES, Config, Family
from bertsmith.model.language_head import LanguageHead
from bertsmith.model.rounding import Rounding, linears
from bertsmith.model.spec import Spec
from bertsmith.registry import DEFAULT_TASK, TASKS, TaskName
from bertsmith.tasks.base import task_class

# transformers knows no such model type, so it refuses a pruned or packed folder instead of loading it wrongly.
OWN_TYPE = "bertsmith"
BIAS_KEYS = ("attention_bias", "mlp_bias")  # which pruning turns on; Spec and ModernBERT's config.json name them alike
QUANTIZATION_KEYS = ("quantization_config", "compression_config")

T = TypeVar("T")


@dataclass(frozen=True)
class _OwnSettings:
    """What config.json has under OWN_TYPE."""

    family: str
    heads: tuple[NonNegativeInt, ...]
    widths: tuple[NonNegativeInt, ...]
    rounding: dict[str, Rounding] = field(default_factory=dict)  # by transformers' module names
    head_size: PositiveInt | None = None  # where the heads do not divide the hidden size among them
    bias_columns: PositiveInt | None = None  # of a relative position bias, which keeps them all in a narrowed model


@dataclass(frozen=True)
class ModelConfig:
    """What config.json says of a model."""

    stock: Config  # transformers' settings of the unpruned model, with all defaults filled in
    spec: Spec
    task: TaskName
    labels: list[str]  # empty unless the model has a head for that task
    rounding: Mapping[str, Rounding] = field(default_factory=dict)  # of linear layers' inputs, by our module names

    @property
    def family(self) -> Family:
        return FAMILIES[self.stock["model_type"]]

    @property
    def unpruned(self) -> Spec:
        return replace(self.family.spec(self.stock), task=self.spec.task)

    @property
    def is_stock(self) -> bool:
        """Whether the model has the shapes that transformers would give it."""
        return all(
            getattr(self.spec, name) == getattr(self.unpruned, name)
            for name in ("heads", "intermediate_sizes", "head_size", "bias_columns")
        )

    @property
    def tied(self) -> bool:
        return bool(self.stock.get("tie_word_embeddings", True))

    def language_head(self) -> LanguageHead:
        """Build the masked language model's head on the meta device."""
        spec = self.spec
        usual = spec.pooler_activation if spec.shared_pooler else spec.activation
        with torch.device("meta"):
            return LanguageHead(spec, self.family.language.activation or usual, tied=self.tied)

    def of_layers(self, layers: Sequence[int]) -> "ModelConfig":
        """Return the config of a model that has only these layers."""
        stock = {**self.stock, self.family.depth_key: len(layers)}
        if self.spec.sliding_windows:
            stock["layer_types"] = [stock["layer_types"][layer] for layer in layers]
        return replace(self, stock=stock, spec=self.spec.of_layers(layers))

    def with_shapes(self, shapes: Spec) -> "ModelConfig":
        """Return the config of a pruned model. A new hidden size goes into transformers' settings too."""
        width, stock = shapes.hidden_size, dict(self.stock)
        if width != self.spec.hidden_size:
            stock |= {self.family.width_key: width, self.family.heads_key: width // shapes.head_size}
            stock |= {"embedding_size": shapes.embedding_size} if "embedding_size" in stock else {}
        names = "heads", "intermediate_sizes", "hidden_size", "embedding_size", "bias_columns"
        sizes = {name: getattr(shapes, name) for name in names}
        biases = {key: getattr(shapes, key) for key in BIAS_KEYS if getattr(shapes, key) != getattr(self.spec, key)}
        return replace(self, stock=stock | biases, spec=replace(self.spec, **sizes, **biases))

    def stock_module(self, module: str) -> str:
        return self.family.stock_module(module, per_token=self.spec.per_token)

    def to_json(self, *, packed: bool = False) -> dict[str, Any]:
        """Return the content of config.json. `packed` says that the weights are stored quantized or sparse."""
        task = task_class(self.task)
        label_settings = {
            "problem_type": task.problem_type,
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: index for index, label in enumerate(self.labels)},
        }
        left_out = ("auto_map", *QUANTIZATION_KEYS, *label_settings)
        config = {
            **{key: value for key, value in self.stock.items() if not key.startswith("_") and key not in left_out},
            "architectures": [self.family.title + (task.architecture if self.labels else "ForMaskedLM")],
            **(label_settings if self.labels else {}),
            "dtype": "float32",
        }
        if not self.labels and (bias_key := self.family.language.bias_key):
            config[bias_key] = True  # a LanguageHead always has one
        if packed or self.rounding or not self.is_stock:
            rounding = {self.stock_module(name): each for name, each in self.rounding.items()}
            spec = self.spec
            own = _OwnSettings(self.stock["model_type"], spec.heads, spec.intermediate_sizes, rounding, spec.head_size)
            settings = asdict(replace(own, bias_columns=spec.bias_columns or None))
            config |= {"model_type": OWN_TYPE, OWN_TYPE: {key: v for key, v in settings.items() if v is not None}}
        return config


def read_config(folder: Path, name: str) -> ModelConfig:
    """Read and validate a folder's config.json. `name` is what errors call the model."""
    config = read_json(folder / "config.json")
    own = _validate(_OwnSettings, config.pop(OWN_TYPE), name, OWN_TYPE) if OWN_TYPE in config else None
    kind = config["model_type"] = own.family if own else config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        problem = f"is a {kind} model" if kind else "has no model_type in its config.json"
        raise InputError(f"{name} {problem}. These architectures work: {', '.join(FAMILIES)}.")
    has_manifest = (folder / MANIFEST).exists()
    if not has_manifest and (key := next(filter(config.get, QUANTIZATION_KEYS), None)):
        method = config[key].get("quant_method") if isinstance(config[key], dict) else None
        raise already_quantized(name, f"its config.json has a {key}" + (f" of {method}" if method else ""))
    try:
        if not has_manifest:
            from transformers import AutoConfig  # takes seconds, and our own folders have no defaults to fill in

            config = AutoConfig.for_model(**config).to_dict()
        spec, task = FAMILIES[kind].spec(config), _infer_task(config)
    except InputError as error:
        raise InputError(f"{name} has a config.json that cannot be used: {error}. Choose another model.") from error
    except Exception as error:  # transformers has an exception class for each kind of wrong field
        raise _damage_error(name, f"it lacks {error}" if isinstance(error, KeyError) else repr(error)) from error
    spec = replace(_check_spec(spec, name), task=task or DEFAULT_TASK)
    stock = ModelConfig(config, spec, spec.task, class_labels(config) if task else [])
    return _apply_own_settings(stock, own, name) if own else stock


def already_quantized(name: str, sign: str) -> InputError:
    """Make the error for a model that another tool has quantized. `sign` says how that shows."""
    return InputError(
        f"{name} is already quantized ({sign}), and bertsmith needs weights of 16 or 32 bits. "
        "Give the model that it was made from; bertsmith compress can quantize that."
    )


def _validate(kind: type[T], stored: object, name: str, *place: str) -> T:
    try:
        return TypeAdapter(kind).validate_python(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        raise _damage_error(name, f"{'.'.join(map(str, (*place, *fault['loc'])))}: {fault['msg']}") from error


def _check_spec(spec: Spec, name: str) -> Spec:
    """Validate a spec's types and signs, since a family passes on whatever the file holds."""
    spec = _validate(Spec, asdict(spec), name)
    for setting, value in vars(spec).items():
        if any(isinstance(each, int | float) and each < 0 for each in (value if isinstance(value, tuple) else [value])):
            raise _damage_error(name, f"{setting} is negative")
    return spec


def _apply_own_settings(config: ModelConfig, own: _OwnSettings, name: str) -> ModelConfig:
    """Apply the pruned shapes and the fake quantizers that config.json has under OWN_TYPE."""
    if len(own.heads) != len(own.widths):
        raise _damage_error(name, f"it has heads for {len(own.heads)} layers, and widths for {len(own.widths)}")
    spec = replace(
        config.spec, heads=own.heads, intermediate_sizes=own.widths, head_size=own.head_size or config.spec.head_size
    )
    if spec.bias_columns:
        spec = replace(spec, bias_columns=own.bias_columns or spec.bias_columns)
    layers = linears(Classifier(spec, len(config.labels))) if own.rounding else {}
    own_names = {config.stock_module(module): module for module, linear in layers.items() if linear.weight.numel()}
    if unknown := own.rounding.keys() - own_names.keys():
        raise _damage_error(name, f"it rounds the input of {min(unknown)}, which is no linear layer of this model")
    return replace(config, spec=spec, rounding={own_names[module]: each for module, each in own.rounding.items()})


def _damage_error(name: str, fault: str) -> InputError:
    return InputError(f"{name} has a config.json that cannot be used ({fault}). Restore the file.")


def _infer_task(config: Config) -> TaskName | None:
    """Tell which task the model's head is for, if any.

    A tagger's head has the name and shape of a classifier's, so only the class name tells them apart.
    """
    outputs = len(class_labels(config))
    name = next(iter(config.get("architectures") or ()), "ForSequenceClassification")
    # Without a problem_type, transformers goes by the number of outputs.
    problem = config.get("problem_type") or ("regression" if outputs == 1 else "single_label_classification")
    for task in map(task_class, TASKS):
        if name.endswith(task.architecture) and task.problem_type in (None, problem):
            return task.name if task.single_output in (None, outputs == 1) else None
    return None
