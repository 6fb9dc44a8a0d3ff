"""Training on few labels: a regression, then contrastive tuning and self-training, each kept unless it harms.

Under cross-validation every stage runs once for each fold, without that fold's rows, and once more on all rows.
"""

import copy
import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.tokens import Tokens
from bertsmith.distributed.world import ALONE
from bertsmith.finetuning.datasets import Datasets
from bertsmith.finetuning.few_labels.contrastive import contrastive_job
from bertsmith.finetuning.few_labels.regression import (
    Regression,
    cluster_from_names,
    distributions,
    fit_regression,
    self_train,
)
from bertsmith.finetuning.job import check_finite
from bertsmith.finetuning.probe import frozen_states, init_pooler
from bertsmith.inference.predictor import run as run_network
from bertsmith.kernels.runtime import send
from bertsmith.model.classifier import Classifier
from bertsmith.options import FinetuneOptions
from bertsmith.report.summary import describe
from bertsmith.report.terminal import only_errors
from bertsmith.runs.folder import RunFolder
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.comparison import losses
from bertsmith.training.job import TrainingState
from bertsmith.training.loop import Stage, train
from bertsmith.training.metrics_log import MetricsLog
from bertsmith.training.updates import TrainingSetup

log = logging.getLogger(__name__)

EPOCHS, MIN_STEPS, MAX_EPOCHS = 3, 40, 20
FOLD_UNLABELLED_ROWS = 2000  # each fold's tuned encoder has to read them anew
OUT_OF_SCOPE_SHARE = 0.05  # of the labelled rows' weight; more costs accuracy, and turns no more texts away


@dataclass(frozen=True)
class _Fold:
    number: int  # from 1; 0 for the final model
    training: np.ndarray  # rows of the training set
    validation: np.ndarray  # rows of the validation set, none of which is among those


@dataclass(frozen=True)
class _Plan:
    tuned: bool = False
    self_trained: bool = False


class _Unwritten(MetricsLog):
    """A fold's log. metrics.jsonl and the trackers hold the final model's alone."""

    def begin(self) -> None:
        """Write no file."""

    def add(self, values: dict[str, float]) -> None:
        """Keep no line."""


def train_on_few_labels(
    network: Classifier,
    training: Dataset,
    datasets: Datasets,
    options: FinetuneOptions,
    run: RunFolder[Any],
    lr: float,
) -> tuple[TrainingState, np.ndarray]:
    """Train the network in place. Return the logits of the validation rows too, each from a model that never saw it."""
    stages = _Stages(network, training, datasets, options, run, lr)
    task, folds, validation = datasets.task, stages.folds, datasets.validation

    def join(parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts)[np.argsort(np.concatenate([fold.validation for fold in folds]))]

    def decide(logits: np.ndarray) -> np.ndarray:
        return task.decide(logits + task.tune_bias(logits, validation))

    def report(name: str, logits: np.ndarray) -> None:
        if validation.targets is not None:
            log.info(f"{name}: {describe(task.metrics(decide(logits), validation), most=1)}")

    def is_worse(tried: np.ndarray, before: np.ndarray) -> bool:
        """Ask for a loss of over a standard error. A stage usually helps, and a few rows would drop it by chance."""
        lost = losses(task, decide(before), decide(tried), validation, selection=True)
        worse = lost.mean() > lost.std() / np.sqrt(max(1, len(lost) - 1)) + 1e-6
        return bool(run.world.broadcast({"worse": bool(worse)})["worse"])  # processors round differently

    def validate(plan: _Plan) -> np.ndarray:
        return join([stages.validation_logits(fold, plan) for fold in folds])

    logits = validate(plan := _Plan())
    report("With the encoder frozen", logits)
    trials = {}
    if training.targets is not None:
        trials = {"tuned": "With the encoder tuned"} if options.steps != 0 else {}
        trials |= {"self_trained": "With the unlabelled texts"} if stages.unlabelled else {}
    for stage, name in trials.items():
        report(name, tried := validate(longer := replace(plan, **{stage: True})))
        if is_worse(tried, logits):
            log.info("That is worse, so the model does without it.")
        else:
            plan, logits = longer, tried

    outcome = TrainingState()
    if plan.tuned:
        tuned, outcome = stages.tune(stages.final)
        network.load_state_dict(tuned.state_dict())
    else:
        MetricsLog(run.path, run.world).begin()
    _set_head(network, stages.head(stages.final, plan, network))
    return outcome, logits


