"""The network that fine-tuning starts from, and the settings that it gets by default."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from bertsmith.model.classifier import Classifier
from bertsmith.model.io.folder import Model
from bertsmith.model.spec import Spec
from bertsmith.tasks.head import TaskHead
from bertsmith.training.updates import full_name

HEAD_SPREAD = 0.02
SIGN_RATE_SHARE = 0.4  # a vote moves a weight by the whole rate, and AdamW by a fraction of it
LEAST_STEPS = 200
ENOUGH_STEPS = 400  # a good probe shortens no run below this
MOST_EPOCHS = 20
MANY_STEPS_PER_EPOCH = 1000
ERROR_PER_EPOCH = 0.1


def starting_network(
    model: Model,
    task_head: TaskHead,
    *,
    seed: int,
    dropout: float | None = None,
    freeze: int = 0,
    from_scratch: bool = False,
) -> Classifier:
    """Weights that the model lacks are drawn at random. The head counts in the objective's unit."""
    spec, classes = model.config.spec, len(model.manifest.labels)
    network = Classifier(with_dropout(spec, dropout), classes)
    generator = torch.Generator().manual_seed(seed)
    spread = model.config.stock["initializer_range"] if from_scratch else HEAD_SPREAD
    weights = {
        name: drawn(name, empty.shape, spread, generator)
        for name, empty in network.state_dict().items()
        if name not in model.weights or not name.startswith("encoder.")
    }
    weights["head.bias"] += task_head.centre / task_head.unit
    weights |= {name: w / task_head.unit if name.startswith("head.") else w for name, w in model.weights.items()}
    unfreeze(network.assign(weights))

    if model.manifest.fixed_vectors and not from_scratch:
        network.encoder.embeddings.words.requires_grad_(False)
    if freeze:
        network.encoder.embeddings.requires_grad_(False)
        network.encoder.layers[:freeze].requires_grad_(False)
    return network


def unfreeze(network: nn.Module) -> None:
    for weight in network.parameters():
        weight.requires_grad_(weight.numel() > 0)  # DDP would wait for the gradient of an emptied sublayer


def scale_head(network: Classifier, factor: float) -> None:
    """Between an objective's unit and the file's own."""
    for weight in network.head.parameters():
        weight.detach().mul_(factor)


def with_dropout(spec: Spec, rate: float | None) -> Spec:
    if rate is None:
        return spec
    output_rate = rate if spec.attention_output_dropout else 0.0
    spec = spec if spec.neuron_dropout is None else replace(spec, neuron_dropout=rate)
    return replace(spec, hidden_dropout=rate, attention_dropout=rate, attention_output_dropout=output_rate)


def drawn(name: str, shape: torch.Size, spread: float, generator: torch.Generator) -> Tensor:
    if len(shape) > 1:
        return spread * torch.randn(shape, generator=generator)
    return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)


def default_lr(hidden_size: int, exchange: str, *, random_head: bool) -> float:
    """Wider models need lower rates. A head that is already good needs a lower one than a random head."""
    share = SIGN_RATE_SHARE if full_name(exchange) == "signsgd" else 1
    return share * (2e-4 if random_head else 8e-5) * min(2.0, (384 / hidden_size) ** 1.5)


def default_epochs(steps_per_epoch: int, probe_score: float | None = None) -> float:
    """What training can gain is a share of the error that the probe leaves, so little error is worth few epochs."""
    most = 2 if steps_per_epoch >= MANY_STEPS_PER_EPOCH else 3
    worth: float = most if probe_score is None else round(min(most, (1 - probe_score) / ERROR_PER_EPOCH))
    worth = max(1, worth, min(most, ENOUGH_STEPS / steps_per_epoch))
    return min(MOST_EPOCHS, worth if worth * steps_per_epoch >= LEAST_STEPS else -(-LEAST_STEPS // steps_per_epoch))
