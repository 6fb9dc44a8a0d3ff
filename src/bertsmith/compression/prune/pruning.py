"""Slices heads and neurons out of a network, and refits the remaining weights by least squares."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from bertsmith.compression.prune.calibration import Calibration
from bertsmith.errors import InputError
from bertsmith.model.classifier import Classifier
from bertsmith.model.encoder import Attention, Sublayer
from bertsmith.model.spec import Spec
from bertsmith.report.terminal import progress

Kept = list[Tensor]  # per sublayer from the bottom up, the indices of its remaining units

# The old weights count as much as this many tokens for each column that is fitted.
RIDGE = 0.1
RELATIVE_BIAS = "encoder.embeddings.relative_bias.weight"


def slice_units(network: Classifier, kept: Kept) -> Classifier:
    """Return a network with only the kept units. It shares the tensors that neither slicing nor `refit` changes."""
    heads, widths = (tuple(map(len, kept[kind::2])) for kind in (0, 1))
    if (heads, widths) != (network.spec.heads, network.spec.intermediate_sizes):
        network = _add_biases(network)
    names = {module: name for name, module in network.named_modules()}
    weights = network.state_dict()
    for (sublayer, _), units in zip(network.encoder.sublayers(), kept, strict=True):
        columns = _unit_columns(units, sublayer.unit_size)
        weights |= {f"{names[sublayer]}.{name}": each for name, each in sublayer.sliced_buffers(units).items()}
        for linear in sublayer.children():
            for name, weight in linear.named_parameters(names[linear]):
                if linear is sublayer.output:
                    weights[name] = weight[:, columns] if weight.ndim == 2 else weight + 0
                elif isinstance(linear, nn.Linear):
                    weights[name] = weight[columns]
    return network.with_spec(replace(network.spec, heads=heads, intermediate_sizes=widths)).assign(weights)


def _unit_columns(units: Tensor, unit_size: int) -> Tensor:
    """Return where these units' activations lie among those of their sublayer."""
    return (units[:, None] * unit_size + torch.arange(unit_size)).flatten()


def _add_biases(network: Classifier) -> Classifier:
    """Add zero biases where there are none, since a bias stands in for the mean of the pruned units."""
    if network.spec.attention_bias and network.spec.mlp_bias:
        return network
    biased = network.with_spec(replace(network.spec, attention_bias=True, mlp_bias=True))
    weights = network.state_dict()
    missing = {name: empty.shape for name, empty in biased.state_dict().items() if name not in weights}
    return biased.assign(weights | {name: torch.zeros(shape, device=network.device) for name, shape in missing.items()})


def pad_units(network: Classifier, spec: Spec) -> Classifier:
    """Pad a network with all-zero units to the shapes of `spec`. It computes the same function."""
    wide = network.with_spec(spec)
    weights = {name: torch.zeros(weight.shape) for name, weight in wide.state_dict().items()}
    for name, weight in (_heads_at_their_bias(network, spec) if spec.bias_columns else network.state_dict()).items():
        weights[name][tuple(map(slice, weight.shape))] = weight
    return wide.assign(weights)


def _heads_at_their_bias(network: Classifier, spec: Spec) -> dict[str, Tensor]:
    """Return the weights with each head moved to its column of the relative bias, of which unused columns go."""
    weights = network.state_dict()
    layers = {name: each for name, each in network.named_modules() if isinstance(each, Attention)}
    chosen = [weights.pop(f"{name}.bias_columns", torch.eye(each.units)) for name, each in layers.items()]
    used = torch.cat([each.nonzero()[:, 1] for each in chosen]).unique()
    if len(used) > spec.bias_columns or any(each.count_nonzero() != len(each) for each in chosen):
        raise InputError(
            f"transformers cannot hold this pruned MPNet: its heads use {len(used)} columns of the relative position "
            f"bias, and there each of the {spec.bias_columns} heads of a layer has one. Use --format onnx."
        )
    weights[RELATIVE_BIAS] = weights[RELATIVE_BIAS][:, used]
    for (name, sublayer), one_hot in zip(layers.items(), chosen, strict=True):
        places = _unit_columns(one_hot[:, used].nonzero()[:, 1], spec.head_size)
        for key, weight in sublayer.named_parameters(name):
            if not key.endswith(("norm.weight", "norm.bias", "output.bias")):
                axis, shape = int(weight is sublayer.output.weight), list(weight.shape)
                shape[axis] = len(used) * spec.head_size
                weights[key] = torch.zeros(shape).index_copy(axis, places, weight.detach())
    return weights


@torch.no_grad()
def refit(pruned: Classifier, original: Classifier, calibration: Calibration) -> None:
    """Fit each sublayer's output, from the bottom up, to the original's residual sum before the norm (as in K-prune).

    Each is fed by the pruned layers below it, so it also makes up for their errors. Both networks advance together,
    one sublayer at a time, which keeps memory independent of depth.
    """
    states = [original.encoder.embeddings(batch) for batch in calibration]
    targets = list(states)
    pairs = list(zip(pruned.encoder.sublayers(), original.encoder.sublayers(), strict=True))
    with progress("Refitting", len(pairs)) as show:
        for done, ((student, first_only), (teacher, _)) in enumerate(pairs, start=1):
            activations = refit_output(student, teacher, first_only, states, targets, calibration)
            for index, units in enumerate(activations):
                states[index] = student.merge(states[index], units)
            show(done, "")


def refit_output(
    student: Sublayer,
    teacher: Sublayer,
    first_only: bool,
    states: list[Tensor],
    targets: list[Tensor],
    calibration: Calibration,
    dimensions: list[int] | slice = slice(None),
) -> list[Tensor]:
    """Refit one sublayer's output matrix, and return the activations of its units.

    In place, `states` become the student's residuals, and `targets` the outputs of the teacher's sublayer.
    """
    activations, errors = [], []
    for index, batch in enumerate(calibration):
        residual, units = teacher.expand(targets[index], batch, first_only)
        target = residual + teacher.output(units)
        targets[index] = teacher.post_norm(target)
        states[index], units = student.expand(states[index], batch, first_only)
        activations.append(units)
        errors.append(target[:, dimensions] - states[index] - student.output(units))
    fit_residual(student.output, activations, errors)
    return activations


def fit_residual(linear: nn.Linear, inputs: list[Tensor], errors: list[Tensor]) -> None:
    """Add to a layer the ridge regression of its errors on its inputs. Each is a list of [tokens, width]."""
    tokens = sum(map(len, inputs))
    mean_input, mean_error = (torch.stack([x.sum(0) for x in part]).sum(0) / tokens for part in (inputs, errors))
    gram = mean_input.new_zeros(linear.in_features, linear.in_features, dtype=torch.float64)
    cross = gram.new_zeros(linear.in_features, linear.out_features)
    for x, error in zip(inputs, errors, strict=True):
        centred = x - mean_input
        gram += centred.T @ centred
        cross += centred.T @ error
    # Sized by the inputs' magnitude, not their variance: int8 noise would swamp a fit to a nearly constant input.
    gram.diagonal().add_(RIDGE * (gram.trace() / tokens + mean_input.square().sum()) + 1e-9)
    change = torch.linalg.solve(gram, cross).T.float()  # [hidden, inputs]
    linear.weight.add_(change)
    linear.bias.add_(mean_error - change @ mean_input)
