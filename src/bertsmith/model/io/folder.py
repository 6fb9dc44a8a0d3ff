"""Read model folders of bertsmith and of transformers, and write folders that both can open."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from safetensors.torch import save_file
from tokenizers import Tokenizer, pre_tokenizers
from torch import Tensor

from bertsmith.choices import Location
from bertsmith.data.tokens import limit_length
from bertsmith.errors import InputError
from bertsmith.inference.files import atomic, write_json
from bertsmith.inference.hub import HEADS_FILE, fetch_weights, locate
from bertsmith.inference.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    PACKED_VERSION,
    PLAIN_VERSION,
    Manifest,
    read_manifest,
    rerank_activation,
    write_manifest,
)
from bertsmith.model.classifier import Classifier
from bertsmith.model.embedder import Embedder
from bertsmith.model.io.compact import FLOAT_BITS, Compact
from bertsmith.model.io.config import ModelConfig, read_config
from bertsmith.model.io.families import fuse
from bertsmith.model.io.sentence_transformers import SentenceTransformerFolder, read_layer_weights, write_modules
from bertsmith.model.io.tokenizer_files import convert_tokenizer, read_saved_tokenizer, settings_to_save
from bertsmith.model.io.weights import LANGUAGE, read_weights
from bertsmith.model.rounding import linears, saved_quantizers
from bertsmith.model.spec import Spec
from bertsmith.registry import TaskName, ranks

log = logging.getLogger(__name__)

MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", MANIFEST)
HEADER_BYTES = 64  # what safetensors writes about a tensor, beside its name

T = TypeVar("T")


@dataclass(frozen=True)
class Model:
    """The contents of a model folder. `manifest.labels` is empty for an embedder, and without a trained head."""

    name: str
    config: ModelConfig
    weights: Mapping[str, Tensor]
    tokenizer: Tokenizer
    tokenizer_config: Mapping[str, Any]
    manifest: Manifest
    compact: Mapping[str, Compact] = field(default_factory=dict)  # the packed form of quantized or sparse `weights`
    heads: Mapping[str, Tensor] = field(default_factory=dict)  # the pretraining objectives' weights

    @property
    def is_plain(self) -> bool:
        """Whether all weights are stored as floats, and no activations are quantized."""
        return not self.compact and not self.config.rounding

    @property
    def has_head(self) -> bool:
        """Whether the model gives answers: those of a trained head, or an embedder's vectors."""
        return bool(self.manifest.labels or self.manifest.embedding)

    @property
    def spec(self) -> Spec:
        """The architecture, with the windows in which the model reads long rows."""
        if self.manifest.embedding:
            return Embedder(self.config.spec, self.manifest.embedding).spec
        return replace(self.config.spec, windows=self.manifest.windows, logit_scale=self.manifest.logit_scale)

    def plain(self) -> "Model":
        """Return the model with its weights stored as floats, and without quantization of activations."""
        return self if self.is_plain else replace(self, config=replace(self.config, rounding={}), compact={})

    def with_logit_scale(self, scale: float) -> "Model":
        """Return the model with its head's weights at `scale` times what training left. 1 undoes calibration."""
        if (factor := scale / self.manifest.logit_scale) == 1:
            return self
        packed = {name: each.scaled(factor) for name, each in self.compact.items() if name.startswith("head.")}
        head = {name: weight * factor for name, weight in self.weights.items() if name.startswith("head.")}
        weights = {**self.weights, **head, **{name: each.expand() for name, each in packed.items()}}
        manifest = replace(self.manifest, logit_scale=scale)
        return replace(self, weights=weights, compact={**self.compact, **packed}, manifest=manifest)

    def classifier(self) -> Classifier:
        """Build the network, which shares its tensors with `weights`. That of an embedder is an `Embedder`."""
        if not self.has_head:
            raise InputError(f"{self.name} has no trained head. Train it first: bertsmith finetune.")
        if settings := self.manifest.embedding:
            network = Embedder(self.config.spec, settings).assign(_without(self.weights, ("pooler",)))
        else:
            network = Classifier(self.spec, len(self.manifest.labels)).assign(self.weights)
        for name, linear in linears(network).items():
            linear.fake_quantizers = (self.config.rounding[name],) if name in self.config.rounding else ()
        return network

    def holding(self, network: Classifier) -> "Model":
        """Return the model with the shapes, weights and quantizers of `network`, unpacked if packed weights changed."""
        weights = {name: weight.cpu() for name, weight in network.state_dict().items()}
        rounding = {name: each for name, linear in linears(network).items() for each in saved_quantizers(linear)}
        updated = replace(
            self, config=replace(self.config.with_shapes(network.spec), rounding=rounding), weights=weights
        )
        if isinstance(network, Embedder):
            updated = replace(updated, manifest=replace(self.manifest, embedding=network.settings))
        return updated if updated._packing_matches() else replace(updated, compact={})

    def with_layers(self, layers: Sequence[int]) -> "Model":
        """Return a model whose layer i is a copy of layer `layers[i]`, from 0. The other weights are shared."""
        spec = self.config.spec
        if not layers or not all(0 <= layer < len(spec.heads) for layer in layers):
            raise InputError(
                f"Layers {list(layers)} cannot be kept: {self.name} has {len(spec.heads)}. "
                f"Name one or more from 0 to {len(spec.heads) - 1}."
            )
        if spec.norm_first and (layers[0] != 0 or 0 in layers[1:]):
            raise InputError(
                f"Layers {list(layers)} cannot be kept: in {self.name}, only the lowest layer has no norm before its "
                "attention. Name layer 0 first, and only there."
            )
        config = replace(self.config.of_layers(layers), rounding=_select_layers(self.config.rounding, layers))
        weights = {
            name: weight.clone() if name.startswith("encoder.layers.") else weight  # a layer may be named twice
            for name, weight in _select_layers(self.weights, layers).items()
        }
        return replace(self, config=config, weights=weights, compact=_select_layers(self.compact, layers))

    def for_task(self, task: TaskName, labels: list[str], *, keep_head: bool) -> "Model":
        """Return the model set up for a task and its labels, without the pretraining heads."""
        spec = replace(self.config.spec, task=task)
        dropped = () if keep_head else ("head",) if spec.has_pooler else ("head", "pooler")
        settings, positive_label = self.tokenizer_config, self.manifest.positive_label if keep_head else None
        if spec.per_token and isinstance(self.tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
            # Each word is trained with its space, so whoever serves the model must get that by default.
            self.tokenizer.pre_tokenizer.add_prefix_space = True
            settings = {**settings, "add_prefix_space": True}
        manifest = self.manifest if keep_head else self.manifest.uncalibrated()
        return replace(
            self,
            tokenizer_config=settings,
            config=replace(
                self.config, spec=spec, task=task, labels=labels, rounding=_without(self.config.rounding, dropped)
            ),
            weights=_without(self.weights, dropped),
            compact=_without(self.compact, dropped),
            heads={},
            manifest=replace(manifest, task=task, labels=labels, positive_label=positive_label, embedding=None),
        )

    def weights_bytes(self) -> int:
        """Return the size of model.safetensors, to within a few bytes for each tensor."""
        return sum(tensor.nbytes + len(name) + HEADER_BYTES for name, tensor in self._stored_tensors().items())

    def layer_storage(self) -> list[tuple[float, float]]:
        """Return each layer's mean bits for a matrix weight, and the share of those that sparse pruning kept."""
        storage = []
        for layer in range(len(self.config.spec.heads)):
            prefix = f"encoder.layers.{layer}."
            total = sum(w.numel() for name, w in self.weights.items() if name.startswith(prefix) and w.ndim == 2)
            packed = [each for name, each in self.compact.items() if name.startswith(prefix)]
            saved_bits = sum((FLOAT_BITS - each.bits) * each.shape.numel() for each in packed)
            pruned = sum(each.shape.numel() - each.stored for each in packed)
            storage.append((FLOAT_BITS - saved_bits / max(1, total), 1 - pruned / max(1, total)))
        return storage

    def save(self, folder: Path) -> None:
        """Write the weights, tokenizer, config and manifest, in the lowest format version that holds them."""
        if not self._packing_matches():
            raise RuntimeError("The weights have changed since they were packed. Only a plain() model may change.")
        with atomic(folder / "model.safetensors") as file:
            save_file(self._stored_tensors(), file, metadata={"format": "pt"})
        if self.other_heads:
            with atomic(folder / HEADS_FILE) as file:
                save_file(self.other_heads, file)
        with atomic(folder / "tokenizer.json") as file:
            file.write_text(self.tokenizer.to_str(), encoding="utf-8")
        settings = settings_to_save(
            self.tokenizer, self.tokenizer_config, uses_token_types=self.config.spec.type_vocab_size > 1
        )
        write_json(folder / "tokenizer_config.json", settings | {"model_max_length": self.manifest.max_length})
        config = self.config.to_json(packed=bool(self.compact))
        version = PLAIN_VERSION if self.is_plain else PACKED_VERSION
        if embedding := self.manifest.embedding:  # 0.1.0 has no such task
            write_modules(folder, embedding, self.weights, self.config.spec.hidden_size, self.manifest.max_length)
            config["architectures"], version = [f"{self.config.family.title}Model"], FORMAT_VERSION
        write_json(folder / "config.json", config)
        if settings["truncation_side"] == "left" or self.manifest.windows:  # 0.1.0 would cut on the right
            version = FORMAT_VERSION
        if self.manifest.joins_fields:  # 0.1.0 would read only one of them
            version = FORMAT_VERSION
        if self.manifest.has_thresholds:  # 0.1.0 would answer every row, or give other scores
            version = FORMAT_VERSION
        if ranks(self.manifest.task):  # 0.1.0 has no such task
            version = FORMAT_VERSION
        write_manifest(folder, replace(self.manifest, format_version=version))

    @property
    def other_heads(self) -> dict[str, Tensor]:
        """The pretraining heads that transformers does not know: all but the masked LM's."""
        return _without(self.heads, (LANGUAGE,))

    def _packing_matches(self) -> bool:
        return all(each.fits(self.weights.get(name)) for name, each in self.compact.items())

    def _stored_tensors(self) -> dict[str, Tensor]:
        """Return the tensors of model.safetensors, under transformers' names."""
        stock_name = partial(self.config.family.stock_name, per_token=self.config.spec.per_token)
        weights = _without(self.weights, ("head.",) if self.manifest.embedding else ())  # see `write_modules`
        stored = {stock_name(name): w.contiguous() for name, w in weights.items() if name not in self.compact}
        for name, each in self.compact.items():
            # Copies, since safetensors refuses the tensors that a repeated layer shares.
            stored |= {f"{stock_name(name)}.{part}": tensor.clone() for part, tensor in each.parts.items()}
        for name, weight in self.heads.items():  # last, so that a trained transform replaces a shared pooler
            if name.startswith(LANGUAGE):
                keys = self.config.family.language.stock_names(name.removeprefix(LANGUAGE), tied=self.config.tied)
                stored |= {key: weight.clone() for key in keys}
        return fuse(stored, self.config.family.fused)


def _without(named: Mapping[str, T], prefixes: tuple[str, ...]) -> dict[str, T]:
    return {name: each for name, each in named.items() if not name.startswith(prefixes)}


def _select_layers(named: Mapping[str, T], layers: Sequence[int]) -> dict[str, T]:
    """Keep the entries of these layers, renumbered from 0, and all that belong to no layer."""
    return _without(named, ("encoder.layers.",)) | {
        name.replace(f".{old}.", f".{new}."): each
        for new, old in enumerate(layers)
        for name, each in named.items()
        if name.startswith(f"encoder.layers.{old}.")
    }


def open_model(location: Location, *, with_weights: bool = True) -> Model:
    """Open a folder or a Hub name. Of a folder with a student, this gives the encoder."""
    name = str(location)
    folder = locate(location)
    manifest = read_manifest(folder)
    config = read_config(folder, name)  # before the weights, so that a refusal downloads nothing large
    weights: dict[str, Tensor] = {}
    compact: dict[str, Compact] = {}
    heads: dict[str, Tensor] = {}
    if with_weights:
        fetch_weights(location, folder)
        weights, compact, heads, unused = read_weights(folder, config, name)
        if manifest and manifest.embedding:
            weights |= read_layer_weights(location, folder, manifest.embedding, config.spec.hidden_size)
        if unused:
            log.info(f"{name}: unused weights: {', '.join(sorted({key.rpartition('.')[0] for key in unused}))}")
    tokenizer, tokenizer_config = (
        read_saved_tokenizer(folder)
        if manifest
        else convert_tokenizer(folder, name, uses_token_types=config.spec.type_vocab_size > 1)
    )
    if tokenizer.get_vocab_size() > config.spec.vocab_size:
        raise InputError(
            f"{name} has {tokenizer.get_vocab_size():,} tokens in its tokenizer but {config.spec.vocab_size:,} "
            "embeddings. Save the model with the tokenizer that it was trained with."
        )
    if not manifest:
        limit = config.spec.max_length
        length = int(min(limit, tokenizer_config["model_max_length"]))
        manifest = Manifest(task=config.task, labels=config.labels, max_length=length, length_limit=limit)
        # In config.json it is handed on to every folder that is saved, and CrossEncoder looks there too.
        if len(config.labels) == 1 and (activation := SentenceTransformerFolder(location, folder).rerank_activation):
            config = replace(config, stock={**config.stock, "sentence_transformers": {"activation_fn": activation}})
    manifest = replace(manifest.of_encoder(), rerank_activation=rerank_activation(config.stock))
    if "head.weight" not in weights or (config.spec.has_pooler and "pooler.weight" not in weights):
        manifest = replace(manifest, labels=[])
    limit_length(tokenizer, manifest.truncation, pair=False)
    return Model(name, config, weights, tokenizer, tokenizer_config, manifest, compact, heads)
