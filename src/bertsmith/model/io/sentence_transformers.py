"""What a sentence-transformers model adds to its encoder: how texts are prepared, and the modules after the encoder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError
from torch import Tensor, nn

from bertsmith.choices import Location
from bertsmith.errors import InputError
from bertsmith.inference.hub import WEIGHT_FILES, fetch_files
from bertsmith.model.io.weights import assign_weights

T = TypeVar("T")
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

MODULES_FILE = "modules.json"
MODEL_FILE = "config_sentence_transformers.json"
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
ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}
# Settings of the Transformer module that change its output, with the values that leave it the last hidden state.
PLAIN_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    **dict.fromkeys(("processing_kwargs", "processor_kwargs", "tokenizer_args", "config_kwargs", "config_args")),
}


@dataclass(frozen=True)
class TextSettings:
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    prompts: Mapping[str, str | None] = field(default_factory=dict)
    default_prompt_name: str | None = None


@dataclass(frozen=True)
class Pipeline:
    """The steps from the encoder's states to the sentence embedding."""

    modes: tuple[Mode, ...]
    dimensions: int
    include_prompt: bool = True
    layers: tuple[nn.Module, ...] = ()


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


@dataclass(frozen=True)
class _PoolingSettings:
    pooling_mode: Mode | Annotated[tuple[Mode, ...], Field(min_length=1)] | None = None
    include_prompt: bool = True


@dataclass(frozen=True)
class _LayerSettings:
    """The config.json of a Dense module. A Normalize module has only the input and output names."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None
    out_features: Annotated[int, Field(ge=1, le=2**20)] | None = None
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class Dense(nn.Module):
    def __init__(self, width: int, settings: _LayerSettings, activation: nn.Module) -> None:
        super().__init__()
        self.width, self.activation = settings.out_features or width, activation
        self.linear = nn.Linear(width, self.width, settings.bias, device="meta")
        self.residual: nn.Module | None = None
        if settings.use_residual:
            self.residual = nn.Identity() if width == self.width else nn.Linear(width, self.width, False, device="meta")

    def forward(self, vectors: Tensor) -> Tensor:
        output = self.activation(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, device="meta")

    def forward(self, vectors: Tensor) -> Tensor:
        return self.norm(vectors)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1)


class SentenceTransformerFolder:
    """Reads a model as that library does: one without modules.json, or a cross-encoder, has only mean pooling."""

    def __init__(self, location: Location, folder: Path) -> None:
        self._location, self._folder = location, folder
        fetch_files(location, folder, [MODULES_FILE, MODEL_FILE, TRANSFORMER_FILES])
        self._is_plain = (
            not (folder / MODULES_FILE).exists() or self._read(_ModelSettings, MODEL_FILE).model_type == "CrossEncoder"
        )
        self._transformer_file = min((path.name for path in folder.glob(TRANSFORMER_FILES)), default=TRANSFORMER_FILES)

    def text_settings(self) -> TextSettings:
        """Read how texts are truncated, cased and prompted."""
        if self._is_plain:
            return TextSettings()
        transformer, model = (self._read(TextSettings, file) for file in (self._transformer_file, MODEL_FILE))
        return TextSettings(
            transformer.max_seq_length, transformer.do_lower_case, model.prompts, model.default_prompt_name
        )

    def pipeline(self, hidden_size: int) -> Pipeline:
        """Load the pooling and the layers after it."""
        if self._is_plain:
            return Pipeline(("mean",), hidden_size)
        pooling, *others = self._entries()
        fetch_files(self._location, self._folder, [f"{each.path}/config.json" for each in (pooling, *others)])
        modes, include_prompt = self._pooling(f"{pooling.path}/config.json")
        width = hidden_size * len(modes)
        layers: list[nn.Module] = []
        for entry in others:
            layers.append(layer := self._layer(entry, width))
            width = layer.width if isinstance(layer, Dense) else width
        kept = self._read(_ModelSettings, MODEL_FILE).truncate_dim
        return Pipeline(modes, min(width, kept or width), include_prompt, tuple(layers))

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

    def _layer(self, entry: _Entry, width: int) -> nn.Module:
        settings = self._read(_LayerSettings, f"{entry.path}/config.json", needed=entry.kind == "Dense")
        if entry.kind == "Normalize":
            return Normalize()
        activation = ACTIVATIONS.get(settings.activation_function.rpartition(".")[2])
        if not activation or not settings.activation_function.startswith("torch.nn."):
            raise self._unsupported(f"the activation {settings.activation_function} in {entry.path}")
        layer = Dense(width, settings, activation()) if entry.kind == "Dense" else LayerNorm(width)
        fetch_files(self._location, self._folder, [f"{entry.path}/{file}" for file in WEIGHT_FILES])
        assign_weights(layer, self._folder / entry.path, f"{self._location}/{entry.path}")
        return layer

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
