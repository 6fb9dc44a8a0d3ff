"""The model that pretraining starts from, and its default hyperparameters."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from bertsmith.choices import Size
from bertsmith.finetuning.start import lr_factor
from bertsmith.inference.manifest import Manifest
from bertsmith.model.io.config import ModelConfig
from bertsmith.model.io.families import FAMILIES
from bertsmith.model.io.folder import Model
from bertsmith.model.io.weights import LANGUAGE
from bertsmith.options import PretrainOptions
from bertsmith.pretraining.network import POSITION_EMBEDDINGS, PretrainingNetwork
from bertsmith.registry import DEFAULT_TASK
from bertsmith.training.weights import WORDS

HEAD_SIZE = 64
BASE_STD = 0.02  # BERT's initializer range. A narrower model needs a larger one, or little of its input gets through.
MIN_POSITIONS = 512
LENGTH = 128
ADAPTING_EPOCHS, NEW_EPOCHS = 3, 10


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden_size: int
    heads: int
    width: int
    vocab_size: int  # of a tokenizer that is trained for it


# As in Turc et al. 2019. A small model's step goes mostly to its decoder, so it gets fewer pieces.
ARCHITECTURES: dict[Size, Architecture] = {
    "tiny": Architecture(2, 128, 2, 512, 8_192),
    "mini": Architecture(4, 256, 4, 1024, 16_384),
    "small": Architecture(4, 512, 8, 2048, 30_522),
    "medium": Architecture(8, 512, 8, 2048, 30_522),
    "base": Architecture(12, 768, 12, 3072, 30_522),
    "notes": Architecture(6, 50, 12, 200, 30_522),
}
NOTES_OPTIONS = {"max_length": 325, "max_predictions": 10, "batch_size": 150}


def strip_head(model: Model) -> Model:
    """Drop a model's task head and labels, and unpack its weights."""
    old = model.manifest
    manifest = Manifest(
        labels=[], max_length=old.max_length, length_limit=old.length_limit, fixed_vectors=old.fixed_vectors
    )
    return replace(model.plain().for_task(DEFAULT_TASK, [], keep_head=False), manifest=manifest, heads=model.heads)


def new_model(
    size: Size, tokenizer: Tokenizer, settings: Mapping[str, Any], vectors: np.ndarray | None, length: int, seed: int
) -> Model:
    """Create an untrained model, whose only weights are the vectors. It is an ELECTRA if their width differs."""
    from transformers import AutoConfig

    shape, width = ARCHITECTURES[size], None if vectors is None else vectors.shape[1]
    hidden = (width or shape.hidden_size) if size == "notes" else shape.hidden_size
    family, extra = ("bert", {}) if width in (None, hidden) else ("electra", {"embedding_size": width})
    stock = AutoConfig.for_model(
        family,
        vocab_size=max(tokenizer.get_vocab().values()) + 1,
        hidden_size=hidden,
        num_hidden_layers=shape.layers,
        # Heads that do not divide the width among them are no stock shape, and are recorded in the spec.
        num_attention_heads=shape.heads if shape.heads * HEAD_SIZE == hidden else 1,
        intermediate_size=shape.width,
        max_position_embeddings=max(MIN_POSITIONS, length),
        pad_token_id=tokenizer.token_to_id(str(settings.get("pad_token"))) or 0,
        initializer_range=round(BASE_STD * (ARCHITECTURES["base"].hidden_size / hidden) ** 0.5, 3),
        tie_word_embeddings=size != "notes" and vectors is None,
        **extra,
    ).to_dict()
    spec = replace(FAMILIES[family].spec(stock), heads=(shape.heads,) * shape.layers, head_size=HEAD_SIZE)
    weights = {} if vectors is None else _embeddings(vectors, spec.positions, seed)
    manifest = Manifest(labels=[], max_length=length, length_limit=spec.max_length)
    return Model(
        f"a new {size} model", ModelConfig(stock, spec, DEFAULT_TASK, []), weights, tokenizer, settings, manifest
    )


def _embeddings(vectors: np.ndarray, positions: int, seed: int) -> dict[str, torch.Tensor]:
    """Build the word and position embeddings from the vectors. Random values are drawn at the vectors' scale."""
    rng, missing = np.random.default_rng(seed), np.isnan(vectors[:, 0])
    table, std = vectors.copy(), vectors[~missing].std()
    table[missing] = rng.normal(0, std, table[missing].shape)
    position_table = rng.normal(0, std / 2, (positions, table.shape[1])).astype(np.float32)
    return {WORDS: torch.from_numpy(table), POSITION_EMBEDDINGS: torch.from_numpy(position_table)}


@torch.no_grad()
def start_from_frequencies(network: PretrainingNetwork, counts: np.ndarray) -> None:
    """Set a new decoder's bias to the log frequencies. Learning those first would disturb the encoder."""
    if network.language and f"{LANGUAGE}bias" in network.new:
        smoothed = np.pad(counts, (0, len(network.language.bias) - len(counts))) + 0.5
        network.language.bias.copy_(torch.from_numpy(np.log(smoothed / smoothed.mean())))


def default_lr(model: Model, options: PretrainOptions) -> float:
    """Choose a peak learning rate: lower for wider models, and where attention is far wider than the states."""
    spec = model.config.spec
    hidden = max(spec.hidden_size, max(spec.heads) * spec.head_size // 3, ARCHITECTURES["tiny"].hidden_size)
    lr = 2e-3 * (128 / hidden) ** 1.25 if options.size else min(2e-4, 1e-4 * 384 / hidden)
    return lr_factor(options.exchange) * lr
