"""Entities in a sentence. A target is the index of a word's tag."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.examples import Examples, Text, Words
from bertsmith.data.labels import class_names, fits, integers, label_ids, matches
from bertsmith.data.tags import Span, parsed, spans, tags_of
from bertsmith.data.windows import tokenize_words
from bertsmith.data.words import split_words
from bertsmith.errors import InputError
from bertsmith.report.findings import Choices, Mistake
from bertsmith.results import EntitiesPrediction, Entity, Metrics
from bertsmith.scoring.entities import confusions, entity_counts, entity_metrics
from bertsmith.scoring.task import Labelled, OneOfMany, f1, probabilities, where, worst


class Tagging(OneOfMany):
    name = "tagging"
    metric = "f1"
    per_token = True

    @classmethod
    def classes_in(cls, label: Sequence[str]) -> Iterable[str]:
        return (kind for kind, _, _ in spans(label))

    @classmethod
    def new_labels(cls, examples: Examples) -> list[str]:
        if _numbered(examples):
            raise InputError(f"{where(examples)} has numbers for tags. Name them with --classes FILE, a tag a line.")
        if not (found := cls.classes(examples)):
            raise InputError(f"{where(examples)} has no entities. Add some, or check --label.")
        return ["O", *(f"{prefix}-{kind}" for kind in class_names(found, where(examples), least=1) for prefix in "BI")]

    @property
    def _types(self) -> list[str]:
        return sorted({kind for prefix, kind in map(parsed, self.labels) if prefix != "O"})

    def fits(self, examples: Examples) -> bool:
        """A model that never learnt to begin some type with B is no start for targets that do."""
        tags = set(map(parsed, self.labels))
        complete = parsed("O") in tags and all((prefix, kind) in tags for kind in self._types for prefix in "BI")
        return complete and not _numbered(examples) and fits(self.classes(examples), self._types)

    def matches(self, examples: Examples) -> bool:
        return _numbered(examples) or matches(self.classes(examples), self._types)

    def unlabelled(self, tokenizer: Tokenizer, texts: Sequence[Text], source: str | None = None) -> Labelled:
        def words(text: Text) -> Sequence[str]:
            return text if isinstance(text, Words) else [text[0][start:end] for start, end in self._located(text)[1]]

        return Labelled(*tokenize_words(tokenizer, list(map(words, texts))), None)

    def _located(self, text: Text) -> tuple[str, Sequence[tuple[int, int]]]:
        """The sentence as one string, and where its words lie in it."""
        if not isinstance(text, Words):
            return text[0], split_words(text[0], by_character=self.by_character)
        gap = "" if self.by_character else " "
        starts = accumulate((len(word + gap) for word in text), initial=0)
        return gap.join(text), [(start, start + len(word)) for start, word in zip(starts, text, strict=False)]

    def targets(self, examples: Examples) -> tuple[np.ndarray, Sequence[str]]:
        """The file's entities, whatever its scheme, written again in the model's."""
        labels = examples.labels or []
        if _numbered(examples):
            positions = label_ids(list(chain(*labels)), self.labels, examples.source)
            labels = [[self.labels[positions[tag]] for tag in tags] for tags in labels]
        entities, types = list(map(spans, labels)), self._types
        ids = label_ids([kind for found in entities for kind, _, _ in found], types, examples.source)
        kinds = {kind: types[index] if index < len(types) else kind for kind, index in ids.items()}

        names, indices = list(self.labels), {parsed(tag): index for index, tag in enumerate(self.labels)}
        has_ends = all((prefix, kind) in indices for kind in types for prefix in "ES")
        targets = []
        for found, tags in zip(entities, labels, strict=True):
            for tag in tags_of([(kinds[kind], start, end) for kind, start, end in found], len(tags), ends=has_ends):
                targets.append(indices.setdefault(parsed(tag), len(names)))
                if targets[-1] == len(names):
                    names.append(tag)
        return np.array(targets), names

    def predictions(self, logits: np.ndarray, data: Labelled, texts: Sequence[Text]) -> list[EntitiesPrediction]:
        def answer(text: Text, found: Sequence[Span], scores: np.ndarray) -> EntitiesPrediction:
            whole, places = self._located(text) if found else ("", ())
            entities = []
            for kind, first, after in found:
                start, end = places[first][0], places[after - 1][1]
                entities.append(Entity(kind, start, end, whole[start:end], float(scores[first:after].mean())))
            return EntitiesPrediction(entities)

        scores = data.by_example(probabilities(logits).max(1))
        return list(map(answer, texts, _entities(self.decide(logits), self.labels, data), scores))

    def all_metrics(self, decisions: np.ndarray, data: Labelled) -> Metrics:
        return entity_metrics(*self._both(decisions, data))

    def breakdown(self, condensed: np.ndarray, data: Labelled) -> Choices:
        wanted, found = self._both(self.decisions(condensed), data)
        scores: list[float] = []
        right: list[bool] = []
        for gold, given, words in zip(wanted, found, data.by_example(condensed[:, 1]), strict=True):
            scores += [words[first:after].mean() for _, first, after in given]
            right += map(set(gold).__contains__, given)
        confused = Counter(chain.from_iterable(map(confusions, wanted, found)))
        return Choices(entity_counts(wanted, found), confused, np.array(scores), np.array(right, bool))

    def mistakes(self, condensed: np.ndarray, data: Labelled, texts: Mapping[int, Text]) -> list[Mistake]:
        """The sentences with the most entities that were missed or are wrong. Only those entities are named."""
        both = zip(*self._both(self.decisions(condensed), data), strict=True)
        wrong = [({*wanted} - {*found}, {*found} - {*wanted}) for wanted, found in both]
        owners = list(dict.fromkeys(data.owners.tolist()))

        def named(entities: Iterable[Span], example: int) -> list[str]:
            whole, places = self._located(texts[example])
            ordered = sorted(entities, key=lambda span: span[1])
            return [f"{whole[places[first][0] : places[after - 1][1]]} ({kind})" for kind, first, after in ordered]

        return [
            Mistake(owners[at], named(wrong[at][0], owners[at]), named(wrong[at][1], owners[at]))
            for at in worst(np.array([len(missed) + len(extra) for missed, extra in wrong]))
        ]

    def as_written(self, text: Text) -> Text:
        return (self._located(text)[0],)

    def _both(self, decisions: np.ndarray, data: Labelled) -> tuple[list[list[Span]], list[list[Span]]]:
        """Each sentence's entities: those that were wanted, and those that were found."""
        return _entities(data.truth, data.names, data), _entities(decisions, self.labels, data)

    def tallies(self, decisions: np.ndarray, data: Labelled) -> np.ndarray:
        both = zip(*self._both(decisions, data), strict=True)
        return np.array([(len({*found} & {*wanted}), len(found), len(wanted)) for wanted, found in both]).T

    score = staticmethod(f1)


def _entities(indices: np.ndarray, names: Sequence[str], data: Labelled) -> list[list[Span]]:
    return [spans([names[index] for index in sentence.tolist()]) for sentence in data.by_example(indices)]


def _numbered(examples: Examples) -> bool:
    return integers(list(set(chain.from_iterable(examples.labels or ()))))
