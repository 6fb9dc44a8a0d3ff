"""Makes a classifier read the mean of its tokens, in a way that transformers runs too.

BERT's head reads the first token, which in a frozen sentence encoder says far less than the mean does. A few rows
cannot teach it better. A last layer whose attention is even puts the mean there, and its norm gives it a fixed length.
"""

from dataclasses import replace

import torch

from bertsmith.model.io.folder import Model

MEAN_WEIGHT = 32.0  # beside the first token's own state, which the residual adds


def can_pool_mean(model: Model) -> bool:
    """Tell whether the head reads the mean, or can be made to. A pruned or pre-norm layer cannot replace a state."""
    return _pools_mean(model) or (model.config.is_stock and not model.spec.norm_first)


def with_mean_pooling(model: Model) -> Model:
    """Add the pooling layer, unless the head reads the mean already."""
    if _pools_mean(model):
        return model
    layers = len(model.spec.heads)
    model, prefix = model.with_layers([*range(layers), layers - 1]), f"encoder.layers.{layers}."
    added = {
        name: torch.full_like(weight, float(name.endswith("norm.weight")))
        for name, weight in model.weights.items()
        if name.startswith(prefix)
    }
    identity = torch.eye(model.spec.hidden_size)
    added |= {f"{prefix}attention.value.weight": identity, f"{prefix}attention.output.weight": MEAN_WEIGHT * identity}
    return replace(model, weights={**model.weights, **added})


def _pools_mean(model: Model) -> bool:
    """Queries and keys of zero give each other no gradient, so a pooling layer is still known after training."""
    query = model.weights[f"encoder.layers.{len(model.spec.heads) - 1}.attention.query.weight"]
    return model.spec.mean_pooling or (query.numel() > 0 and not query.any())
