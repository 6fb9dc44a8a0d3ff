"""DATA, --eval and --test: read, split and tokenized for the verbs that write a model."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bertsmith.data.columns import Columns
from bertsmith.data.examples import Examples, read_examples
from bertsmith.data.labels import label_ids
from bertsmith.data.splits import HeldOut, fingerprint, hold_out
from bertsmith.data.tokens import limit_length, tokenize
from bertsmith.model.folder import Model
from bertsmith.options import CompressOptions, FinetuneOptions, listed
from bertsmith.runtime.predictor import Network, all_logits
from bertsmith.scoring.classification import metrics
from bertsmith.tasks.classification import Labelled

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Files:
    data: Examples
    evaluations: dict[str, Examples]
    test: Examples | None

    @staticmethod
    def read(options: FinetuneOptions | CompressOptions, known: Columns | None = None) -> "Files":
        data = read_examples(options.data, options, known, require_labels=isinstance(options, FinetuneOptions))
        if data.labels is not None or known is None:
            known = data.columns
        evaluations = {path: read_examples(path, options, known) for path in listed(options.eval)}
        return Files(data, evaluations, read_examples(options.test, options, known) if options.test else None)

    def fingerprints(self) -> dict[str, Any]:
        def of(examples: Examples) -> str:
            return fingerprint([*examples.texts, examples.labels])

        evaluations = [of(examples) for examples in self.evaluations.values()]
        return {"data": of(self.data), "eval": evaluations, "test": of(self.test) if self.test else None}

    def held_out(self, recorded: HeldOut | None, seed: int) -> HeldOut:
        """No rows if there is an --eval; else those that the model has already been kept from, if DATA has them."""
        texts = fingerprint(self.data.texts)
        if self.evaluations:
            return HeldOut(texts, [])
        if recorded and recorded.texts_fingerprint == texts and recorded.rows:
            return recorded
        return HeldOut(texts, hold_out(self.data, seed))


@dataclass(frozen=True)
class Sets:
    training: Labelled
    evaluations: dict[str, Labelled]
    test: Labelled | None

    @staticmethod
    def encode(files: Files, held_out: HeldOut, model: Model) -> "Sets":
        """Rows without labels get the target -1."""

        def labelled(examples: Examples) -> Labelled:
            unlabelled = np.full(len(examples.texts), -1)
            targets = unlabelled if examples.labels is None else label_ids(examples, model.manifest.labels)
            return Labelled(tokenize(model.tokenizer, examples.texts, examples.source), targets)

        data = labelled(files.data)
        evaluations = {name: labelled(examples) for name, examples in files.evaluations.items()}
        if not evaluations:
            log.info(f"Holding out {len(held_out.rows):,} of {len(data.targets):,} rows to evaluate on")
            evaluations = {"held out": data.take(np.array(held_out.rows))}
            data = data.take(np.delete(np.arange(len(data.targets)), held_out.rows))
        return Sets(data, evaluations, labelled(files.test) if files.test else None)

    @property
    def steering(self) -> Labelled:
        return next(iter(self.evaluations.values()))

    def scores(self, network: Network, steering_logits: np.ndarray | None = None) -> dict[str, Any]:
        """The fields of `Scores`."""

        def score(data: Labelled) -> dict[str, float]:
            if not data.has_labels:
                return {}
            known = steering_logits if data is self.steering else None
            return metrics(all_logits(network, data.tokens) if known is None else known, data.targets)

        by_file = {name: score(data) for name, data in self.evaluations.items()}
        return {
            "metrics": next(iter(by_file.values())),
            "metrics_by_file": by_file if len(by_file) > 1 else None,
            "test_metrics": score(self.test) if self.test else None,
        }


def with_length(model: Model, wanted: int | None, columns: Columns) -> Model:
    manifest = model.manifest.with_length(wanted)
    limit_length(model.tokenizer, manifest.max_length, pair=len(columns.text) == 2)
    return replace(model, manifest=manifest)
