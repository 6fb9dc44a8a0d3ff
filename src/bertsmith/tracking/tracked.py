"""What a run sends to its trackers: its options, its log line by line, and the figures of its result."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bertsmith.errors import InputError
from bertsmith.options import Tracker
from bertsmith.tracking.clients import CLIENTS, EVENTS_FOLDER, EVENTS_SUFFIX, Point, Status
from bertsmith.tracking.relay import Relay

log = logging.getLogger(__name__)


def check_installed(trackers: Sequence[Tracker]) -> None:
    for tracker in trackers:
        found = find_spec(CLIENTS[tracker].module)
        if not (found and found.origin):  # any folder of that name is found, with no origin
            raise InputError(
                f"--track {tracker} needs a package that is not installed: pip install {CLIENTS[tracker].package}"
            )


class Tracked:
    """A resumed run is a new one to the trackers, and gets the whole log: so they may change, or have failed before."""

    def __init__(self, trackers: Sequence[Tracker], out: Path, options: Mapping[str, Any]) -> None:
        self._trackers, self._out, self._options = list(dict.fromkeys(trackers)), out, options
        self._relays: list[Relay] | None = None
        self._step = 0

    def follow(self, lines: Sequence[Mapping[str, float]]) -> None:
        """The lines of metrics.jsonl, of which each round of a compression gives the earlier ones again."""
        new = [line for line in lines if line["step"] > self._step]
        self._send([(name, line[name], int(line["step"])) for line in new for name in line if name != "step"])
        self._step = int(new[-1]["step"]) if new else self._step

    def conclude(self, result: Mapping[str, Any]) -> None:
        self._send([(name, value, self._step) for name, value in _figures("result", result)])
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


def _figures(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _figures(f"{name}/{key}", item)
    elif isinstance(value, int | float):
        yield name, float(value)
