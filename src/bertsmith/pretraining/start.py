"""The model that pretraining starts from, and the settings that it gets by default."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from bertsmith.finetuning.start import SIGN_RATE_SHARE
from bertsmith.inference.manifest import Manifest
from bertsmith.model.io.config import ModelConfig
from bertsmith.model.io.families import FAMILIES
from bertsmith.model.io.folder import Model
from bertsmith.model.io.weights import LANGUAGE
from bertsmith.options import PretrainOptions, Size
from bertsmith.pretraining.network import PretrainingNetwork
from bertsmith.training.updates import full_name
from bertsmith.training.weights import WORDS

HEAD_SIZE = 64
BASE_SPREAD = 0.02  # BERT's, of new weights. In a narrow model it would let little of the input through.
POSITIONS = 512
LENGTH = 128
ADAPTING_EPOCHS, NEW_EPOCHS = 3, 10


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden_size: int
    heads: int
    width: int
    vocab_size: int  # of a tokenizer that is trained for it


# As in Turc et al. 2019. A small model's step goes mostly to its decoder, so it gets fewer pieces.
SHAPES: dict[Size, Shape] = {
    "tiny": Shape(2, 128, 2, 512, 8_192),
    "mini": Shape(4, 256, 4, 1024, 16_384),
    "small": Shape(4, 512, 8, 2048, 30_522),
    "medium": Shape(8, 512, 8, 2048, 30_522),
    "base": Shape(12, 768, 12, 3072, 30_522),
    "notes": Shape(6, 50, 12, 200, 30_522),
}
NOTES_OPTIONS = {"max_length": 325, "max_predictions": 10, "batch_size": 150}


def headless(model: Model) -> Model:
    """Without what belongs to a task, or to packed weights."""
    own = model.manifest
    manifest = Manifest(
        labels=[], max_length=own.max_length, length_limit=own.length_limit, fixed_vectors=own.fixed_vectors
    )
    return replace(model.plain().for_task("classification", [], keep_head=False), manifest=manifest, heads=model.heads)


def new_model(
    size: Size, tokenizer: Tokenizer, settings: Mapping[str, Any], vectors: np.ndarray | None, length: int, seed: int
) -> Model:
    """Its only weights are the vectors, if any. Where those are narrower or wider than its layers, it is an ELECTRA."""
    from transformers import AutoConfig

    shape, width = SHAPES[size], None if vectors is None else vectors.shape[1]
    hidden = (width or shape.hidden_size) if size == "notes" else shape.hidden_size
    family, extra = ("bert", {}) if width in (None, hidden) else ("electra", {"embedding_size": width})
    stock = AutoConfig.for_model(
        family,
        vocab_size=max(tokenizer.get_vocab().values()) + 1,
        hidden_size=hidden,
        num_hidden_layers=shape.layers,
        # Heads that do not divide the width among them are no stock shape, and are recorded as our own.
        num_attention_heads=shape.heads if shape.heads * HEAD_SIZE == hidden else 1,
        intermediate_size=shape.width,
        max_position_embeddings=max(POSITIONS, length),
        pad_token_id=tokenizer.token_to_id(str(settings.get("pad_token"))) or 0,
        initializer_range=round(BASE_SPREAD * (SHAPES["base"].hidden_size / hidden) ** 0.5, 3),
        tie_word_embeddings=size != "notes" and vectors is None,
        **extra,
    ).to_dict()
    spec = replace(FAMILIES[family].spec(stock), heads=(shape.heads,) * shape.layers, head_size=HEAD_SIZE)
    weights = {} if vectors is None else _embeddings(vectors, spec.positions, seed)
    manifest = Manifest(labels=[], max_length=length, length_limit=spec.max_length)
    return Model(
        f"a new {size} model", ModelConfig(stock, spec, "classification", []), weights, tokenizer, settings, manifest
    )


def _embeddings(vectors: np.ndarray, positions: int, seed: int) -> dict[str, torch.Tensor]:
    """What is added to the vectors, or stands among them, starts at their scale."""
    rng, missing = np.random.default_rng(seed), np.isnan(vectors[:, 0])
    table, spread = vectors.copy(), vectors[~missing].std()
    table[missing] = rng.normal(0, spread, table[missing].shape)
    places = rng.normal(0, spread / 2, (positions, table.shape[1])).astype(np.float32)
    return {WORDS: torch.from_numpy(table), "encoder.embeddings.positions.weight": torch.from_numpy(places)}


@torch.no_grad()
def start_from_frequencies(network: PretrainingNetwork, counts: np.ndarray) -> None:
    """A new decoder would spend its first steps on learning how common each piece is, and disturb the encoder."""
    if network.language and f"{LANGUAGE}bias" in network.new:
        smoothed = np.pad(counts, (0, len(network.language.bias) - len(counts))) + 0.5
        network.language.bias.copy_(torch.from_numpy(np.log(smoothed / smoothed.mean())))


def default_lr(model: Model, options: PretrainOptions) -> float:
    """Wider models need lower rates, and so do those whose heads are far wider than their states."""
    share = SIGN_RATE_SHARE if full_name(options.exchange) == "signsgd" else 1
    spec = model.config.spec
    hidden = max(spec.hidden_size, max(spec.heads) * spec.head_size // 3, SHAPES["tiny"].hidden_size)
    return share * (2e-3 * (128 / hidden) ** 1.25 if options.size else min(2e-4, 1e-4 * 384 / hidden))
