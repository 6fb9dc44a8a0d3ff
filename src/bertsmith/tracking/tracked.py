"""What a run sends to its trackers: its options, its log line by line, and the figures of its result."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bertsmith.choices import Tracker
from bertsmith.errors import InputError
from bertsmith.tracking.clients import CLIENTS, EVENTS_FOLDER, EVENTS_SUFFIX, Point, Status
from bertsmith.tracking.relay import Relay

log = logging.getLogger(__name__)


def check_installed(trackers: Sequence[Tracker]) -> None:
    """Refuse a tracker whose package is missing, without importing it."""
    for tracker in trackers:
        spec = find_spec(CLIENTS[tracker].module)
        if not (spec and spec.origin):  # any folder of that name is found, with no origin
            raise InputError(
                f"--track {tracker} needs a package that is not installed: pip install {CLIENTS[tracker].package}"
            )


class Tracked:
    """A run's trackers. A resumed run is new to them and gets the whole log, so they may change between attempts."""

    def __init__(self, trackers: Sequence[Tracker], out: Path, options: Mapping[str, Any]) -> None:
        self._trackers, self._out, self._options = list(dict.fromkeys(trackers)), out, options
        self._relays: list[Relay] | None = None
        self._step = 0

    def follow(self, lines: Sequence[Mapping[str, float]]) -> None:
        """Send the new lines of metrics.jsonl. Each round of a compression gives the earlier ones again."""
        new = [line for line in lines if line["step"] > self._step]
        self._send([(name, line[name], int(line["step"])) for line in new for name in line if name != "step"])
        self._step = int(new[-1]["step"]) if new else self._step

    def conclude(self, result: Mapping[str, Any]) -> None:
        """Send the result's numbers, and end the run as finished."""
        self._send([(name, value, self._step) for name, value in _flatten_numbers("result", result)])
        self.close("finished")

    def close(self, status: Status) -> None:
        Relay.close(self._relays or (), status)

    def _send(self, points: Sequence[Point]) -> None:
        if self._relays is None:  # only now is the folder this run's
            self._relays = self._start()
        for relay in self._relays:
            relay.send(points)

    def _start(self) -> list[Relay]:
        if self._options["overwrite"] or "tensorboard" in self._trackers:
            for earlier in (self._out / EVENTS_FOLDER).glob(f"events.out.tfevents.*{EVENTS_SUFFIX}"):
                earlier.unlink(missing_ok=True)
        if self._trackers:
            log.info(f"Tracking with {' and '.join(self._trackers)}")
        shown = {name: str(value) for name, value in self._options.items() if value not in (None, [])}
        return [Relay(tracker, self._out, shown) for tracker in self._trackers]


def _flatten_numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Yield the numbers in a nested result, each under its path."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten_numbers(f"{name}/{key}", item)
    elif isinstance(value, int | float):
        yield name, float(value)
