"""`bertsmith.TextEncoder`: an encoder with a masked-language-model loss, as a torch module."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.choices import Location, Pooling
from bertsmith.data.tokens import Tokens, limit_length, tokenize
from bertsmith.errors import InputError
from bertsmith.model.embedder import pool
from bertsmith.model.io.folder import open_model
from bertsmith.model.packed import Packed
from bertsmith.pretraining.network import PretrainingNetwork
from bertsmith.pretraining.objectives.batches import LabelledRows
from bertsmith.pretraining.objectives.edits import EditedText, Masking
from bertsmith.pretraining.objectives.heads import PROJECTION_SIZE, QuickThoughtsHead
from bertsmith.pretraining.start import strip_head
from bertsmith.pretraining.vocab.vocabulary import Vocabulary


class Encoded(NamedTuple):
    loss: Tensor  # of the masked language model, the mean over the masked tokens
    embeddings: Tensor  # [texts, dimensions]


class TextEncoder(nn.Module):
    """An encoder to train inside a larger model. Masks and new weights come from torch's generator."""

    def __init__(
        self,
        model: Location,
        *,
        pooling: Pooling = "mean",
        mask_share: float = 0.15,
        max_predictions: int | None = None,
        max_length: int | None = None,
    ) -> None:
        super().__init__()
        if pooling not in get_args(Pooling):
            raise InputError(f"pooling {pooling!r} is unknown. Use one of {', '.join(get_args(Pooling))}.")
        if not 0 < mask_share <= 1 or (max_predictions is not None and max_predictions < 1):
            raise InputError("mask_share must be above 0 and at most 1, and max_predictions at least 1.")
        start = strip_head(open_model(model))
        self._model = replace(start, manifest=start.manifest.with_length(max_length))
        limit_length(start.tokenizer, self._model.manifest.max_length, pair=False)
        self._vocabulary = Vocabulary.of(start.tokenizer, start.tokenizer_config, start.name)
        self._pooling, self._masking = pooling, Masking(mask_share, max_predictions=max_predictions)
        self._network = PretrainingNetwork(start, ["mlm", *["rg"] * (pooling == "projection")], seed=_seed())
        if start.manifest.fixed_vectors:
            self._network.fix_vectors(self._vocabulary.special)
        self.dimensions = PROJECTION_SIZE if pooling == "projection" else self._network.spec.hidden_size
        self.train()

    def forward(self, texts: Sequence[str]) -> Encoded:
        """Mask the texts, and return the MLM loss and the embeddings, both from one forward pass."""
        tokens, network = self._tokens(texts), self._network
        inner = np.flatnonzero(
            (tokens.positions > 0) & (tokens.positions < (tokens.lengths - 1).repeat(tokens.lengths))
        )
        text = EditedText(tokens.ids[inner], inner, np.ones(len(inner), bool), tokens.lengths[:, None] - 2)
        self._masking.apply(text, self._vocabulary, np.random.default_rng(_seed()))
        labels = np.full(len(tokens.ids), np.nan)
        tokens.ids[inner], labels[inner] = text.ids, text.masked_ids
        rows = LabelledRows(tokens, {"mlm": labels})
        batch = rows.batch(np.arange(len(tokens)), network.device)
        states = network.encoder(batch.inputs)
        total = network.losses(states.index_select(0, batch.positions), batch)["mlm"]
        return Encoded(total / max(1, rows.count("mlm")), self._pool(states, batch.inputs))

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Embed the texts without masking them."""
        batch = Packed.of(self._tokens(texts), self._network.device)
        return self._pool(self._network.encoder(batch, first_only=self._pooling != "mean"), batch)

    def save(self, folder: Location) -> None:
        """Write a model folder for `embed`, `finetune` or `pretrain`."""
        path = Path(folder).expanduser()
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} is in use. Give a new or empty folder.")
        path.mkdir(parents=True, exist_ok=True)
        self._network.to_model(self._model).save(path)

    def _pool(self, states: Tensor, batch: Packed) -> Tensor:
        if self._pooling != "projection":
            return pool(states, batch, ["mean"]) if self._pooling == "mean" else batch.first_tokens(states)
        head = self._network.heads["rg"]
        assert isinstance(head, QuickThoughtsHead)
        return head.project(self._network.pool(batch.first_tokens(states)))

    def _tokens(self, texts: Sequence[str]) -> Tokens:
        rows = [] if isinstance(texts, str) else list(texts)
        if not rows or not all(isinstance(text, str) for text in rows):
            raise InputError(f"TextEncoder takes a list of one or more strings, not {texts!r:.80}.")
        return tokenize(self._model.tokenizer, [(text.strip(),) for text in rows])


def _seed() -> int:
    return int(torch.randint(1 << 62, ()))
