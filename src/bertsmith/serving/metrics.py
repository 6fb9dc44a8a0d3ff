"""The server's Prometheus metrics."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from bertsmith.data.schema.tags import parse_tag
from bertsmith.inference.predictor import LoadedModel
from bertsmith.inference.session import Session
from bertsmith.results import Answer, EntitiesPrediction, LabelsPrediction, Prediction

SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)


class Metrics(Collector):
    """Counts requests and answers. The counts are plain numbers, which only the event loop's thread touches."""

    def __init__(self, model: LoadedModel, requests_in_progress: Callable[[], int]) -> None:
        self._model, self._requests_in_progress, self._registry = model, requests_in_progress, CollectorRegistry()
        task = model.manifest.make_task()
        # A label that has not been given yet is there with 0, or a rate would miss its first rise.
        names = (
            [kind for prefix, kind in map(parse_tag, task.labels) if prefix != "O"] if task.per_token else task.labels
        )
        self._labels = Counter(dict.fromkeys(names if task.has_classes else (), 0))
        self._statuses, self._rows = Counter({200: 0}), 0
        self._at_start = self._deferrals()  # the warm-up's
        self._seconds = Histogram(
            "bertsmith_request_duration_seconds", "Time to answer a request.", buckets=SECONDS, registry=self._registry
        )
        self.batch_rows = Histogram("bertsmith_batch_rows", "Rows in a batch.", buckets=ROWS, registry=self._registry)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def count_answer(self, rows: int, predictions: Sequence[Answer], seconds: float) -> None:
        self._statuses[200] += 1
        self._rows += rows
        self._seconds.observe(seconds)
        for prediction in predictions:
            for label in _labels_of(prediction):
                self._labels[label] += 1

    def count_error(self, status: int) -> None:
        self._statuses[status] += 1

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield _counters("bertsmith_requests", "Requests to the model.", "status", self._statuses.items())
        yield _counters("bertsmith_labels", "Times that a label was given.", "label", self._labels.items())
        yield CounterMetricFamily("bertsmith_rows", "Texts or pairs that were answered.", self._rows)
        yield GaugeMetricFamily("bertsmith_queue_size", "Requests in progress.", self._requests_in_progress())
        student = self._model.manifest.student
        if not student or student.threshold is None:
            share = float(not student)
        elif (now := self._deferrals()) and self._at_start:
            rows, deferred = (count - first for count, first in zip(now, self._at_start, strict=True))
            yield CounterMetricFamily("bertsmith_cascade_rows", "Rows that the student has read.", rows)
            yield CounterMetricFamily("bertsmith_deferred_rows", "Rows that it passed to the encoder.", deferred)
            share = deferred / max(1, rows)
        else:  # only a cascade's graph tells which rows it defers
            return
        yield GaugeMetricFamily("bertsmith_deferred_share", "Share of the rows that the encoder has answered.", share)

    def _deferrals(self) -> tuple[int, int] | None:
        return self._model.network.deferrals if isinstance(self._model.network, Session) else None


def _counters(name: str, description: str, key: str, counts: Iterable[tuple[object, int]]) -> Metric:
    family = CounterMetricFamily(name, description, labels=[key])
    for value, count in counts:
        family.add_metric([str(value)], count)
    return family


def _labels_of(prediction: Answer) -> Sequence[str]:
    """Return the labels that a prediction gives: one, several, its entities' types, or for a value none."""
    match prediction:
        case Prediction():
            return (prediction.label,)
        case LabelsPrediction():
            return prediction.labels
        case EntitiesPrediction():
            return [entity.label for entity in prediction.entities]
    return ()
