"""Timing work that a GPU does long after the host has asked for it."""

import time

import torch


class Timestamp:
    """A point in time; on a GPU, when this thread's stream gets here. Subtracting two gives seconds, and waits."""

    def __init__(self, device: torch.device) -> None:
        self._seconds, self.event = time.perf_counter(), None
        if device.type == "cuda":
            self.event = torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))

    def __sub__(self, earlier: "Timestamp") -> float:
        if self.event is None or earlier.event is None:
            return self._seconds - earlier._seconds
        earlier.event.synchronize()
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event) / 1000
