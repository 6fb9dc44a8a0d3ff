"""Prunes hidden dimensions, which shrinks every matrix, norm and embedding."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from bertsmith.compression.distill.tracing import HiddenStates
from bertsmith.compression.prune.calibration import Calibration
from bertsmith.compression.prune.pruning import fit_residual, refit_output
from bertsmith.model.classifier import Classifier
from bertsmith.model.spec import Spec

BATCHES_FOR_VARIANCES = 4


def possible_widths(spec: Spec) -> list[int]:
    """List the hidden sizes that transformers can load: whole heads, and none that drops ELECTRA's projection."""
    if spec.norm_first:  # `refit_narrowed` needs a norm after each residual sum
        return [spec.hidden_size]
    if spec.hidden_size % spec.head_size or max(spec.heads) * spec.head_size > spec.hidden_size:
        return [spec.hidden_size]
    widths = range(spec.head_size, spec.hidden_size + 1, spec.head_size)
    return [width for width in widths if width != spec.embedding_size or width == spec.hidden_size]


@torch.no_grad()
def highest_variance_dimensions(network: Classifier, calibration: Calibration, count: int) -> list[int]:
    """Return the `count` hidden dimensions with the highest variance, summed over all layers."""
    traces = [
        HiddenStates.of(network, batch) for batch in calibration[:: max(1, len(calibration) // BATCHES_FOR_VARIANCES)]
    ]
    layers = zip(*(trace.hidden for trace in traces), strict=True)
    variances = torch.stack([torch.cat(states).var(0, correction=0) for states in layers]).sum(0)
    return sorted(variances.argsort(descending=True, stable=True)[:count].tolist())


def narrow_network(network: Classifier, dimensions: Sequence[int]) -> Classifier:
    """Return a copy of the network with only these hidden dimensions."""
    spec, kept = network.spec, list(dimensions)
    embedding_size = len(kept) if network.encoder.embeddings.widen is None else spec.embedding_size
    narrow = network.with_spec(replace(spec, hidden_size=len(kept), embedding_size=embedding_size))
    weights = network.state_dict()
    for name, empty in narrow.state_dict().items():
        for axis in range(empty.ndim):
            if empty.shape[axis] != weights[name].shape[axis]:
                weights[name] = weights[name][(slice(None),) * axis + (kept,)].contiguous()
        weights[name] = weights[name].clone()
    return narrow.assign(weights)


@torch.no_grad()
def refit_narrowed(narrow: Classifier, wide: Classifier, dimensions: Sequence[int], calibration: Calibration) -> None:
    """Refit each matrix and norm, from the bottom up, to give its old output from the remaining dimensions."""
    kept, embeddings = list(dimensions), narrow.encoder.embeddings
    targets = [wide.encoder.embeddings(batch) for batch in calibration]
    if embeddings.widen is None:
        _rescale(embeddings.norm, [embeddings(batch) for batch in calibration], [each[:, kept] for each in targets])
    states = [embeddings(batch) for batch in calibration]

    def refit_linear(linear: nn.Linear, original: nn.Linear, outputs: list[int] | slice = slice(None)) -> None:
        fit_residual(
            linear, states, [original(old)[:, outputs] - linear(new) for old, new in zip(targets, states, strict=True)]
        )

    for (student, first_only), (teacher, _) in zip(narrow.encoder.sublayers(), wide.encoder.sublayers(), strict=True):
        for linear, original in zip(student.children(), teacher.children(), strict=True):
            if student.units and isinstance(linear, nn.Linear) and linear is not student.output:
                assert isinstance(original, nn.Linear)
                refit_linear(linear, original)
        activations = refit_output(student, teacher, first_only, states, targets, calibration, kept)
        assert isinstance(student.norm, nn.LayerNorm)
        _rescale(student.norm, list(map(student.merge, states, activations)), [each[:, kept] for each in targets])
        states[:] = map(student.merge, states, activations)

    states[:], targets[:] = (list(map(wide.head_inputs, each, calibration)) for each in (states, targets))
    if narrow.pooler is not None and wide.pooler is not None:
        refit_linear(narrow.pooler, wide.pooler, kept)
    states[:], targets[:] = list(map(narrow.pool, states)), list(map(wide.pool, targets))
    refit_linear(narrow.head, wide.head)


def _rescale(norm: nn.LayerNorm, outputs: list[Tensor], targets: list[Tensor]) -> None:
    """Restore each dimension's mean and standard deviation, which change when a norm covers fewer dimensions."""
    std, mean = torch.std_mean(torch.cat(outputs), 0, correction=0)
    target_std, target_mean = torch.std_mean(torch.cat(targets), 0, correction=0)
    factor = (target_std + 1e-4) / (std + 1e-4)
    norm.weight.mul_(factor)
    norm.bias.sub_(mean).mul_(factor).add_(target_mean)
