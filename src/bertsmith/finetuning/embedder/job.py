"""An embedder's training and its evaluation, as a Job for the training loop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bertsmith.data.batching import Shuffle
from bertsmith.distributed.world import World
from bertsmith.finetuning.embedder.examples import Batch, Examples, SearchTokenizer
from bertsmith.finetuning.embedder.losses import for_similarity
from bertsmith.finetuning.job import check_finite
from bertsmith.inference.predictor import run
from bertsmith.kernels.runtime import autocast_to, send
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.options import FinetuneOptions
from bertsmith.report.terminal import only_errors
from bertsmith.results import Metrics
from bertsmith.retrieval.collection import SearchData
from bertsmith.retrieval.evaluation import Evaluation, evaluate_embedder
from bertsmith.training.job import Job, Step, TrainingState, micro_batches

# Tokens times width times layers whose activations a step keeps, about 2.5 GB. Passes beyond it run twice.
KEPT_STATES = 40_000_000
METRICS_BY_WIDTH = 3  # at most


@dataclass(frozen=True)
class Scorer:
    """Embeds and scores with a network as it now is. The processes share the work."""

    network: Classifier
    tokenizer: SearchTokenizer
    world: World
    cosine: bool
    widths: Sequence[int]  # of nested vectors, without the full one

    def embed(self, texts: list[str], query: bool) -> np.ndarray:
        return run(self.network, self.tokenizer(texts, query).tokens, check_finite, self.world.map)

    def evaluate(self, data: SearchData) -> Evaluation:
        return evaluate_embedder(self.embed, data, cosine=self.cosine, widths=self.widths)


class Validation:
    """Scores the network while it trains, and keeps the start's scores and the best evaluation."""

    def __init__(self, scorer: Scorer, data: SearchData, token_ids: np.ndarray) -> None:
        self._scorer, self._data, self.token_ids = scorer, data, token_ids
        self._latest: Evaluation | None = None
        self._best: Evaluation | None = None
        size = METRICS_BY_WIDTH * (1 + len(scorer.widths))
        self.start = torch.zeros(size, dtype=torch.float64, device=scorer.network.device)  # for checkpoints to keep

    def evaluate(self) -> Metrics:
        with only_errors():  # no progress bar within the training's
            self._latest = self._scorer.evaluate(self._data)
        return self._latest.metrics

    def score(self, metrics: Metrics) -> float:
        """Return the main metric, or its mean over the widths of nested vectors."""
        main = next(iter(metrics))
        return fmean(value for name, value in metrics.items() if name.partition("/")[0] == main)

    def score_start(self) -> float:
        metrics = self.evaluate()
        self.start[: len(metrics)] = torch.tensor(list(metrics.values()), dtype=torch.float64)
        self.keep_latest()
        return self.score(metrics)

    def keep_latest(self) -> None:
        self._best = self._latest

    def best_and_start(self) -> tuple[Evaluation, Metrics]:
        """Return the evaluation of the weights that were kept, anew if they are from before a resume."""
        best = self._best or self._scorer.evaluate(self._data)
        return best, dict(zip(best.metrics, self.start.tolist(), strict=False))


@dataclass(frozen=True)
class _Share:
    """A step's whole batch, and the texts of it that this process encodes."""

    batch: Batch
    passes: Sequence[np.ndarray]  # places in `batch.texts`
    counts: bool  # False for the dummy pass of a process without texts


def embedder_job(scorer: Scorer, examples: Examples, validation: Validation, options: FinetuneOptions) -> Job[_Share]:
    """Build the Job. Its loss is that of the whole batch, however many passes and processes encode the texts."""
    network, world, tokens, device = scorer.network, scorer.world, examples.tokens, scorer.network.device
    shuffle = Shuffle(len(examples.pairs), options.batch_size, options.seed)
    # As buffers, these reach every process, and a resumed run, which has the start model no longer.
    examples.mined = examples.mined.to(device)
    network.register_buffer("mined_negatives", examples.mined, persistent=False)
    network.register_buffer("start_metrics", validation.start, persistent=False)
    kept_tokens = 0 if options.accumulate else KEPT_STATES // (network.spec.hidden_size * len(network.spec.heads))
    start_score = -math.inf

    def step(state: TrainingState) -> Step[_Share]:
        rng, chosen = np.random.default_rng([options.seed, state.steps, 1]), shuffle.batch(state.steps)
        batch = examples.batch(chosen, rng, device)
        lengths = tokens.lengths[batch.texts]
        order = rng.permutation(len(lengths))  # so that each pass has short queries and long documents
        passes, counts = micro_batches(order, lengths, options.accumulate, world, device)
        return Step([_Share(batch, passes, counts)], len(chosen), int(lengths.sum()))

    def encode(rows: np.ndarray, _: Tensor | None = None) -> Tensor:
        return network(Packed.of(tokens.take(rows), device))

    def own_vectors(share: _Share) -> Tensor:
        """Encode in passes. The last keep their activations, and the others run again for their gradient."""
        passes = [share.batch.texts[each] for each in share.passes]
        remaining = np.cumsum([tokens.lengths[rows].sum() for rows in passes[::-1]])[::-1]
        on_device = network.encoder.embeddings.norm.weight  # tells `checkpoint` whose random state to restore
        return torch.cat(
            [
                encode(rows)
                if rows is passes[-1] or left <= kept_tokens
                else checkpoint(encode, rows, on_device, use_reentrant=False)
                for rows, left in zip(passes, remaining, strict=True)
            ]
        )

    def loss(share: _Share) -> Tensor:
        own, places = own_vectors(share), send(np.concatenate(share.passes), device)
        vectors = own.new_zeros(len(share.batch.texts), own.shape[1]).index_copy(0, places, own * share.counts)
        if world.size > 1:  # each process has the whole loss, and the gradient through its own texts
            vectors = world.sum_on_device(vectors.detach().clone()) + (vectors - vectors.detach())
        with autocast_to(torch.float32, device):
            nested = (for_similarity(vectors[:, :width], cosine=scorer.cosine) for width in (None, *scorer.widths))
            total = torch.stack(list(map(share.batch.loss, nested))).sum()
        return total - total.detach() * (1 - 1 / world.size)  # the log adds up the processes' values

    def prepare() -> None:
        nonlocal start_score
        start_score = validation.score_start()
        if options.steps != 0:
            examples.mine(scorer.embed, cosine=scorer.cosine)

    return Job(
        network=network,
        encoder=network.encoder,
        token_ids=np.concatenate([tokens.ids, validation.token_ids]),
        steps_per_epoch=shuffle.steps_per_epoch,
        step=step,
        loss=loss,
        evaluate=validation.evaluate,
        score=validation.score,
        prepare=prepare,
        score_to_match=lambda: start_score,
        when_best=validation.keep_latest,
    )
