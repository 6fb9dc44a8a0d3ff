"""What an embedder's student learns from, and how it starts.

It is for queries: it trains on those that there are, and on excerpts of the documents that are as long.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from bertsmith.compression.embedding.inputs import tokenize_side
from bertsmith.compression.embedding.scoring import SearchDatasets, search_set
from bertsmith.compression.embedding.texts import LONGEST_QUERY, excerpts
from bertsmith.compression.recipe.schema import StudentRecipe
from bertsmith.compression.setup import ModelInputs
from bertsmith.compression.student.data import BLOCK_TOKENS, StudentData, frame
from bertsmith.compression.student.plan import TimeLimit
from bertsmith.data.tokens import Tokens
from bertsmith.inference.manifest import StudentSpec
from bertsmith.inference.predictor import Runnable
from bertsmith.model.student import Student
from bertsmith.options import CompressOptions

STEP_ROWS = 192
MOST_TAUGHT_TOKENS = 500_000
EXCERPT_TOKENS = 100_000, 1_000_000  # the least and the most by default; between them, twice as many as the text has
EPOCHS, STEPS = 4, (300, 1200)
MOST_TIME_FACTOR = 5  # how much more than usual --minutes can buy
STEP_SECONDS = 0.2
# A token of this frequency starts with half the weight of a rare one (Arora et al. 2017).
COMMON = 1e-3
BAG_SCALE, HEAD_SCALE = (
    0.5,
    3.0,
)  # a mean of token vectors is shorter than a text's vector, and the head makes up for it


class QueryData(StudentData):
    def __init__(self, teacher: ModelInputs, labeller: Runnable, seed: int) -> None:
        super().__init__(teacher, labeller, seed)
        assert isinstance(teacher.datasets, SearchDatasets)
        documents, self._queries = teacher.datasets.training_texts
        self._texts, self._all = [*documents, *self._queries], self.real
        is_short = np.ones(len(self.real), bool)  # the documents come first
        is_short[: len(documents)] = [len(text) <= LONGEST_QUERY for text in documents]
        self.real = self.real.take(np.flatnonzero(is_short))

    def plan(self, options: CompressOptions, limit: TimeLimit | None) -> StudentRecipe:
        """Size the training by the text. Under --minutes, the teacher and the steps get half of the time each."""
        taught = min(MOST_TAUGHT_TOKENS, len(self.real.ids))
        edited = int(np.clip(2 * len(self._all.ids), *EXCERPT_TOKENS))
        steps = int(np.clip(EPOCHS * (taught + edited) / self.real.lengths.mean() / STEP_ROWS, *STEPS))
        if limit:
            tokens = int(limit.seconds / 2 * limit.teacher_tokens_per_second) - 3 * len(self.vectors.ids)  # the start
            taught = min(taught, tokens // 2)
            edited = min(MOST_TIME_FACTOR * edited, tokens - taught)
            steps = min(MOST_TIME_FACTOR * steps, int(limit.seconds / 2 / limit.step_seconds))
        given = math.ceil(options.epochs * len(self._all) / STEP_ROWS) if options.epochs else options.steps
        return StudentRecipe(
            taught_tokens=max(1, taught), edited_tokens=max(1, edited), steps=given or max(1, steps), dropout=0.0
        )

    def rows_per_step(self, real: int, edited: int) -> tuple[int, int]:
        """Divide a step so that a real row comes about twice as often as an excerpt."""
        own = max(1, min(STEP_ROWS // 2, round(2 * STEP_ROWS * real / (real + edited))))
        return own, STEP_ROWS - own

    def shape(self, spec: StudentSpec) -> StudentSpec:
        vectors = search_set(self._teacher.datasets.validation).original
        normalize = bool(np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-3))
        return replace(spec, bag=vectors.shape[1], normalize=normalize)

    @torch.no_grad()
    def initialize(self, student: Student) -> None:
        """Start as a static model: a weighted mean of the teacher's vector for each token alone."""
        assert student.bag
        ids, (opening, closing) = self.vectors.ids, frame(self._all)
        rows = np.column_stack([np.tile(opening, (len(ids), 1)), ids, np.tile(closing, (len(ids), 1))]).astype(np.int32)
        blocks = [
            Tokens(part.ravel(), np.zeros(part.size, np.int8), np.full(len(part), rows.shape[1]))
            for part in np.array_split(rows, math.ceil(rows.size / BLOCK_TOKENS))
        ]
        vectors = np.concatenate(self._label("tokens of its vocabulary", blocks))
        vectors -= vectors.mean(0)
        frequencies = np.bincount(self._all.ids, minlength=ids.max() + 1)[ids] / len(self._all.ids)
        weights = COMMON / (COMMON + frequencies)
        student.bag.weight.copy_(torch.from_numpy(BAG_SCALE * weights[:, None] * vectors / max(vectors.std(), 1e-12)))
        student.head.weight.zero_()[:, -student.outputs :] = HEAD_SCALE * torch.eye(student.outputs)

    def _new_block(self, rng: np.random.Generator) -> Tokens:
        """Make excerpts of `BLOCK_TOKENS` tokens in all, however many characters the tokenizer takes for one."""
        made = None
        while made is None or len(made.ids) < BLOCK_TOKENS:
            texts = excerpts(self._texts, self._queries, BLOCK_TOKENS // 2, rng)
            more = tokenize_side(self._teacher.model, texts, query=True)
            made = made.followed_by(more) if made else more
        return made
