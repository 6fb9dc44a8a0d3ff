"""Compressions with made-up figures, of about the size of DistilBERT's on SST-2."""

import math
import random

from bertsmith.results import Candidate, CascadePoint, CompressResult, LinearBaseline, Measurement, Shape


def shape(heads, widths, **changes):
    values = {
        "hidden_size": 384,
        "vocab_size": 30_522,
        "weights_bytes": 4 * (23_800_000 + 196_608 * sum(heads) + 1_536 * sum(widths)),
        "bits": (32,) * len(heads),
        "density": (1,) * len(heads),
    }
    return Shape(heads=heads, widths=widths, **values | changes)


def measurements(old, new, **changes):
    """`before` and `after`, with these metrics."""
    return {
        "before": Measurement(metrics=old, bytes=267_900_000, examples_per_second=112, latency_ms=14.2, **changes),
        "after": Measurement(metrics=new, bytes=30_400_000, examples_per_second=818, latency_ms=2.31, **changes),
    }


def compression(compressed=None, **changes):
    """Pruned in rounds. One layer is gone, and two sublayers are empty."""
    compressed = compressed or shape((7, 5, 0, 4, 2), (1024, 640, 320, 0, 96))
    tried = [(2.1, 0.9094, 0, True), (3.9, 0.9083, 300, True), (9.6, 0.8865, 600, False), (7.2, 0.9037, 1200, True)]
    values = {
        **measurements({"accuracy": 0.9106, "f1": 0.9104}, {"accuracy": 0.9025, "f1": 0.9021}),
        "speedup": 7.3,
        "target_met": True,
        "agreement": 0.962,
        "drop_interval": (-0.004, 0.021),
        "int8": True,
        "heads": compressed.heads,
        "widths": compressed.widths,
        "steps": 1200,
        "train_seconds": 754.0,
        "candidates": tuple(
            Candidate(name=f"round {number}", speedup=speedup, score=score, steps=steps, accepted=accepted)
            for number, (speedup, score, steps, accepted) in enumerate([*tried, (7.6, 0.9014, 1200, None)], 1)
        ),
        "original": shape((12,) * 6, (3072,) * 6),
        "compressed": compressed,
        "layers": (0, 1, 2, 4, 5),
    }
    return CompressResult(**values | changes)


def from_recipe(**changes):
    """Two layers, ternary and sparse, with a third of the vocabulary."""
    stored = {"bits": (2, 4.5), "density": (0.4, 1), "vocab_size": 10_174, "weights_bytes": 9_100_000}
    values = {
        "candidates": (),
        "layers": (1, 5),
        "metrics_before_cleaning": {"accuracy": 0.9037, "f1": 0.9033, "f1/PER": 0.5},
        "metrics_after_cleaning": {"accuracy": 0.9025, "f1": 0.9021, "f1/PER": 0.5},
    }
    return compression(shape((12, 6), (3072, 3072), **stored), **values | changes)


def training_log(rounds=(300, 300, 600), every=10, metric="accuracy"):
    """`rounds` are their lengths in steps."""
    lines, noise, start = [], random.Random(0), 0
    for number, length in enumerate(rounds, 1):
        for step in range(every, length + 1, every):
            damage = number * (0.3 + math.exp(-5 * step / length))
            scales = {"loss/soft": 0.08, "loss/hard": 0.2, "loss/hidden_mse": 0.009}
            terms = {name: scale * damage * noise.uniform(0.8, 1.2) for name, scale in scales.items()}
            lines.append({"step": start + step, "round": number, "loss": sum(terms.values()), "lr": 1e-4, **terms})
            if step % 100 == 0 or step == length:
                lines[-1] |= {metric: 0.912 - 0.01 * damage, f"teacher_{metric}": 0.9106}
        start += length
    return lines


def cascade(**changes):
    """About what Banking77 gives, with a test file. A text takes 0.03 ms outside the graph."""

    def side(validation, test, size, graph, latency):
        return Measurement(
            metrics={"accuracy": validation},
            test_metrics={"accuracy": test},
            bytes=size,
            examples_per_second=graph,
            texts_per_second=1 / (1 / graph + 3e-5),
            latency_ms=latency,
        )

    def speedup(deferred):
        return 1 / (1 / 100 + deferred / 2)

    scores = {0: 0.914, 0.02: 0.921, 0.05: 0.927, 0.08: 0.931, 0.15: 0.935, 0.3: 0.934, 0.5: 0.933, 1: 0.932}
    tried = [("int8 encoder", 2, 0.932, 0, True), ("student", 100, 0.914, 2500, False)]
    values = {
        "before": side(0.933, 0.929, 90_900_000, 300, 5.1),
        "after": side(0.931, 0.927, 27_400_000, 6000, 0.11),
        "speedup": 20,
        "method": "cascade",
        "deferred": 0.08,
        "all_deferred_per_second": 588,
        "cascade_curve": tuple(CascadePoint(deferred=d, speedup=speedup(d), score=each) for d, each in scores.items()),
        "baseline": LinearBaseline(score=0.902, test_score=0.909, texts_per_second=10_200),
        "test_drop_interval": (-0.003, 0.007),
        "candidates": tuple(
            Candidate(name=name, speedup=gain, score=score, steps=steps, accepted=accepted)
            for name, gain, score, steps, accepted in [*tried, ("student, 8% deferred", 20, 0.931, 2500, True)]
        ),
        "steps": 2500,
        "train_seconds": 41.0,
    }
    return compression(**values | changes)


def student(**changes):
    return cascade(**{"method": "student", "deferred": 0, "all_deferred_per_second": None} | changes)
