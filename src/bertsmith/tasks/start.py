"""The network that fine-tuning starts from, and the settings that it gets by default."""

from dataclasses import replace

import torch

from bertsmith.errors import InputError
from bertsmith.model.classifier import Classifier
from bertsmith.model.folder import Model
from bertsmith.options import FinetuneOptions

LEAST_STEPS = 200
MOST_EPOCHS = 20
MANY_STEPS_PER_EPOCH = 1000


def starting_network(model: Model, options: FinetuneOptions) -> Classifier:
    """A pooler or head that the model lacks is drawn at random."""
    spec, classes = model.config.spec, len(model.manifest.labels)
    if options.freeze > len(spec.heads):
        raise InputError(f"--freeze {options.freeze}: {model.name} has only {len(spec.heads)} layers.")
    if (rate := options.dropout) is not None:
        output_rate = rate if spec.attention_output_dropout else 0.0
        spec = replace(spec, hidden_dropout=rate, attention_dropout=rate, attention_output_dropout=output_rate)

    generator = torch.Generator().manual_seed(options.seed)
    new = {}
    for name, outputs in (("pooler", spec.hidden_size), ("head", classes)):
        new[f"{name}.weight"] = 0.02 * torch.randn(outputs, spec.hidden_size, generator=generator)
        new[f"{name}.bias"] = torch.zeros(outputs)
    network = Classifier(spec, classes).assign({**new, **model.weights})

    if options.freeze:
        network.encoder.embeddings.requires_grad_(False)
        network.encoder.layers[: options.freeze].requires_grad_(False)
    return network


def default_rate(hidden_size: int, *, random_head: bool) -> float:
    """Wider models need lower rates. A head that is already good needs a lower one than a random head."""
    return (2e-4 if random_head else 8e-5) * min(2.0, (384 / hidden_size) ** 1.5)


def default_epochs(steps_per_epoch: int) -> float:
    if steps_per_epoch >= MANY_STEPS_PER_EPOCH:
        return 2
    return min(MOST_EPOCHS, max(3, -(-LEAST_STEPS // steps_per_epoch)))
