"""Probabilities and metrics of single-label classification."""

import warnings

import numpy as np


def probabilities(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def metrics(logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """The first metric picks the best model. A target of -1 is a label that the model lacks, and is always missed."""
    from sklearn.metrics import f1_score, matthews_corrcoef  # takes seconds, and prediction needs none of it

    predicted = logits.argmax(1)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about sets with few rows per class
        f1 = f1_score(
            targets, predicted, labels=[1] if logits.shape[1] == 2 else None, average="macro", zero_division=0
        )
        mcc = matthews_corrcoef(targets, predicted)
    return {"accuracy": float(np.mean(predicted == targets)), "f1": float(f1), "mcc": float(mcc)}
