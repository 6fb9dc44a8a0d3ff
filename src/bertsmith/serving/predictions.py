"""Answers a batch of requests to /predict with one pass of the model."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_json

from bertsmith.data.examples import Text
from bertsmith.data.tokens import MAX_TOKENS, encodable_sample, tokenize_counting_cuts
from bertsmith.errors import InputError
from bertsmith.inference.predictor import LoadedModel, Predictor, make_batch_map, run
from bertsmith.registry import LabelKind, label_kind
from bertsmith.results import Answer, EntitiesPrediction
from bertsmith.serving.protocol import INPUTS, EntityGroup, Failure, Function, PredictRequest, RequestError
from bertsmith.tasks.base import probabilities

FUNCTIONS: dict[Function, Callable[[np.ndarray], np.ndarray]] = {
    "softmax": probabilities,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "none": np.asarray,
}
USUAL_FUNCTIONS: dict[LabelKind | None, Function] = {LabelKind.CLASSES: "sigmoid", LabelKind.NUMBER: "none"}

Write = Callable[[PredictRequest, slice], bytes]  # a request's JSON, given its rows in the batch


class Reply(NamedTuple):
    body: bytes
    predictions: Sequence[Answer]  # for the metrics


class PredictService:
    """Checks requests against a model, and answers them. Several threads may call it at once."""

    def __init__(self, model: LoadedModel, max_inputs: int) -> None:
        self._model, self._task, manifest = model, model.manifest.make_task(), model.manifest
        # A body within its limit can hold two million tokens, which take an encoder minutes.
        self.max_tokens = max(MAX_TOKENS, max_inputs * manifest.max_length)
        self.function = USUAL_FUNCTIONS.get(label_kind(manifest.task), "softmax")
        # With many labels, making a dict of each would take as long as a student's whole answer.
        starts = [b'{"score":%b,"label":' + to_json(label).replace(b"%", b"%%") for label in manifest.labels]
        ends = [b',"abstain":false}', b',"abstain":true}'] if manifest.abstention else [b"}"]
        self._templates = np.array([start + end for end in ends for start in starts], object)
        self.texts_per_input = [len(manifest.columns.text)] if manifest.columns else [1, 2]
        if self._task.per_token:  # two texts would be read as two words
            self.texts_per_input = [1]
        self.sample = PredictRequest(inputs=[encodable_sample(model.tokenizer, "a b")] * self.texts_per_input[0])
        # A model that cannot run is refused now, and any other is warm for the first request.
        Predictor(model).predict([row[0] if len(row) == 1 else row for row in self.sample.rows])

    def check(self, request: PredictRequest) -> None:
        """Refuse what this model does not take, before it joins a batch."""
        if not all(len(row) in self.texts_per_input for row in request.rows):
            kind = "single texts, not pairs" if 1 in self.texts_per_input else "pairs, not single texts"
            raise RequestError(Failure.INVALID, f"This model takes {kind}. `inputs` is {INPUTS}.")
        if self._task.per_token and request.raw_scores:
            raise RequestError(Failure.INVALID, "raw_scores: an entity has a probability, and no logit.")

    def answer(self, requests: Sequence[PredictRequest]) -> list[Reply | RequestError]:
        logits, predictions = self._predict([row for request in requests for row in self._texts(request)])
        write = self._write_entities(predictions) if self._task.per_token else self._write_scores(logits, predictions)
        bounds = starmap(slice, pairwise(accumulate((len(request.rows) for request in requests), initial=0)))
        return [
            self._refuse_truncation(request) or Reply(write(request, rows), predictions[rows])
            for request, rows in zip(requests, bounds, strict=True)
        ]

    def _texts(self, request: PredictRequest) -> list[Text]:
        """Return the rows as a file's are read. A tagger's keep their spaces, which its offsets count."""
        return [tuple(row if self._task.per_token else map(str.strip, row)) for row in request.rows]

    def _predict(self, rows: Sequence[Text]) -> tuple[np.ndarray, Sequence[Answer]]:
        network, data = self._model.network, self._task.unlabelled(self._model.tokenizer, rows)
        if not data.tokens.lengths.all():  # only a tokenizer that adds no special tokens leaves a row with none
            raise InputError("A text has no tokens, so this model cannot answer it.")
        if (count := len(data.tokens.ids)) > self.max_tokens:  # the batcher then tries each request alone
            limit = f"and the limit for a request is {self.max_tokens:,}. Send fewer or shorter texts."
            raise RequestError(Failure.INVALID, f"`inputs` has {count:,} tokens, {limit}")
        if len(data.tokens) == 1:
            logits = network.logits(data.tokens)
        else:
            with make_batch_map(network) as batch_map:
                logits = run(network, data.tokens, batch_map=batch_map)
        if not np.isfinite(logits).all():
            raise FloatingPointError("a logit is not finite")
        return logits, self._task.decode(logits, data, rows)

    def _write_scores(self, logits: np.ndarray, predictions: Sequence[Any]) -> Write:
        """Rank the whole batch's labels, and return a function that writes one request's."""
        order = (-logits).argsort(kind="stable")
        ranked = logits[np.arange(len(order))[:, None], order]
        usual = self._scores(self.function, ranked)
        if self._task.abstention:  # the second half of the templates
            order += logits.shape[1] * np.array([[each.abstain] for each in predictions])

        def write(request: PredictRequest, rows: slice) -> bytes:
            given = request.parameters
            function = "none" if request.raw_scores else given.function_to_apply if given else None
            scores = self._scores(function, ranked[rows]) if function else usual[rows]
            top = slice(given.top_k if given else None)
            lists = b",".join(map(_fill, self._templates[order[rows, top]].tolist(), scores[:, top].tolist()))
            return b"[%b]" % lists if request.is_batch or given else lists

        return write

    def _scores(self, function: Function, logits: np.ndarray) -> np.ndarray:
        return FUNCTIONS[function](logits + self._task.score_offset if function == "sigmoid" else logits)

    @staticmethod
    def _write_entities(predictions: Sequence[Any]) -> Write:
        def write(request: PredictRequest, rows: slice) -> bytes:
            answers = predictions[rows]
            if request.parameters:
                ignored = set(request.parameters.ignore_labels or ())
                answers = [_entity_groups(answer, ignored) for answer in answers]
            return to_json(answers if request.is_batch else answers[0])

        return write

    def _refuse_truncation(self, request: PredictRequest) -> RequestError | None:
        """Return an error if the model cuts a text, and the request allows no cut or only one on the other side."""
        tokenizer, side = self._model.tokenizer, request.truncation_direction
        if self._task.per_token or not tokenizer.truncation:  # a tagger reads all of a text, in windows
            return None
        limit, own_side = tokenizer.truncation["max_length"], tokenizer.truncation["direction"]
        if request.truncate is not False and (side or own_side).lower() == own_side:
            return None
        if not tokenize_counting_cuts(tokenizer, self._texts(request))[1]:
            return None
        remedy = f"Shorten it, or allow a cut on the {own_side}: leave out truncate and truncation_direction."
        return RequestError(
            Failure.INVALID, f"An input has more than the {limit} tokens that the model reads. {remedy}"
        )


def _fill(templates: list[bytes], scores: list[float]) -> bytes:
    """Write one row's list of labels and scores."""
    return b"[%b]" % (b",".join(templates) % tuple(to_json(scores)[1:-1].split(b",")))


def _entity_groups(answer: EntitiesPrediction, ignored: set[str]) -> list[EntityGroup]:
    kept = (each for each in answer.entities if each.label not in ignored)
    return [EntityGroup(each.label, each.score, each.text, each.start, each.end) for each in kept]
