"""The network that fine-tuning starts from, and its default hyperparameters."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from bertsmith.distributed.world import World
from bertsmith.model.classifier import Classifier
from bertsmith.model.io.folder import Model
from bertsmith.model.spec import Spec
from bertsmith.tasks.head import TaskHead
from bertsmith.training.optimizer import BETA1, HEAD
from bertsmith.training.updates import delays_gradients, full_name
from bertsmith.training.weights import WORDS

HeadStart = Literal["random", "probe", "trained"]

HEAD_STD = 0.02
SIGNSGD_LR_FACTOR = 0.4  # signSGD moves a weight by the whole learning rate, and AdamW by a fraction of it
NOISY_LR_FACTOR = 1.5  # bursts of gradient raise AdamW's variance, and signs at a low momentum often cancel
LOW_BETA1 = 0.6
LOW_BETA1_KINDS = ("signsgd", "local", "sparseloco")
PROBE_LR_FACTOR = 2  # under a probe the encoder has yet to learn the task, and no noise from the head upsets it
# At the encoder's rate, a short run ends before a new head's weights have grown, or followed the encoder's changes.
HEAD_LR_FACTORS: dict[HeadStart, float] = {"random": 20, "probe": 10, "trained": 1}
MAX_WORDS_LR_FACTOR = 4
MAX_WIDTH_FACTOR = 2.0
MAX_SUPERVISED_WIDTH_FACTOR = 5.0  # about that of a width of 128, which learns labels far too slowly at 2
MIN_STEPS = 200
ENOUGH_STEPS = 400  # a good probe shortens no run below this
MAX_EPOCHS = 20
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
    """Build a trainable network, and draw the weights that the model lacks. The head is in `task_head`'s unit."""
    spec, classes = model.spec, len(model.manifest.labels)
    network = Classifier(with_dropout(spec, dropout), classes)
    generator = torch.Generator().manual_seed(seed)
    std = model.config.stock["initializer_range"] if from_scratch else HEAD_STD
    weights = {
        name: init_weight(name, empty.shape, std, generator)
        for name, empty in network.state_dict().items()
        if name not in model.weights or not name.startswith("encoder.")
    }
    weights["head.bias"] += task_head.centre / task_head.unit
    weights |= {name: w / task_head.unit if name.startswith("head.") else w for name, w in model.weights.items()}
    if added := classes - len(weights["head.bias"]):  # the new classes of a head that is kept
        for name in ("head.weight", "head.bias"):
            weights[name] = torch.cat([weights[name], weights[name].mean(0).expand(added, *weights[name].shape[1:])])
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
    """Multiply the head's outputs, to convert between the task head's unit and the labels' own."""
    for weight in network.head.parameters():
        weight.detach().mul_(factor)


def with_dropout(spec: Spec, dropout: float | None) -> Spec:
    """Set every dropout that the architecture has. None keeps the model's own."""
    if dropout is None:
        return spec
    output_dropout = dropout if spec.attention_output_dropout else 0.0
    spec = spec if spec.neuron_dropout is None else replace(spec, neuron_dropout=dropout)
    return replace(spec, hidden_dropout=dropout, attention_dropout=dropout, attention_output_dropout=output_dropout)


def init_weight(name: str, shape: torch.Size, std: float, generator: torch.Generator) -> Tensor:
    """Initialize a weight: normal for a matrix, zeros for a bias, and ones for a norm's scale."""
    if len(shape) > 1:
        return std * torch.randn(shape, generator=generator)
    return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)


def lr_factor(exchange: str) -> float:
    """Return the factor by which a gradient exchange changes the default learning rate."""
    return SIGNSGD_LR_FACTOR if full_name(exchange) == "signsgd" else 1


def default_beta1(exchange: str, world: World) -> float:
    """Choose the momentum. The usual one overshoots where gradients wait, or outer steps or signs lengthen a step."""
    kind = exchange.partition(":")[0]
    if delays_gradients(exchange, world):
        return 0.0 if kind == "randomk" else LOW_BETA1  # at random, even the largest entries wait
    return LOW_BETA1 if kind in LOW_BETA1_KINDS else BETA1


def default_lr(hidden_size: int, exchange: str, *, random_head: bool, most: float = MAX_WIDTH_FACTOR) -> float:
    """Choose a peak learning rate: lower for a head that is already good, and up to `most` times higher if narrow."""
    return lr_factor(exchange) * (2e-4 if random_head else 8e-5) * min(most, (384 / hidden_size) ** 1.5)


def supervised_lr(hidden_size: int, exchange: str, world: World, head: HeadStart) -> float:
    """Choose the peak learning rate that goes with `default_beta1`, for training on labels."""
    lr = default_lr(hidden_size, exchange, random_head=head == "random", most=MAX_SUPERVISED_WIDTH_FACTOR)
    lr *= PROBE_LR_FACTOR if head == "probe" else 1
    name = full_name(exchange)
    return NOISY_LR_FACTOR * lr if name == "signsgd" or delays_gradients(name, world) else lr


def default_lr_factors(head: HeadStart, exchange: str, world: World) -> dict[str, float]:
    """Choose the weights that learn faster than `supervised_lr`, by the start of their names.

    Under sparseloco a rare word changes in one process only, and the mean over all would shrink that change.
    """
    words = min(world.size, MAX_WORDS_LR_FACTOR) if exchange.startswith("sparseloco") else 1
    return {HEAD: HEAD_LR_FACTORS[head], WORDS: words}


def default_epochs(steps_per_epoch: int, probe_score: float | None = None) -> float:
    """Choose the number of epochs: the less error the probe leaves, the less training can gain."""
    max_epochs = 2 if steps_per_epoch >= MANY_STEPS_PER_EPOCH else 3
    epochs: float = max_epochs if probe_score is None else round(min(max_epochs, (1 - probe_score) / ERROR_PER_EPOCH))
    epochs = max(1, epochs, min(max_epochs, ENOUGH_STEPS / steps_per_epoch))
    return min(MAX_EPOCHS, epochs if epochs * steps_per_epoch >= MIN_STEPS else -(-MIN_STEPS // steps_per_epoch))
