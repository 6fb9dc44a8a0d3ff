"""Reads and writes what sentence-transformers adds to an encoder's folder: prompts, pooling and later modules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from pydantic import PositiveInt, TypeAdapter, ValidationError
from safetensors.torch import save_file
from torch import Tensor

from bertsmith.choices import Location
from bertsmith.errors import InputError
from bertsmith.inference.files import atomic, write_json
from bertsmith.inference.hub import MODULES_FILE, SENTENCE_MODEL_FILE, TRANSFORMER_FILE, WEIGHT_FILES, fetch_files
from bertsmith.model.embedder import make_layer
from bertsmith.model.io.weights import assign_weights
from bertsmith.tasks.embedding.settings import (
    EmbeddingSettings,
    Layer,
    LayerActivation,
    Mode,
    Modes,
    Width,
    layer_widths,
)

T = TypeVar("T")

TRANSFORMER_FILES = "sentence_*_config.json"  # early releases put the family's name there, and later ones bert
# Before `pooling_mode`, each mode had a switch. Their vectors are joined in this order.
SWITCHES: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ACTIVATIONS: dict[str, LayerActivation] = {name: name for name in get_args(LayerActivation)}
# Settings of the Transformer module that change its output, with the values that leave it the last hidden state.
PLAIN_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    **dict.fromkeys(("processing_kwargs", "processor_kwargs", "tokenizer_args", "config_kwargs", "config_args")),
}


@dataclass(frozen=True)
class _TransformerSettings:
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False


@dataclass(frozen=True)
class _Entry:
    """A module in modules.json."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        """The class name without its package, since the library moves its classes. Others keep their full name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


@dataclass(frozen=True)
class _ModelSettings:
    model_type: str = "SentenceTransformer"
    truncate_dim: PositiveInt | None = None
    prompts: Mapping[str, str | None] = field(default_factory=dict)
    default_prompt_name: str | None = None
    similarity_fn_name: str | None = None
    activation_fn: str | None = None  # a cross-encoder's


@dataclass(frozen=True)
class _PoolingSettings:
    pooling_mode: Mode | Modes | None = None
    include_prompt: bool = True


