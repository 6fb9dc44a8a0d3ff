"""DATA, --eval and --test: read, split and tokenized."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.cuts import cuts
from bertsmith.data.examples import Examples, Text, read_examples
from bertsmith.data.opening import Known
from bertsmith.data.places import Places, counted
from bertsmith.data.repeats import Repeats, report_repeats
from bertsmith.data.splits import HeldOut, fingerprint, hold_out
from bertsmith.data.tokens import limit_length, tokenize
from bertsmith.distributed.world import ALONE, World
from bertsmith.model.folder import Model
from bertsmith.options import CheckOptions, CompressOptions, FinetuneOptions, LayoutName, listed
from bertsmith.report.findings import Findings, Quote
from bertsmith.runtime.predictor import Network, run
from bertsmith.scoring.task import Labelled, Task
from bertsmith.scoring.tasks import TASKS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Files:
    data: Examples
    evaluations: dict[str, Examples]
    test: Examples | None

    @staticmethod
    def read(
        options: FinetuneOptions | CompressOptions | CheckOptions,
        known: Known | None = None,
        *,
        labelled: Literal["all", "others", "none"] = "none",
    ) -> "Files":
        """`labelled` says which of the files are refused without labels."""
        known = known or Known()
        data = read_examples(options.data, options, known, require_labels=labelled == "all")
        if not known.task:
            classes = list(set(TASKS[data.task].classes(data)))
            known = Known(data.columns, data.task if data.labels else None, classes)
        elif data.labels is not None:
            known = replace(known, columns=data.columns)

        def other(path: Any) -> Examples:
            return read_examples(path, options, known, require_labels=labelled != "none")

        evaluations = {path: other(path) for path in listed(options.eval)}
        return Files(data, evaluations, other(options.test) if options.test else None)

    @property
    def others(self) -> dict[str, Examples]:
        return self.evaluations | ({self.test.source: self.test} if self.test else {})

    def report_repeats(self) -> Repeats:
        return report_repeats(self.data, self.others)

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
        strata = TASKS[self.data.task].strata(self.data) if self.data.labels else [""] * len(self.data.texts)
        return HeldOut(texts, hold_out(self.data, strata, seed))


@dataclass(frozen=True)
class Sets:
    task: Task
    training: Labelled
    evaluations: dict[str, Labelled]
    test: Labelled | None
    texts: Mapping[int, Text] = field(default_factory=dict)  # of `steering`, by its owners, and likewise:
    places: Places = field(default_factory=Places)

    @staticmethod
    def encode(files: Files, held_out: HeldOut, model: Model, layout: LayoutName | None) -> "Sets":
        task = model.manifest.its_task(layout)
        data = task.encode(model.tokenizer, files.data)
        evaluations = {name: task.encode(model.tokenizer, examples) for name, examples in files.evaluations.items()}
        if not evaluations:
            log.info(f"Holding out {len(held_out.rows):,} of {counted(len(files.data.texts), 'row')} to evaluate on")
            held = np.isin(data.owners, held_out.rows)
            evaluations, data = {"held out": data.take(np.flatnonzero(held))}, data.take(np.flatnonzero(~held))
        test = task.encode(model.tokenizer, files.test) if files.test else None
        source, owners = next(iter(files.evaluations.values()), files.data), next(iter(evaluations.values())).owners
        return Sets(task, data, evaluations, test, {row: source.texts[row] for row in owners.tolist()}, source.places)

    def with_more_cuts(self, data: Examples, tokenizer: Tokenizer, count: int, seed: int) -> "Sets":
        """Only after rows were held out, so that no text is on both sides."""
        owners = self.training.owners
        pairs = list(chain.from_iterable(cuts(data.texts[row], count, seed) for row in owners))
        targets = self.training.truth.repeat(count, 0)
        return replace(self, training=Labelled(tokenize(tokenizer, pairs), owners.repeat(count), targets))

    @property
    def steering(self) -> Labelled:
        return next(iter(self.evaluations.values()))

    def scores(self, network: Network, condensed: np.ndarray, world: World = ALONE) -> dict[str, Any]:
        """The fields of `Scores`. `condensed` holds the network's answers on `steering`."""

        def score(data: Labelled) -> dict[str, float]:
            if data.targets is None:
                return {}
            if data is self.steering:
                return self.task.metrics(self.task.decisions(condensed), data)
            return self.task.metrics(run(network, data.tokens, self.task.decide, world.map), data)

        by_file = {name: score(data) for name, data in self.evaluations.items()}
        return {
            "metrics": next(iter(by_file.values())),
            "metrics_by_file": by_file if len(by_file) > 1 else None,
            "test_metrics": score(self.test) if self.test else None,
        }

    def findings(self, condensed: np.ndarray, *, quoting: bool) -> Findings | None:
        """On `steering`, if it has labels. Only with `quoting` do they hold any of its texts."""
        task, data = self.task, self.steering
        if data.targets is None:
            return None
        mistakes = task.mistakes(condensed, data, self.texts) if quoting else []
        quotes = [Quote(self.places.of(m.example), task.as_written(self.texts[m.example]), m) for m in mistakes]
        return Findings(task.name, len(self.texts), task.breakdown(condensed, data), quotes)


def with_length(model: Model, wanted: int | None) -> Model:
    manifest = model.manifest.with_length(wanted)
    limit_length(model.tokenizer, manifest.max_length, pair=manifest.takes_pairs)
    return replace(model, manifest=manifest)
