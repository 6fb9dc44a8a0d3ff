"""The model folder: reading ours and transformers', and writing one that both can open."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from bertsmith.data.tokens import limit_length
from bertsmith.errors import InputError
from bertsmith.model.classifier import Classifier
from bertsmith.model.config import ModelConfig, read_config
from bertsmith.model.weights import read_weights
from bertsmith.options import Location, TaskName
from bertsmith.runtime.files import atomic, read_json, read_tokenizer, write_json
from bertsmith.runtime.hub import VOCABULARY_FILES, fetch_weights, locate
from bertsmith.runtime.manifest import MANIFEST, Manifest, read_manifest, write_manifest

log = logging.getLogger(__name__)

MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", MANIFEST)
LOADING_SETTINGS = ("auto_map", "is_local", "local_files_only", "name_or_path")  # of where a tokenizer came from


@dataclass(frozen=True)
class Model:
    """All that a folder holds. `manifest.labels` is empty if there is no trained head among the weights."""

    name: str
    config: ModelConfig
    weights: Mapping[str, Tensor]
    tokenizer: Tokenizer
    tokenizer_config: Mapping[str, Any]
    manifest: Manifest

    def classifier(self) -> Classifier:
        """Shares its tensors with `weights`."""
        if not self.manifest.labels:
            raise InputError(f"{self.name} has no trained head. Train it first: bertsmith finetune.")
        return Classifier(self.config.spec, len(self.manifest.labels)).assign(self.weights)

    def holding(self, network: Classifier) -> "Model":
        """The same model with the shapes and weights of `network`."""
        spec = replace(self.config.spec, heads=network.spec.heads, widths=network.spec.widths)
        weights = {name: weight.cpu() for name, weight in network.state_dict().items()}
        return replace(self, config=replace(self.config, spec=spec), weights=weights)

    def for_task(self, task: TaskName, labels: list[str], *, keep_head: bool) -> "Model":
        spec = replace(self.config.spec, per_token=task == "tagging")
        gone = () if keep_head else ("head.", "pooler.") if spec.per_token else ("head.",)
        settings = self.tokenizer_config
        if spec.per_token and isinstance(self.tokenizer.pre_tokenizer, ByteLevel):
            # Each word is trained with its space, so whoever serves the model must get that by default.
            self.tokenizer.pre_tokenizer.add_prefix_space = True
            settings = {**settings, "add_prefix_space": True}
        return replace(
            self,
            tokenizer_config=settings,
            config=replace(self.config, spec=spec, task=task, labels=labels),
            weights={name: weight for name, weight in self.weights.items() if not name.startswith(gone)},
            manifest=replace(self.manifest, task=task, labels=labels),
        )

    def save(self, folder: Path) -> None:
        stock_name = partial(self.config.family.stock_name, per_token=self.config.spec.per_token)
        weights = {stock_name(name): weight.contiguous() for name, weight in self.weights.items()}
        with atomic(folder / "model.safetensors") as file:
            save_file(weights, file, metadata={"format": "pt"})
        with atomic(folder / "tokenizer.json") as file:
            file.write_text(self.tokenizer.to_str(), encoding="utf-8")
        write_json(
            folder / "tokenizer_config.json", {**self.tokenizer_config, "model_max_length": self.manifest.max_length}
        )
        write_json(folder / "config.json", self.config.to_json())
        write_manifest(folder, self.manifest)


def open_model(location: Location, *, with_weights: bool = True) -> Model:
    name = str(location)
    folder = locate(location)
    manifest = read_manifest(folder)
    config = read_config(folder, name)  # before the weights, so that a refusal downloads nothing large
    weights: dict[str, Tensor] = {}
    if with_weights:
        fetch_weights(location, folder)
        weights, unused = read_weights(folder, config, name)
        if unused:
            log.info(f"{name}: unused weights: {', '.join(sorted({key.rpartition('.')[0] for key in unused}))}")
    tokenizer, tokenizer_config = _tokenizer(folder) if manifest else _converted_tokenizer(folder, name)
    if tokenizer.get_vocab_size() > config.spec.vocab_size:
        raise InputError(
            f"{name} has {tokenizer.get_vocab_size():,} tokens in its tokenizer but {config.spec.vocab_size:,} "
            "embeddings. Save the model with the tokenizer that it was trained with."
        )
    if not manifest:
        limit = config.spec.max_length
        length = int(min(limit, tokenizer_config["model_max_length"]))
        manifest = Manifest(task=config.task, labels=config.labels, max_length=length, length_limit=limit)
    if "head.weight" not in weights or not (config.spec.per_token or "pooler.weight" in weights):
        manifest = replace(manifest, labels=[])
    limit_length(tokenizer, manifest.max_length, pair=False)
    return Model(name, config, weights, tokenizer, tokenizer_config, manifest)


def _tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, Any]]:
    return read_tokenizer(folder), read_json(folder / "tokenizer_config.json")


def _converted_tokenizer(folder: Path, name: str) -> tuple[Tokenizer, dict[str, Any]]:
    """transformers knows the older formats, and which of a folder's settings overrule its tokenizer.json."""
    # Without these files it would not fail, but make a tokenizer that knows no words.
    if not any((folder / file).exists() for file in VOCABULARY_FILES):
        raise InputError(f"{name} has no tokenizer: expected one of {', '.join(VOCABULARY_FILES)}.")
    from transformers import AutoTokenizer

    with TemporaryDirectory() as converted:
        try:
            AutoTokenizer.from_pretrained(folder, trust_remote_code=False).save_pretrained(converted)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise InputError(f"{name} has a tokenizer that cannot be read: {error}") from error
        tokenizer, settings = _tokenizer(Path(converted))
    return tokenizer, {key: value for key, value in settings.items() if key not in LOADING_SETTINGS}
