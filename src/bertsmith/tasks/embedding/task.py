"""A vector for each text. The model's logits are that vector, and a labelled example is a pair with a score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, Self

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.examples import Examples, Text
from bertsmith.data.tokens import locate_rows, tokenize
from bertsmith.errors import InputError
from bertsmith.report.scores.findings import Mistake, Values
from bertsmith.results import Metrics
from bertsmith.tasks.base import Dataset, Task
from bertsmith.tasks.embedding.settings import EmbeddingSettings
from bertsmith.tasks.regression.task import Regression

SIMILARITY = Regression(())  # scores the pairs' cosines


@dataclass(frozen=True)
class Embedding(Task):
    name = "embedding"
    architecture = "ForFeatureExtraction"  # transformers has no such class, so no config.json implies this task
    metric = "pearson"
    has_classes = counts_answers = False

    prompt: str = ""  # goes before each text
    include_prompt: bool = True

    @classmethod
    def of(cls, settings: EmbeddingSettings, prompt: str | None = None) -> Self:
        """Return the task of a model, with this prompt or else its default one."""
        prompt = settings.default_prompt if prompt is None else prompt
        return cls((), prompt=prompt, include_prompt=settings.include_prompt)

    @classmethod
    def new_labels(cls, examples: Examples) -> NoReturn:
        raise InputError("An embedding model cannot be fine-tuned for its vectors. Leave out --task embedding.")

    def unlabelled(self, tokenizer: Tokenizer, texts: Sequence[Text], source: str | None = None) -> Dataset:
        prompt_length = self._count_prompt_tokens(tokenizer)
        prompted = [(self.prompt + first, *second) for first, *second in texts] if self.prompt else texts
        data = super().unlabelled(tokenizer, prompted, source)
        if self.include_prompt:
            return data
        return replace(data, tokens=replace(data.tokens, prompt_lengths=np.full(len(texts), prompt_length)))

    def _count_prompt_tokens(self, tokenizer: Tokenizer) -> int:
        """Count the tokens before a row's own text, as sentence-transformers does: with [CLS], if there is a prompt."""
        if not self.prompt:
            return 0
        with locate_rows(lambda _: "The prompt"):
            ids = tokenize(tokenizer, [(self.prompt,)]).ids
        if tokenizer.truncation and len(ids) >= (limit := tokenizer.truncation["max_length"]):
            raise InputError(f"The prompt leaves no room for text in {limit} tokens. Raise --max-length.")
        last = tokenizer.get_added_tokens_decoder().get(int(ids[-1]))
        return len(ids) - bool(last and last.special)

    def encode(self, tokenizer: Tokenizer, examples: Examples) -> Dataset:
        """Tokenize examples. A scored pair becomes two rows, one after the other, which both have its score."""
        if examples.labels is None:
            return super().encode(tokenizer, examples)
        if len(examples.columns.text) != 2:
            raise InputError(
                f"{examples.source} has one text a row, and an embedding model is scored on pairs with a similarity. "
                "Give --text twice."
            )
        with locate_rows(lambda row: examples.place(row // 2)):
            data = self.unlabelled(tokenizer, [(text,) for pair in examples.texts for text in pair], examples.source)
        return replace(data, example_ids=data.example_ids // 2, targets=self.targets(examples)[0])

    def targets(self, examples: Examples) -> tuple[np.ndarray, Sequence[str]]:
        return np.array(examples.labels).repeat(2), ()

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def decode(self, logits: np.ndarray, data: Dataset, texts: Sequence[Text]) -> NoReturn:
        raise InputError(
            "This model gives vectors, and has no trained head to predict with. For its vectors, use embed. "
            "For labels, train it first: bertsmith finetune."
        )

    def all_metrics(self, decisions: np.ndarray, data: Dataset) -> Metrics:
        metrics = SIMILARITY.all_metrics(*_by_pair(decisions, data))
        return {name: metrics[name] for name in ("pearson", "spearman")}  # a cosine is not in the scores' unit

    def breakdown(self, predictions: np.ndarray, data: Dataset) -> Values:
        cosines, pairs = _by_pair(predictions, data)
        return Values(pairs.truth, cosines)

    def mistakes(self, predictions: np.ndarray, data: Dataset, texts: Mapping[int, Text]) -> list[Mistake]:
        """Return the pairs that are furthest from the line that best turns cosines into scores."""
        cosines, pairs = _by_pair(predictions, data)
        inputs = np.stack([cosines, np.ones_like(cosines)], 1)
        return SIMILARITY.mistakes(inputs @ np.linalg.lstsq(inputs, pairs.truth[:, None])[0], pairs, texts)

    def tallies(self, decisions: np.ndarray, data: Dataset) -> np.ndarray:
        return SIMILARITY.tallies(*_by_pair(decisions, data))

    score = staticmethod(Regression.score)


def normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale each vector to length 1. One of zeros stays so."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _by_pair(vectors: np.ndarray, data: Dataset) -> tuple[np.ndarray, Dataset]:
    """Return each pair's cosine, and the data with one row for each pair."""
    unit = normalize(vectors.astype(float))
    return (unit[0::2] * unit[1::2]).sum(1), data.take(np.arange(0, len(vectors), 2))


TASK = Embedding
