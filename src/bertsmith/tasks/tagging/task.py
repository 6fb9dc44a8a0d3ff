"""Entities in a sentence. A target is the index of a word's tag.

Parts of speech are entities of one word each. Their model has only B tags, so no reader of it can join two words.
"""

import re
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.examples import Examples, Text, Words
from bertsmith.data.schema.labels import are_integers, class_names, fits, label_ids, matches
from bertsmith.data.schema.tags import (
    Span,
    are_parts_of_speech,
    are_word_tags,
    has_prefixes,
    parse_tag,
    spans,
    spans_to_tags,
    word_spans,
)
from bertsmith.data.segmentation import Segmentation
from bertsmith.data.windows import tokenize_words
from bertsmith.data.words import USUAL_FORMS, are_characters, find_words, split_words
from bertsmith.errors import InputError
from bertsmith.report.scores.findings import Choices, Mistake
from bertsmith.results import EntitiesPrediction, Entity, Metrics
from bertsmith.tasks.base import Dataset, OneOfMany, ScoredAnswers, f1, probabilities, top_probability, where, worst
from bertsmith.tasks.tagging.entities import confusions, entity_counts, entity_metrics, find_entities, mean_scores

BLANK_LINE = re.compile(r"\n[^\S\n]*\n|\u2029")