@dataclass(frozen=True)
class _LayerSettings:
    """The config.json of a Dense module. A Normalize module has only the input and output names."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None
    out_features: Width | None = None
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class SentenceTransformerFolder:
    """Reads a model as that library does: one without modules.json, or a cross-encoder, has only mean pooling."""

    def __init__(self, location: Location, folder: Path) -> None:
        self._location, self._folder = location, folder
        fetch_files(location, folder, [MODULES_FILE, SENTENCE_MODEL_FILE, TRANSFORMER_FILES])
        self._transformer_file = min((path.name for path in folder.glob(TRANSFORMER_FILES)), default=TRANSFORMER_FILES)
        has_modules = (folder / MODULES_FILE).exists()
        self._model = self._read(_ModelSettings, SENTENCE_MODEL_FILE) if has_modules else _ModelSettings()
        self.is_embedder = has_modules and self._model.model_type != "CrossEncoder"
        self.rerank_activation = self._model.activation_fn

    @property
    def max_length(self) -> int | None:
        return self._read(_TransformerSettings, self._transformer_file).max_seq_length if self.is_embedder else None

    @property
    def layer_paths(self) -> list[str]:
        return [entry.path for entry in self._entries[1:]] if self.is_embedder else []

    def text_settings(self, hidden_size: int) -> EmbeddingSettings:
        """Read how texts are cased and prompted. The pooling is the mean, until `with_modules`."""
        model = self._model
        if not self.is_embedder:
            return EmbeddingSettings(dimensions=hidden_size)
        if model.default_prompt_name not in (None, *model.prompts):
            raise InputError(f"{self._location} lacks its default prompt, {model.default_prompt_name}. Restore it.")
        return EmbeddingSettings(
            dimensions=hidden_size,
            prompts={name: prompt or "" for name, prompt in model.prompts.items()},
            default_prompt_name=model.default_prompt_name,
            lower_case=self._read(_TransformerSettings, self._transformer_file).do_lower_case,
            similarity=model.similarity_fn_name or "cosine",
        )

    def with_modules(self, settings: EmbeddingSettings) -> EmbeddingSettings:
        """Add the pooling and the layers after it to the result of `text_settings`."""
        if not self.is_embedder:
            return settings
        pooling, *others = self._entries
        fetch_files(self._location, self._folder, [f"{each.path}/config.json" for each in self._entries])
        modes, include_prompt = self._pooling(f"{pooling.path}/config.json")
        layers = tuple(map(self._layer, others))
        width = layer_widths(settings.dimensions, modes, layers)[-1]
        dimensions = min(width, self._model.truncate_dim or width)
        return replace(settings, dimensions=dimensions, modes=modes, layers=layers, include_prompt=include_prompt)

    @cached_property
    def _entries(self) -> list[_Entry]:
        """Return the Pooling module and those after it. Refuse modules and settings that bertsmith cannot run."""
        entries = [each for each in self._read(list[_Entry], MODULES_FILE) if each.kind != "Dropout"]
        for position, entry in enumerate(entries):
            expected = (["Transformer"], ["Pooling"], ["Dense", "LayerNorm", "Normalize"])[min(position, 2)]
            path = Path(entry.path)
            if entry.kind not in expected:
                raise self._unsupported(f"the module {entry.type} where {' or '.join(expected)} is expected")
            if path.anchor or ".." in path.parts or (position == 0 and path.parts):
                raise self._unsupported(f"its {entry.kind} module in {entry.path}")
        if len(entries) < 2:
            raise self._unsupported("no Pooling module")
        stored = self._read(dict[str, Any], self._transformer_file)
        for key, plain in PLAIN_TRANSFORMER.items():
            if stored.get(key) and stored[key] != plain:
                raise self._unsupported(f"{key} {stored[key]} in {self._transformer_file}")
        return entries[1:]

    def _pooling(self, file: str) -> tuple[tuple[Mode, ...], bool]:
        settings, stored = self._read(_PoolingSettings, file, needed=True), self._read(dict[str, Any], file)
        modes = settings.pooling_mode or tuple(mode for key, mode in SWITCHES.items() if stored.get(key)) or "mean"
        return (modes,) if isinstance(modes, str) else modes, settings.include_prompt

    def _layer(self, entry: _Entry) -> Layer:
        settings = self._read(_LayerSettings, f"{entry.path}/config.json", needed=entry.kind == "Dense")
        if entry.kind != "Dense":
            return Layer("Normalize" if entry.kind == "Normalize" else "LayerNorm")
        activation = ACTIVATIONS.get(settings.activation_function.rpartition(".")[2])
        if not activation or not settings.activation_function.startswith("torch.nn."):
            raise self._unsupported(f"the activation {settings.activation_function} in {entry.path}")
        return Layer("Dense", settings.out_features, activation, settings.bias, settings.use_residual)

    def _read(self, kind: type[T], file: str, *, needed: bool = False) -> T:
        path = self._folder / file
        try:
            return TypeAdapter(kind).validate_json(path.read_bytes() if needed or path.exists() else "{}")
        except OSError as error:
            raise InputError(f"{self._location}: {file} cannot be read ({error.strerror}). Restore it.") from error
        except ValidationError as error:
            fault = error.errors()[0]
            detail = f"{fault['loc'][0]} is {fault['input']!s:.60}: " if fault["loc"] else ""
            raise InputError(
                f"{self._location}: {file} cannot be used ({detail}{fault['msg']}). Restore it."
            ) from error

    def _unsupported(self, detail: str) -> InputError:
        return InputError(
            f"{self._location} has {detail}, which bertsmith cannot run. Use sentence-transformers for this model's "
            "vectors, or give --pooling mean for those of its encoder alone."
        )


def read_layer_weights(
    location: Location, folder: Path, settings: EmbeddingSettings, hidden_size: int, paths: Sequence[str] = ()
) -> dict[str, Tensor]:
    """Read the weights of the layers after the pooling, under our names. By default, from where they are written."""
    weights: dict[str, Tensor] = {}
    widths = layer_widths(hidden_size, settings.modes, settings.layers)
    for index, (layer, path) in enumerate(zip(settings.layers, paths or _layer_paths(settings), strict=True)):
        if (module := make_layer(layer, widths[index])).state_dict():
            fetch_files(location, folder, [f"{path}/{file}" for file in WEIGHT_FILES])
            assign_weights(module, folder / path, f"{location}/{path}")
            weights |= module.state_dict(prefix=f"head.{index}.")
    return weights


def write_modules(
    folder: Path, settings: EmbeddingSettings, weights: Mapping[str, Tensor], hidden_size: int, max_length: int
) -> None:
    """Write the files with which sentence-transformers gives an embedder's vectors, in its oldest words for them."""
    modes, widths = settings.modes, layer_widths(hidden_size, settings.modes, settings.layers)
    kinds = ["Transformer", "Pooling", *(layer.kind for layer in settings.layers)]
    paths = ["", "1_Pooling", *_layer_paths(settings)]
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    write_json(folder / MODULES_FILE, entries)
    write_json(folder / TRANSFORMER_FILE, {"max_seq_length": max_length, "do_lower_case": settings.lower_case})
    model = {"prompts": settings.prompts, "default_prompt_name": settings.default_prompt_name}
    model["similarity_fn_name"] = settings.similarity
    truncation = {"truncate_dim": settings.dimensions} if settings.dimensions < widths[-1] else {}
    write_json(folder / SENTENCE_MODEL_FILE, model | truncation)

    pooling = {"word_embedding_dimension": hidden_size, "pooling_mode": modes[0] if len(modes) == 1 else modes}
    (folder / paths[1]).mkdir(exist_ok=True)
    write_json(folder / paths[1] / "config.json", pooling | {"include_prompt": settings.include_prompt})
    for index, (layer, path) in enumerate(zip(settings.layers, paths[2:], strict=True)):
        prefix = f"head.{index}."
        if own := {name.removeprefix(prefix): w.contiguous() for name, w in weights.items() if name.startswith(prefix)}:
            (folder / path).mkdir(exist_ok=True)
            write_json(folder / path / "config.json", _layer_config(layer, *widths[index : index + 2]))
            with atomic(folder / path / WEIGHT_FILES[0]) as file:
                save_file(own, file, metadata={"format": "pt"})


def _layer_paths(settings: EmbeddingSettings) -> list[str]:
    return [f"{index}_{layer.kind}" for index, layer in enumerate(settings.layers, start=2)]


def _layer_config(layer: Layer, inputs: int, outputs: int) -> dict[str, Any]:
    if layer.kind == "LayerNorm":
        return {"dimension": inputs}
    shape = {"in_features": inputs, "out_features": outputs, "bias": layer.bias}
    residual = {"use_residual": True} if layer.residual else {}
    return {**shape, "activation_function": f"torch.nn.{layer.activation}", **residual}
