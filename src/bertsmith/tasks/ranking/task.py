"""An order for each query's candidates. An example is a query, and has a row with one logit for each candidate.

Its label is the candidates' grades, followed by those of the relevant documents that the first stage did not find.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.batching import ListShuffle
from bertsmith.data.examples import Candidates, Examples, Text
from bertsmith.data.tokens import RowError
from bertsmith.errors import InputError
from bertsmith.report.scores.findings import Mistake, Ranks
from bertsmith.results import Metrics, ValuePrediction
from bertsmith.retrieval.metrics import query_metrics
from bertsmith.tasks.base import Dataset, Task, probabilities, ratio, worst

METRICS = ("mrr@10", "ndcg@10", "map", "recall@100")
# The least standard deviation at which logits are read as odds. A model whose scores go from 0 to 1 would otherwise
# seem to care for no order, and any candidate would pass for it.
LEAST_SPREAD = 4.0


@dataclass(frozen=True)
class Judged(Dataset):
    """Candidates with their grades."""

    missed: Mapping[int, Sequence[int]] = field(default_factory=dict)  # by example: grades of relevant non-candidates


class Ranking(Task):
    name = "ranking"
    problem_type = "regression"  # which is transformers' name for one logit
    single_output = True
    metric = "mrr@10"
    has_classes = False
    listwise = True
    label_weight = 1.0  # a cross-encoder has seldom seen the user's kind of query, so labels make up for some pruning

    @classmethod
    def classes_in(cls, label: Sequence[int]) -> Sequence[str]:
        return ()

    @classmethod
    def new_labels(cls, examples: Examples) -> list[str]:
        if not any(len(set(grades)) > 1 for grades in _grades(examples)):
            raise InputError(
                f"{examples.source} has no query with a better and a worse passage. Add passages with the label 0."
            )
        return ["score"]

    @classmethod
    def rows_of(cls, texts: Sequence[Text]) -> list[Text]:
        return [(query, passage) for query, *passages in texts for passage in passages]

    @classmethod
    def examples_of(cls, rows: Sequence[Text]) -> list[Text]:
        by_query: dict[str, set[str]] = {}
        for query, passage in rows:
            by_query.setdefault(query, set()).add(passage)
        return [Candidates((query, *sorted(passages))) for query, passages in by_query.items()]

    def matches(self, examples: Examples) -> bool:
        return True

    def unlabelled(self, tokenizer: Tokenizer, texts: Sequence[Text], source: str | None = None) -> Dataset:
        """Tokenize each query with each of its candidates. A pair is a query that has one."""
        example_ids = np.arange(len(texts)).repeat([len(text) - 1 for text in texts])
        try:
            data = super().unlabelled(tokenizer, self.rows_of(texts), source)
        except RowError as error:
            raise RowError.at(int(example_ids[error.row]), error.problem) from None
        return replace(data, example_ids=example_ids)

    def encode(self, tokenizer: Tokenizer, examples: Examples) -> Dataset:
        data = super().encode(tokenizer, examples)
        labelled = enumerate(zip(examples.texts, examples.labels or (), strict=False))
        missed = {at: grades[len(text) - 1 :] for at, (text, grades) in labelled if len(grades) >= len(text)}
        return Judged(data.tokens, data.example_ids, data.targets, truncated=data.truncated, missed=missed)

    def targets(self, examples: Examples) -> tuple[np.ndarray, Sequence[str]]:
        return np.fromiter(chain.from_iterable(_grades(examples)), np.int64), ()

    def shuffle(self, data: Dataset, batch_size: int, seed: int, labelled: Dataset | None = None) -> ListShuffle:
        relevant = np.zeros(len(data.tokens), bool)
        if (grades := (labelled or data).targets) is not None:
            relevant[: len(grades)] = grades > 0
        return ListShuffle(len(relevant), batch_size, seed, data.example_ends, relevant)

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return logits[:, 0].astype(float)

    def decode(self, logits: np.ndarray, data: Dataset, texts: Sequence[Text]) -> list[ValuePrediction]:
        return list(map(ValuePrediction, self.decide(logits).tolist()))

    def all_metrics(self, decisions: np.ndarray, data: Dataset) -> Metrics:
        values = _by_query(decisions, data)
        return {name: values[name].mean() for name in METRICS}

    def tallies(self, decisions: np.ndarray, data: Dataset) -> np.ndarray:
        values = _by_query(decisions, data)[self.metric]
        return np.stack([values, np.ones_like(values)])

    @staticmethod
    def score(totals: np.ndarray) -> np.ndarray:
        return ratio(totals[0], totals[1])

    def selection_tallies(self, decisions: np.ndarray, data: Dataset) -> np.ndarray:
        """Tally nDCG@10. MRR is blind to grades, and to all but a query's first relevant passage."""
        values = _by_query(decisions, data)["ndcg@10"]
        return np.stack([values, np.ones_like(values)])

    def beats_constant(self, decisions: np.ndarray, data: Dataset) -> bool:
        """Tell whether the order is better than a random one is on average."""
        shuffled = np.random.default_rng(0).random((5, len(decisions)))
        own, *chance = (self.selection_tallies(each, data)[0].mean() for each in (decisions, *shuffled))
        can_tell = any(np.ptp(grades) for grades in data.by_example(data.truth))
        return bool(not can_tell or (np.ptp(decisions) > 0 and own > np.mean(chance)))

    def agreement(self, before: np.ndarray, after: np.ndarray, data: Dataset) -> float:
        """Return the share of the queries for which both put the same candidate first."""
        pairs = zip(data.by_example(before), data.by_example(after), strict=True)
        return float(np.mean([_order(one)[0] == _order(other)[0] for one, other in pairs]))

    @staticmethod
    def unlabelled_losses(before: np.ndarray, after: np.ndarray, data: Dataset) -> np.ndarray:
        """Return what each query is expected to lose in MRR, if the original's softmax says which candidate is right.

        A swap of two that it scores alike then costs next to nothing.
        """
        originals = data.by_example(before)
        spread = np.concatenate([each - each.mean() for each in originals]).std()
        sharpness = max(1, LEAST_SPREAD / max(spread, 1e-12))
        return np.array(
            [
                probabilities(sharpness * old[None])[0] @ (_reciprocal_ranks(old) - _reciprocal_ranks(new))
                for old, new in zip(originals, data.by_example(after), strict=True)
            ]
        )

    def as_written(self, text: Text) -> Text:
        return text[:1]

    def breakdown(self, predictions: np.ndarray, data: Dataset) -> Ranks:
        lists = zip(data.by_example(self.decide(predictions)), data.by_example(data.truth), strict=True)
        relevant = [grades[_order(scores)] > 0 for scores, grades in lists]
        return Ranks(np.array([(each.argmax() + 1) * each.any() for each in relevant]), len(predictions))

    def mistakes(self, predictions: np.ndarray, data: Dataset, texts: Mapping[int, Text]) -> list[Mistake]:
        gaps, found = [], []
        lists = data.by_example(self.decide(predictions)), data.by_example(data.truth)
        for example, scores, grades in zip(_example_ids(data), *lists, strict=True):
            order, passages = _order(scores), texts[example][1:]
            top, right = order[0], order[(grades[order] > 0).argmax()]
            gaps.append(scores[top] - scores[right])
            found.append(Mistake(example, [passages[right]], [passages[top]]))
        return [found[at] for at in worst(np.array(gaps))]