class _Stages:
    """Fits each stage to the training rows of a fold."""

    def __init__(
        self,
        network: Classifier,
        training: Dataset,
        datasets: Datasets,
        options: FinetuneOptions,
        run: RunFolder[Any],
        lr: float,
    ) -> None:
        assert datasets.few_labels
        self._network, self._options, self._run, self._lr = network, options, run, lr
        self._validation, self.unlabelled = datasets.validation, datasets.few_labels.unlabelled
        self._has_labels = training.targets is not None
        self._training = _joined(training if self._has_labels else None, datasets.few_labels.names)
        self._targets = distributions(send(self._training.truth, network.device), network.outputs)
        if (strange := send(self._training.truth < 0, network.device)).any():
            self._targets[strange] *= (OUT_OF_SCOPE_SHARE * (~strange).sum() / strange.sum()).clamp(max=1)
        self._sample = self.unlabelled and self.unlabelled.take(np.arange(len(self.unlabelled))[:FOLD_UNLABELLED_ROWS])

        ids, held = self._training.example_ids, self._validation.example_ids
        self.final = _Fold(0, np.arange(len(ids)), np.arange(len(held)))
        self.folds = [
            _Fold(number, np.flatnonzero(~np.isin(ids, held[rows])), rows)
            for number, rows in enumerate(datasets.folds, start=1)
        ] or [self.final]

        self._tuned: tuple[Classifier, TrainingState] | None = None  # the final one
        self._frozen: dict[int, Tensor] = {}  # the start's states, by the id of their tokens
        self._heads: dict[tuple[int, _Plan], Regression] = {}  # by the number of their fold
        if network.pooler is not None:  # a sentence encoder's was never trained, and blurs the features
            sample = self._training.tokens if self._has_labels or self.unlabelled is None else self.unlabelled
            with torch.no_grad():
                init_pooler(network.pooler, network.spec.pooler_activation, self._states(sample))

    def head(self, fold: _Fold, plan: _Plan, network: Classifier) -> Regression:
        """Fit the head. That of a tuned network is fitted anew, since its features have moved."""
        if (key := (fold.number, plan)) not in self._heads:
            read = partial(self._features, tuned=network if plan.tuned else None)
            features, targets = read(self._training.tokens)[fold.training], self._targets[fold.training]
            if self.unlabelled and not self._has_labels:
                self._heads[key] = cluster_from_names(features, read(self.unlabelled))
            elif self.unlabelled and self._sample and plan.self_trained:
                self._heads[key] = self_train(features, targets, read(self._sample if fold.number else self.unlabelled))
            else:
                self._heads[key] = fit_regression(features, targets)
        return self._heads[key]

    def validation_logits(self, fold: _Fold, plan: _Plan) -> np.ndarray:
        """Follow the plan on a fold's training rows, and answer its validation rows."""
        network, tokens = self._network, self._validation.tokens
        if not plan.tuned:
            with torch.no_grad():
                logits = self.head(fold, plan, network)(network.pool(self._states(tokens)))
            return network.pool_windows(logits, network.split(tokens).counts).cpu().numpy()[fold.validation]
        network, _ = self.tune(fold)
        _set_head(network, self.head(fold, plan, network))
        return run_network(network, tokens.take(fold.validation), check_finite, self._run.world.map)

    def tune(self, fold: _Fold) -> tuple[Classifier, TrainingState]:
        """Tune a copy of the encoder. A fold's last checkpoint stays, so a second call only reads that back."""
        if not fold.number and self._tuned:
            return self._tuned
        network, options, world = copy.deepcopy(self._network), self._options, self._run.world
        states = _row_means(network, self._training.tokens, self._states(self._training.tokens))[fold.training]
        job = contrastive_job(network, self._training.take(fold.training), states, options, world)
        epochs = min(MAX_EPOCHS, max(EPOCHS, MIN_STEPS / job.steps_per_epoch))
        setup = TrainingSetup(job, options, world, options.seed)
        tune = partial(train, setup, self._run.path, peak_lr=self._lr, epochs=lambda _: epochs)
        if not fold.number:
            self._tuned = network, tune()
            return self._tuned
        log.info(f"Cross-validation: fold {fold.number} of {len(self.folds)}")
        with only_errors():
            return network, tune(stage=Stage(fold.number, 0, _Unwritten(self._run.path, ALONE), "fold"))

    @torch.no_grad()
    def _states(self, tokens: Tokens, tuned: Classifier | None = None) -> Tensor:
        """Compute the states of the rows' windows. Those of the frozen encoder are computed once."""
        if not tuned and id(tokens) in self._frozen:
            return self._frozen[id(tokens)]
        network = tuned or self._network
        states = frozen_states(network, network.split(tokens).windows, self._run.world, torch.float32)
        return states if tuned else self._frozen.setdefault(id(tokens), states)

    @torch.no_grad()
    def _features(self, tokens: Tokens, tuned: Classifier | None = None) -> Tensor:
        """Return what the head reads of each row: for a long one, the mean over its windows."""
        network = tuned or self._network
        return _row_means(network, tokens, network.pool(self._states(tokens, tuned)))


def _row_means(network: Classifier, tokens: Tokens, of_windows: Tensor) -> Tensor:
    counts, device = network.split(tokens).counts, of_windows.device
    sums = of_windows.new_zeros(len(counts), of_windows.shape[1])
    sums.index_add_(0, send(np.repeat(np.arange(len(counts)), counts), device), of_windows)
    return sums / send(counts, device)[:, None]


def _joined(*parts: Dataset | None) -> Dataset:
    first, *others = (each for each in parts if each)
    for each in others:
        ids, targets = np.append(first.example_ids, each.example_ids), np.append(first.truth, each.truth)
        first = replace(first, tokens=first.tokens.followed_by(each.tokens), example_ids=ids, targets=targets)
    return first


@torch.no_grad()
def _set_head(network: Classifier, head: Regression) -> None:
    network.head.weight.copy_(head.weight)
    network.head.bias.copy_(head.bias)
