"""The encoder with the heads of the pretraining objectives, loaded from a model and saved back into one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.errors import InputError
from bertsmith.finetuning.start import init_weight, unfreeze, with_dropout
from bertsmith.inference.hub import HEADS_FILE
from bertsmith.model.encoder import ACTIVATIONS, Encoder, Linear
from bertsmith.model.io.folder import Model
from bertsmith.model.io.weights import LANGUAGE
from bertsmith.pretraining.objectives.batches import Batch
from bertsmith.pretraining.objectives.heads import SharedLayers
from bertsmith.pretraining.objectives.registry import OBJECTIVES
from bertsmith.registry import DEFAULT_TASK
from bertsmith.training.weights import WORDS

POSITION_EMBEDDINGS = "encoder.embeddings.positions.weight"
TASK_VECTORS = "task_vectors"


class FixedVectors(nn.Module):
    """Word embeddings that are frozen, except for the rows of the special tokens."""

    table: Tensor
    rows: Tensor
    slots: Tensor

    def __init__(self, table: Tensor, special: np.ndarray) -> None:
        super().__init__()
        rows = torch.from_numpy(special)
        self.learned = nn.Parameter(table[rows])
        self.register_buffer("table", table)
        self.register_buffer("rows", rows)
        self.register_buffer("slots", torch.full((len(table),), -1).index_copy(0, rows, torch.arange(len(rows))))

    def forward(self, ids: Tensor) -> Tensor:
        slots = self.slots[ids]
        learned = nn.functional.embedding(slots.clamp(min=0), self.learned)
        return torch.where(slots[:, None] >= 0, learned, self.table[ids])

    @property
    def weight(self) -> Tensor:
        return self.table.index_copy(0, self.rows, self.learned)


class PretrainingNetwork(nn.Module):
    """An encoder, a head for each objective, and optionally `tasks` task embeddings.

    Weights that the model lacks are initialized at random, and `new` names them.
    """

    def __init__(
        self, model: Model, objectives: Sequence[str], *, seed: int = 0, dropout: float | None = None, tasks: int = 0
    ) -> None:
        super().__init__()
        self.spec = spec = replace(with_dropout(model.config.spec, dropout), task=DEFAULT_TASK)
        with torch.device("meta"):
            self.encoder = Encoder(spec)
            heads = {name: OBJECTIVES[name].head(spec) for name in objectives}
            self.heads = nn.ModuleDict(heads)
            pools = any(head.pools for head in heads.values())
            self.pooler = Linear(spec.hidden_size, spec.hidden_size) if pools else None
            self.language = model.config.language_head() if any(head.decodes for head in heads.values()) else None
        stored, shapes = {**model.weights, **model.heads}, self.state_dict()
        if wrong := [name for name in shapes if name in stored and stored[name].shape != shapes[name].shape]:
            raise InputError(f"{model.name}: {wrong[0]} in {HEADS_FILE} belongs to another model. Remove that file.")
        self.new = [name for name in shapes if name not in stored]
        generator, std = torch.Generator().manual_seed(seed), model.config.stock["initializer_range"]
        for name in self.new:
            stored[name] = init_weight(name, shapes[name].shape, std, generator)
            if name.endswith("attention.output.weight"):  # or wide attention would swamp the residual
                stored[name] *= (spec.hidden_size / shapes[name].shape[1]) ** 0.5
        self.load_state_dict({name: stored[name] for name in shapes}, assign=True)
        self.task_vectors = nn.Parameter(torch.zeros(tasks, spec.embedding_size)) if tasks else None
        unfreeze(self)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.encoder.embeddings.norm.weight.device

    def fix_vectors(self, special: np.ndarray) -> None:
        self.encoder.embeddings.words = FixedVectors(self._words.detach(), special)

    def pool(self, first_states: Tensor) -> Tensor:
        assert self.pooler
        return ACTIVATIONS[self.spec.pooler_activation](self.pooler(first_states))

    def states(self, batch: Batch, task_shares: Tensor | None = None, *, recompute: bool = False) -> Tensor:
        """Encode a batch, and return the states that the heads read, [positions, hidden].

        `task_shares` [tasks] weights the task embeddings. Without it they count alike, as they do in the saved model.
        """
        offset, vectors = None, self.task_vectors
        if vectors is not None:
            offset = vectors.mean(0) if task_shares is None else (task_shares[:, None] * vectors).sum(0)
        hidden = self.encoder.embeddings(batch.inputs, offset)
        return self.encoder.states_at(hidden, batch.inputs, batch.positions, recompute=recompute)

    def losses(self, states: Tensor, batch: Batch, temperature: float = 1.0) -> dict[str, Tensor]:
        """Return each objective's loss, summed over its labels."""
        transform, decoder = None, None
        if language := self.language:
            transform = language.transform
            decoder = self._words if language.decoder is None else language.decoder, language.bias
        shared = SharedLayers(self.pool, transform, decoder, temperature)
        return {
            name: self.heads[name](nn.functional.embedding(reads, states), batch.labels[name], shared)
            for name, reads in batch.reads.items()
        }

    @torch.no_grad()
    def to_model(self, model: Model) -> Model:
        """Return `model` with these weights. Its other heads no longer fit the encoder and go, except the MLM head."""
        trained = {name: each for name, each in self.state_dict().items() if ".embeddings.words." not in name}
        trained[WORDS] = self._words.detach()
        if self.task_vectors is not None:
            # Added to every word, it shifts all logits of a tied decoder alike, which changes no probability.
            table = POSITION_EMBEDDINGS if POSITION_EMBEDDINGS in trained else WORDS
            trained[table] = trained[table] + trained.pop(TASK_VECTORS).mean(0)
        trained = {name: each.to("cpu").contiguous() for name, each in trained.items()}
        # A shared pooler's place in the file is the language head's, so this one goes with the other heads.
        stock = ("encoder.",) if self.spec.shared_pooler else ("encoder.", "pooler.")
        weights = {name: each for name, each in trained.items() if name.startswith(stock)}
        heads = {name: each for name, each in model.heads.items() if name.startswith(LANGUAGE)}
        heads |= {name: each for name, each in trained.items() if name not in weights}
        return replace(model, weights={**model.weights, **weights}, heads=heads)

    @property
    def _words(self) -> Tensor:
        weight = self.encoder.embeddings.words.weight
        assert isinstance(weight, Tensor)
        return weight
