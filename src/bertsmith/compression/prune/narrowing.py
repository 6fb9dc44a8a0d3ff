"""Keeping only some of the hidden states' dimensions, which shrinks every matrix, norm and embedding."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from bertsmith.compression.distill.tracing import Trace
from bertsmith.compression.prune.calibration import Calibration
from bertsmith.compression.prune.pruning import correct, refit_output
from bertsmith.model.classifier import Classifier
from bertsmith.model.spec import Spec

BATCHES_FOR_VARIANCES = 4


def possible_widths(spec: Spec) -> list[int]:
    """Those that transformers can hold too: whole heads, and in ELECTRA not one that would drop its projection."""
    if spec.norm_first:  # `refit_narrowed` sets the states right with the norm after each sum
        return [spec.hidden_size]
    if spec.hidden_size % spec.head_size or max(spec.heads) * spec.head_size > spec.hidden_size:
        return [spec.hidden_size]
    widths = range(spec.head_size, spec.hidden_size + 1, spec.head_size)
    return [width for width in widths if width != spec.embedding_size or width == spec.hidden_size]


@torch.no_grad()
def liveliest(network: Classifier, calibration: Calibration, count: int) -> list[int]:
    """The dimensions that vary most, over all layers."""
    traces = [Trace.of(network, batch) for batch in calibration[:: max(1, len(calibration) // BATCHES_FOR_VARIANCES)]]
    layers = zip(*(trace.hidden for trace in traces), strict=True)
    variances = torch.stack([torch.cat(states).var(0, correction=0) for states in layers]).sum(0)
    return sorted(variances.argsort(descending=True, stable=True)[:count].tolist())


def narrowed(network: Classifier, dimensions: Sequence[int]) -> Classifier:
    spec, kept = network.spec, list(dimensions)
    embedding_size = len(kept) if network.encoder.embeddings.widen is None else spec.embedding_size
    narrow = Classifier(replace(spec, hidden_size=len(kept), embedding_size=embedding_size), network.head.out_features)
    weights = network.state_dict()
    for name, empty in narrow.state_dict().items():
        for axis in range(empty.ndim):
            if empty.shape[axis] != weights[name].shape[axis]:
                weights[name] = weights[name][(slice(None),) * axis + (kept,)].contiguous()
        weights[name] = weights[name].clone()
    return narrow.assign(weights)


@torch.no_grad()
def refit_narrowed(narrow: Classifier, wide: Classifier, dimensions: Sequence[int], calibration: Calibration) -> None:
    """From the bottom up, fits each matrix and norm to give what it gave before, from the dimensions that are left."""
    kept, embeddings = list(dimensions), narrow.encoder.embeddings
    wanted = [wide.encoder.embeddings(batch) for batch in calibration]
    if embeddings.widen is None:
        _rescale(embeddings.norm, [embeddings(batch) for batch in calibration], [each[:, kept] for each in wanted])
    states = [embeddings(batch) for batch in calibration]

    def follow(ours: nn.Linear, theirs: nn.Linear, outputs: list[int] | slice = slice(None)) -> None:
        correct(ours, states, [theirs(old)[:, outputs] - ours(new) for old, new in zip(wanted, states, strict=True)])

    for (ours, first_only), (theirs, _) in zip(narrow.encoder.sublayers(), wide.encoder.sublayers(), strict=True):
        for linear, original in zip(ours.children(), theirs.children(), strict=True):
            if ours.units and isinstance(linear, nn.Linear) and linear is not ours.output:
                assert isinstance(original, nn.Linear)
                follow(linear, original)
        activations = refit_output(ours, theirs, first_only, states, wanted, calibration, kept)
        assert isinstance(ours.norm, nn.LayerNorm)
        _rescale(ours.norm, list(map(ours.merge, states, activations)), [each[:, kept] for each in wanted])
        states[:] = map(ours.merge, states, activations)

    states[:], wanted[:] = (list(map(wide.answering, each, calibration)) for each in (states, wanted))
    if narrow.pooler is not None and wide.pooler is not None:
        follow(narrow.pooler, wide.pooler, kept)
    states[:], wanted[:] = list(map(narrow.pool, states)), list(map(wide.pool, wanted))
    follow(narrow.head, wide.head)


def _rescale(norm: nn.LayerNorm, found: list[Tensor], wanted: list[Tensor]) -> None:
    """A norm over fewer dimensions divides by another spread. This gives each its earlier mean and spread."""
    (spread, mean), (wanted_spread, wanted_mean) = (
        torch.std_mean(torch.cat(each), 0, correction=0) for each in (found, wanted)
    )
    factor = (wanted_spread + 1e-4) / (spread + 1e-4)
    norm.weight.mul_(factor)
    norm.bias.sub_(mean).mul_(factor).add_(wanted_mean)