class Tagging(OneOfMany):
    name = "tagging"
    architecture = "ForTokenClassification"
    metric = "f1"
    per_token = True

    @classmethod
    def classes_in(cls, label: Sequence[str]) -> Iterable[str]:
        return (kind for kind, _, _ in spans(label))

    @classmethod
    def classes(cls, examples: Examples) -> list[str]:
        if are_word_tags(examples.labels or ()):
            return list(chain.from_iterable(examples.labels or ()))
        return super().classes(examples)

    @classmethod
    def new_labels(cls, examples: Examples) -> list[str]:
        _refuse_numbers(examples)
        if not (kinds := cls.classes(examples)):
            raise InputError(f"{where(examples)} has no entities. Add some, or check --label.")
        names = class_names(kinds, where(examples), least=1)
        if are_word_tags(examples.labels or ()):
            return [f"B-{name}" for name in names]
        return ["O", *(f"{prefix}-{name}" for name in names for prefix in "BI")]

    @classmethod
    def learn_settings(cls, examples: Examples) -> dict[str, Any]:
        return {"by_character": are_characters(examples.texts), "segmentation": Segmentation.learn(examples.texts)}

    @cached_property
    def _tags(self) -> Sequence[str]:
        """The model's labels, with a B before those of a part-of-speech tagger that was trained elsewhere."""
        return [f"B-{label}" for label in self.labels] if are_parts_of_speech(self.labels) else self.labels

    @property
    def _tags_single_words(self) -> bool:
        return all(parse_tag(tag)[0] == "B" for tag in self._tags)

    @property
    def _types(self) -> list[str]:
        return sorted({kind for prefix, kind in map(parse_tag, self._tags) if prefix != "O"})

    def fits(self, examples: Examples) -> bool:
        """Tell whether the head has the tags that these examples need for each of its types, and those types fit."""
        tags = set(map(parse_tag, self.labels))
        complete = parse_tag("O") in tags and all((prefix, kind) in tags for kind in self._types for prefix in "BI")
        complete = self._tags_single_words if are_word_tags(examples.labels or ()) else complete
        return complete and not _has_numbered_tags(examples) and fits(self.classes(examples), self._types)

    def matches(self, examples: Examples) -> bool:
        return _has_numbered_tags(examples) or matches(self.classes(examples), self._types)

    def unlabelled(self, tokenizer: Tokenizer, texts: Sequence[Text], source: str | None = None) -> Dataset:
        split = list(map(self._split_text, texts))
        words, breaks = [words for words, _ in split], [breaks for _, breaks in split]
        window = self.segmentation.window if self.segmentation else sys.maxsize
        return Dataset(*tokenize_words(tokenizer, words, breaks, window), None)

    def _split_text(self, text: Text) -> tuple[Sequence[str], Iterable[int]]:
        """Return a text's words, and the indices of those that start a new sentence. A short word list is one."""
        rules = self.segmentation
        if isinstance(text, Words):
            words = [word[start:end] for word in text for start, end in self._parts(word)]
            return words, rules.sentence_starts(words) if rules and len(words) > rules.window else ()
        words = find_words(text[0], by_character=self.by_character, forms=self._forms)
        if not rules or not rules.by_sentence:
            return words, ()
        starts = rules.sentence_starts(words)
        if ("\n" in text[0] or "\u2029" in text[0]) and (blanks := list(BLANK_LINE.finditer(text[0]))):
            _, offsets = self._locate_words(text)
            starts |= {bisect_left(offsets, blank.span()) for blank in blanks} - {0, len(words)}
        return words, starts

    def _parts(self, word: str) -> list[tuple[int, int]]:
        return self.segmentation.parts(word) if self.segmentation else [(0, len(word))]

    @property
    def _forms(self) -> tuple[str, ...]:
        return self.segmentation.forms if self.segmentation else USUAL_FORMS

    def _locate_words(self, text: Text) -> tuple[str, Sequence[tuple[int, int]]]:
        """Return the text as one string, and the offsets of its words in it."""
        if not isinstance(text, Words):
            return text[0], split_words(text[0], by_character=self.by_character, forms=self._forms)
        gap = "" if self.by_character else " "
        starts = accumulate((len(word + gap) for word in text), initial=0)
        words = zip(starts, text, strict=False)
        return gap.join(text), [(at + start, at + end) for at, word in words for start, end in self._parts(word)]

    def targets(self, examples: Examples) -> tuple[np.ndarray, Sequence[str]]:
        """Write the file's entities, whatever its tagging scheme, as tags of the model's."""
        _refuse_numbers(examples)
        sentences, types = examples.labels or [], self._types
        by_word = self._tags_single_words and not has_prefixes(chain.from_iterable(sentences))
        entities = list(map(word_spans if by_word else spans, sentences))
        ids = label_ids([kind for gold in entities for kind, _, _ in gold], types, examples.source)
        kinds = {kind: types[index] if index < len(types) else kind for kind, index in ids.items()}

        names, indices = list(self._tags), {parse_tag(tag): index for index, tag in enumerate(self._tags)}
        has_ends = all((prefix, kind) in indices for kind in types for prefix in "ES")
        targets = []
        for gold, words in zip(entities, examples.texts, strict=True):
            at = list(accumulate((len(self._parts(word)) for word in words), initial=0))
            parts = [(kinds[kind], at[start], at[end]) for kind, start, end in gold]
            if by_word:  # each character of a Chinese word is answered, and scored, by itself
                parts = [(kind, part, part + 1) for kind, start, end in parts for part in range(start, end)]
            for tag in spans_to_tags(parts, at[-1], ends=has_ends):
                targets.append(indices.setdefault(parse_tag(tag), len(names)))
                if targets[-1] == len(names):
                    names.append(tag)
        return np.array(targets), names

    def decode(self, logits: np.ndarray, data: Dataset, texts: Sequence[Text]) -> list[EntitiesPrediction]:
        tag_ids = self.decide(logits)
        bounds = find_entities(tag_ids, self._tags, data.example_ends)
        scores = iter(mean_scores(top_probability(logits), *bounds).tolist())
        has_punctuation = "a," in self._forms
        predictions = []
        for text, predicted in zip(texts, _group_entities(*bounds, tag_ids, self._tags, data), strict=True):
            whole, offsets = self._locate_words(text) if predicted else ("", ())
            entities = []
            for kind, first, after in predicted:
                start, end = offsets[first][0], offsets[after - 1][1]
                if has_punctuation and not isinstance(text, Words):
                    start, end = _trim_punctuation(whole, start, end)
                entities.append(Entity(kind, start, end, whole[start:end], next(scores)))
            predictions.append(EntitiesPrediction(entities))
        return predictions

    def scored_answers(self, logits: np.ndarray, data: Dataset) -> ScoredAnswers:
        """Return the entities. Words outside them have no score in a prediction."""
        words, tag_ids = np.arange(len(logits)), self.decide(logits)
        bounds = find_entities(tag_ids, self._tags, data.example_ends)
        right = None if data.targets is None else self.breakdown(self.condense(logits), data).right
        return ScoredAnswers(lambda each: mean_scores(probabilities(each)[words, tag_ids], *bounds), right)

    def all_metrics(self, decisions: np.ndarray, data: Dataset) -> Metrics:
        return entity_metrics(*self._gold_and_predicted(decisions, data))

    def breakdown(self, predictions: np.ndarray, data: Dataset) -> Choices:
        all_gold, all_predicted = self._gold_and_predicted(self.decisions(predictions), data)
        scores: list[float] = []
        correct: list[bool] = []
        for gold, predicted, words in zip(all_gold, all_predicted, data.by_example(predictions[:, 1]), strict=True):
            scores += [words[first:after].mean() for _, first, after in predicted]
            correct += map(set(gold).__contains__, predicted)
        confused = Counter(chain.from_iterable(map(confusions, all_gold, all_predicted)))
        return Choices(entity_counts(all_gold, all_predicted), confused, np.array(scores), np.array(correct, bool))

    def mistakes(self, predictions: np.ndarray, data: Dataset, texts: Mapping[int, Text]) -> list[Mistake]:
        """Return the sentences with the most missed or wrong entities, naming only those entities."""
        both = zip(*self._gold_and_predicted(self.decisions(predictions), data), strict=True)
        wrong = [({*gold} - {*predicted}, {*predicted} - {*gold}) for gold, predicted in both]
        example_ids = list(dict.fromkeys(data.example_ids.tolist()))

        def describe(entities: Iterable[Span], example: int) -> list[str]:
            whole, offsets = self._locate_words(texts[example])
            ordered = sorted(entities, key=lambda span: span[1])
            return [f"{whole[offsets[first][0] : offsets[after - 1][1]]} ({kind})" for kind, first, after in ordered]

        return [
            Mistake(example_ids[at], describe(wrong[at][0], example_ids[at]), describe(wrong[at][1], example_ids[at]))
            for at in worst(np.array([len(missed) + len(extra) for missed, extra in wrong]))
        ]

    def as_written(self, text: Text) -> Text:
        return (self._locate_words(text)[0],)

    def _gold_and_predicted(self, decisions: np.ndarray, data: Dataset) -> tuple[list[list[Span]], list[list[Span]]]:
        """Return each sentence's gold entities, and its predicted ones."""
        return _entities(data.truth, data.names, data), _entities(decisions, self._tags, data)

    def tallies(self, decisions: np.ndarray, data: Dataset) -> np.ndarray:
        both = zip(*self._gold_and_predicted(decisions, data), strict=True)
        return np.array([(len({*predicted} & {*gold}), len(predicted), len(gold)) for gold, predicted in both]).T

    score = staticmethod(f1)


