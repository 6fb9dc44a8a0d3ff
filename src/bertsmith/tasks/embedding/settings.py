"""What makes an embedder of an encoder: its prompts, pooling and layers, in sentence-transformers' terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Modes = Annotated[tuple[Mode, ...], Field(min_length=1)]
Width = Annotated[int, Field(ge=1, le=2**20)]
LayerActivation = Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"]  # classes of torch.nn

QUERY, DOCUMENT = ("query",), ("document", "passage", "corpus")  # the names of each side's prompt


@dataclass(frozen=True)
class Layer:
    """A module after the pooling. The fields from `width` on are a Dense one's."""

    kind: Literal["Dense", "LayerNorm", "Normalize"]
    width: Width | None = None  # None keeps that of its input
    activation: LayerActivation = "Identity"
    bias: bool = True
    residual: bool = False


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings:
    dimensions: PositiveInt  # if the last layer gives more, only the first so many are kept
    modes: Modes = ("mean",)  # their vectors are joined
    layers: tuple[Layer, ...] = ()
    include_prompt: bool = True  # in the pooling
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    lower_case: bool = False  # the saved tokenizer does it already
    similarity: str = "cosine"

    @property
    def pooling(self) -> str:
        """Name the modes as --pooling would."""
        return "+".join("first" if mode == "cls" else mode for mode in self.modes)

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.default_prompt_name or "", "")

    def search_prompt(self, *, query: bool) -> str:
        """Return the prompt of queries or of documents, or else the default one, unless that is the other side's."""
        own, other = (QUERY, DOCUMENT) if query else (DOCUMENT, QUERY)
        fallback = "" if self.default_prompt_name in other else self.default_prompt
        return next(filter(None, map(self.prompts.get, own)), fallback)


def layer_widths(hidden_size: int, modes: Sequence[Mode], layers: Sequence[Layer]) -> list[int]:
    """Return the width of the pooled vector, and that after each layer."""
    widths = [hidden_size * len(modes)]
    for layer in layers:
        widths.append(layer.width or widths[-1])
    return widths
