"""A profile with made-up figures, of about the size of MiniLM-L6's on two CPU processes."""

import numpy as np

from bertsmith.results import Breakdown, ExchangeTiming, Forecast, ProfileResult

FORWARD_MS, BACKWARD_MS, OPTIMIZER_MS = 95.0, 180.0, 25.0
# Megabytes sent, and milliseconds to encode and decode.
COSTS = {
    "none": (0, 0), "allreduce": (47, 0), "fp16": (23.5, 14), "bf16": (23.5, 11), "ps": (94, 4),
    "powersgd:4": (0.8, 60), "topk:0.01": (0.94, 22), "topk-global:0.01": (0.94, 30), "mstopk:0.01": (0.94, 75),
    "randomk:0.1": (4.7, 18), "signsgd": (1.5, 12), "local:16": (2.9, 3),
}  # fmt: skip


def _step_ms(name, mbit, processes=2):
    megabytes, codec_ms = COSTS[name]
    copies = processes - 1 if "topk" in name or name in ("ps", "signsgd") else 2 * (processes - 1) / processes
    return FORWARD_MS + BACKWARD_MS + OPTIMIZER_MS + codec_ms + copies * megabytes * 8000 / mbit


def _timing(name, overlap, mbit):
    megabytes, codec_ms = COSTS[name]
    step = _step_ms(name, mbit) - overlap * min(120, megabytes * 5000 / mbit)
    return ExchangeTiming(
        name=name,
        overlap=overlap,
        step_ms=1.04 * step,
        predicted_step_ms=step,
        bytes_per_step=int(megabytes * 1e6),
        break_even_mbit=(47 - megabytes) * 8000 / codec_ms / (1 + 0.3 * overlap) if 0 < megabytes < 47 else None,
        breakdown=Breakdown(
            forward_ms=FORWARD_MS,
            backward_ms=BACKWARD_MS,
            encode_ms=0.7 * codec_ms,
            communicate_ms=megabytes * 8000 / mbit,
            decode_ms=0.3 * codec_ms,
            optimizer_ms=OPTIMIZER_MS,
        ),
    )


def profile(mbit=95.6, **changes):
    serial_only = ("none", "topk-global:0.01")
    modes = [(name, overlap) for name in COSTS for overlap in (True, False) if not (overlap and name in serial_only)]
    values = {
        "model": "sentence-transformers/all-MiniLM-L6-v2",
        "processes": 2,
        "device": "cpu",
        "batch_size": 32,
        "tokens_per_step": 512.4,
        "parameters": 22_742_861,
        "latency_ms": 0.21,
        "bandwidth_mbit": mbit,
        "exchanges": [_timing(name, overlap, mbit) for name, overlap in modes],
        "recommended": "topk:0.01",
        "recommended_overlap": True,
        "reason": "All-reduce spends most of each step waiting for the link.",
        "forecasts": [
            Forecast(
                processes=count, bandwidth_mbit=rate, step_ms={name: _step_ms(name, rate, count) for name in COSTS}
            )
            for count in (2, 4, 8, 16)
            for rate in np.geomspace(10, 100_000, 25).tolist()
        ],
    }
    return ProfileResult(**values | changes)


def one_process():
    exchanges = [_timing("none", False, 1)]
    return profile(processes=1, latency_ms=None, bandwidth_mbit=None, exchanges=exchanges, recommended="allreduce")