def _entities(tag_ids: np.ndarray, tags: Sequence[str], data: Dataset) -> list[list[Span]]:
    """Return each example's entities."""
    return _group_entities(*find_entities(tag_ids, tags, data.example_ends), tag_ids, tags, data)


def _group_entities(
    starts: np.ndarray, ends: np.ndarray, tag_ids: np.ndarray, tags: Sequence[str], data: Dataset
) -> list[list[Span]]:
    """Sort the entities that `find_entities` found by example, and count their words from that example's first."""
    firsts = np.append(0, data.example_ends)  # [examples + 1]
    bounds = starts.searchsorted(firsts)
    shifts = np.repeat(firsts[:-1], np.diff(bounds))
    kinds = [parse_tag(tags[index])[1] for index in tag_ids[starts].tolist()]
    entities = list(zip(kinds, (starts - shifts).tolist(), (ends - shifts).tolist(), strict=True))
    return [entities[first:after] for first, after in pairwise(bounds.tolist())]


def _trim_punctuation(text: str, start: int, end: int) -> tuple[int, int]:
    """Narrow a span whose outer words have commas, stops or brackets attached."""
    span = text[start:end]
    words = [(at, to) for at, to in split_words(span, by_character=False) if any(map(str.isalnum, span[at:to]))]
    return (start + words[0][0], start + words[-1][1]) if words else (start, end)


def _refuse_numbers(examples: Examples) -> None:
    """Refuse tags that are numbers: data sets and models number the same tags in different orders."""
    if _has_numbered_tags(examples):
        raise InputError(
            f"{where(examples)} has numbers for tags, and does not say which tag each stands for. "
            "Give --classes FILE, with a tag a line in the order of their ids, such as O, B-PER and I-PER."
        )


def _has_numbered_tags(examples: Examples) -> bool:
    return are_integers(list(set(chain.from_iterable(examples.labels or ()))))


TASK = Tagging
