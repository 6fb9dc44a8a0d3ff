"""A vector for each text. The model's logits are that vector, which `retrieval` scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.examples import Text
from bertsmith.data.tokens import locate_rows, tokenize
from bertsmith.errors import InputError
from bertsmith.tasks.base import Dataset, Task
from bertsmith.tasks.embedding.settings import EmbeddingSettings


def _refuse_labels(*_: object, **__: object) -> NoReturn:
    raise InputError("An embedding model has no labels, and this command needs them. Leave out --task embedding.")


_NO_LABELS: Any = staticmethod(_refuse_labels)  # of any signature: compression's subclass has some of these methods


@dataclass(frozen=True)
class Embedding(Task):
    name = "embedding"
    architecture = "ForFeatureExtraction"  # transformers has no such class, so no config.json implies this task
    metric = "ndcg@10"
    has_classes = counts_answers = False

    prompt: str = ""  # goes before each text
    include_prompt: bool = True

    @classmethod
    def of(cls, settings: EmbeddingSettings, prompt: str | None = None) -> Self:
        """Return the task of a model, with this prompt or else its default one."""
        prompt = settings.default_prompt if prompt is None else prompt
        return cls((), prompt=prompt, include_prompt=settings.include_prompt)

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

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def decode(self, logits: np.ndarray, data: Dataset, texts: Sequence[Text]) -> NoReturn:
        raise InputError(
            "This model gives vectors, and has no trained head to predict with. For its vectors, use embed. "
            "For labels, train it first: bertsmith finetune."
        )

    new_labels = targets = all_metrics = breakdown = mistakes = tallies = score = _NO_LABELS


def normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale each vector to length 1. One of zeros stays so."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


TASK = Embedding
