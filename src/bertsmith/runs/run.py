"""The start and the end of every verb that trains: joining the other processes, and the run that they share."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any, Protocol, Self, TypeVar, cast

import torch

from bertsmith.choices import Tracker
from bertsmith.distributed.joining import join_world
from bertsmith.distributed.world import World
from bertsmith.flags import as_list
from bertsmith.inference.hub import pinned_commits
from bertsmith.options import CompressOptions, ExchangeOptions, FinetuneOptions, PretrainOptions, ProfileOptions
from bertsmith.runs.folder import RunFolder
from bertsmith.runs.hub_commits import commits_to_resume, record_commits
from bertsmith.runs.record import stored_options
from bertsmith.tracking.tracked import Tracked, check_installed
from bertsmith.training.device import choose_device, choose_dtype
from bertsmith.training.metrics_log import forward_metrics
from bertsmith.training.plan import check_exchange

log = logging.getLogger(__name__)

RunOptions = FinetuneOptions | CompressOptions | PretrainOptions | ProfileOptions
Result = TypeVar("Result")
Written = TypeVar("Written", covariant=True)


class Output(Protocol[Written]):
    def write(self, run: RunFolder[Any]) -> Written:
        """Leave the run's files in its folder, and return its result."""


@contextmanager
def join_processes(verb: str, options: RunOptions) -> Iterator[World]:
    """Join the processes of torchrun or --workers, if any. In the block, a Hub name keeps to one commit."""
    device = choose_device(options.device)
    dtype = choose_dtype(options.precision, device)
    exchange = check_exchange(options) if isinstance(options, ExchangeOptions) else None
    exchanges = exchange not in ("allreduce", "auto")
    with (
        torch.inference_mode(False),  # whatever block the caller is in
        join_world(device, dtype, options.workers, options.timeout, exchanges=exchanges) as world,
        pinned_commits(commits_to_resume(verb, options, world)),
    ):
        if exchange and world.gradients and world.size == 1:
            log.warning(f"With one process, --exchange {exchange} saves no time. Add --workers, or leave it out.")
        with world.share_errors():
            check_installed(_trackers(options) if world.first else [])
        yield world


class Run(RunFolder[Result]):
    """A run folder whose metrics also go to the trackers."""

    def __init__(
        self,
        verb: str,
        options: RunOptions,
        fingerprints: Mapping[str, Any],
        kind: type[Result],
        files: Sequence[str],
        world: World,
    ) -> None:
        super().__init__(verb, options, fingerprints, kind, files, world)
        self._trackers, self._log_listener = _trackers(options), ExitStack()
        self._tracked = Tracked(self._trackers, self.path, stored_options(options))

    def __enter__(self) -> Self:
        super().__enter__()
        if self.earlier_result and self._trackers:
            log.info(f"Nothing is trained, so nothing is sent to {' or '.join(self._trackers)}.")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._log_listener.close()
            if error:
                self._tracked.close("killed" if isinstance(error, KeyboardInterrupt) else "failed")
        finally:
            super().__exit__(kind, error, traceback)

    def start(self) -> None:
        record_commits(self)
        if self.world.first:
            self._log_listener.enter_context(forward_metrics(self._tracked.follow))
        super().start()

    def save(self, output: Output[Result] | None) -> Result:
        """Write the output and end the run. Only the first process needs to have one."""
        with self.world.share_errors(no_timeout=True):
            written = output.write(self) if output and self.world.first else None
        result = self.finish(written)
        self.world.run_on_first(lambda: self._tracked.conclude(asdict(cast(Any, result))), no_timeout=True)
        return result


def _trackers(options: RunOptions) -> list[Tracker]:
    return cast(list[Tracker], as_list(getattr(options, "track", ())))