def _grades(examples: Examples) -> list[Sequence[int]]:
    """Return the grades of each query's candidates."""
    return [grades[: len(text) - 1] for text, grades in zip(examples.texts, examples.labels or (), strict=True)]


def _example_ids(data: Dataset) -> list[int]:
    return data.example_ids[data.example_ends - 1].tolist()


def _order(scores: np.ndarray) -> np.ndarray:
    """Order candidates from the best. They stand in the order of their ids, so ties fall as in trec_eval."""
    return scores.argsort(kind="stable")[::-1]


def _reciprocal_ranks(scores: np.ndarray) -> np.ndarray:
    ranks = _order(scores).argsort() + 1
    return (ranks <= 10) / ranks


def _by_query(scores: np.ndarray, data: Dataset) -> dict[str, np.ndarray]:
    """Return each metric's value for each query."""
    assert isinstance(data, Judged)
    run, judgments = {}, {}
    lists = zip(_example_ids(data), data.by_example(scores), data.by_example(data.truth), strict=True)
    for at, (example, own, grades) in enumerate(lists):
        judged = {f"{place:09}": grade for place, grade in enumerate([*grades.tolist(), *data.missed.get(example, ())])}
        run[str(at)], judgments[str(at)] = dict(zip(judged, own.tolist(), strict=False)), judged
    return query_metrics(run, judgments)


TASK = Ranking
