"""Slicing units out of a model, and refitting what is left so that it does their work."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from bertsmith.compression.prune.calibration import Calibration
from bertsmith.model.classifier import Classifier
from bertsmith.model.encoder import Sublayer
from bertsmith.model.spec import Spec
from bertsmith.report.terminal import progress

Kept = list[Tensor]  # per sublayer from the bottom up, the indices of its remaining units

# The old weights count as much as this many tokens for each column that is fitted.
RIDGE = 0.1


def sliced(network: Classifier, kept: Kept) -> Classifier:
    """A smaller network. It shares with the original the tensors that neither slicing nor `refit` changes."""
    heads, widths = (tuple(map(len, kept[kind::2])) for kind in (0, 1))
    if (heads, widths) != (network.spec.heads, network.spec.widths):
        network = _with_biases(network)
    names = {module: name for name, module in network.named_modules()}
    weights = network.state_dict()
    for (sublayer, _), units in zip(network.encoder.sublayers(), kept, strict=True):
        columns = (units[:, None] * sublayer.unit_size + torch.arange(sublayer.unit_size)).flatten()
        for linear in sublayer.children():
            for name, weight in linear.named_parameters(names[linear]):
                if linear is sublayer.output:
                    weights[name] = weight[:, columns] if weight.ndim == 2 else weight + 0
                elif isinstance(linear, nn.Linear):
                    weights[name] = weight[columns]
    return Classifier(replace(network.spec, heads=heads, widths=widths), network.head.out_features).assign(weights)


def _with_biases(network: Classifier) -> Classifier:
    """A bias stands in for the mean of the units that are gone. A network without any gets zeros."""
    if network.spec.attention_bias and network.spec.mlp_bias:
        return network
    biased = Classifier(replace(network.spec, attention_bias=True, mlp_bias=True), network.head.out_features)
    weights = network.state_dict()
    lacking = {name: empty.shape for name, empty in biased.state_dict().items() if name not in weights}
    return biased.assign(weights | {name: torch.zeros(shape, device=network.device) for name, shape in lacking.items()})


def padded(network: Classifier, spec: Spec) -> Classifier:
    """The same function in the wider shapes of `spec`: the added units have only zeros."""
    wide = Classifier(spec, network.head.out_features)
    weights = {name: torch.zeros(weight.shape) for name, weight in wide.state_dict().items()}
    for name, weight in network.state_dict().items():
        weights[name][tuple(map(slice, weight.shape))] = weight
    return wide.assign(weights)


@torch.no_grad()
def refit(pruned: Classifier, original: Classifier, calibration: Calibration) -> None:
    """From the bottom up, fits each sublayer's output to the original's sum before the norm (as K-prune does).

    Each is fed by the pruned layers below it, so it also makes up for their errors. Both networks advance together,
    one sublayer at a time, which keeps memory independent of depth.
    """
    states = [original.encoder.embeddings(batch) for batch in calibration]
    wanted = list(states)
    pairs = list(zip(pruned.encoder.sublayers(), original.encoder.sublayers(), strict=True))
    with progress("Refitting", len(pairs)) as show:
        for done, ((ours, first_only), (theirs, _)) in enumerate(pairs, start=1):
            activations = refit_output(ours, theirs, first_only, states, wanted, calibration)
            for index, units in enumerate(activations):
                states[index] = ours.merge(states[index], units)
            show(done, "")


def refit_output(
    ours: Sublayer,
    theirs: Sublayer,
    first_only: bool,
    states: list[Tensor],
    wanted: list[Tensor],
    calibration: Calibration,
    dimensions: list[int] | slice = slice(None),
) -> list[Tensor]:
    """Returns our units' activations. In place, `states` become our residuals, and `wanted` their sublayer's output."""
    activations, errors = [], []
    for index, batch in enumerate(calibration):
        residual, units = theirs.expand(wanted[index], batch, first_only)
        target = residual + theirs.output(units)
        wanted[index] = theirs.leaving(target)
        states[index], units = ours.expand(states[index], batch, first_only)
        activations.append(units)
        errors.append(target[:, dimensions] - states[index] - ours.output(units))
    correct(ours.output, activations, errors)
    return activations


def correct(linear: nn.Linear, inputs: list[Tensor], errors: list[Tensor]) -> None:
    """Adds the ridge regression of the errors on the inputs. Each is a list of [tokens, width]."""
    tokens = sum(map(len, inputs))
    mean_input, mean_error = (torch.stack([x.sum(0) for x in part]).sum(0) / tokens for part in (inputs, errors))
    gram = mean_input.new_zeros(linear.in_features, linear.in_features, dtype=torch.float64)
    cross = gram.new_zeros(linear.in_features, linear.out_features)
    for x, error in zip(inputs, errors, strict=True):
        centred = x - mean_input
        gram += centred.T @ centred
        cross += centred.T @ error
    # Sized by the inputs' magnitude, not their variance: int8 would drown a fit to the ripples of a steady input.
    gram.diagonal().add_(RIDGE * (gram.trace() / tokens + mean_input.square().sum()) + 1e-9)
    change = torch.linalg.solve(gram, cross).T.float()  # [hidden, inputs]
    linear.weight.add_(change)
    linear.bias.add_(mean_error - change @ mean_input)
