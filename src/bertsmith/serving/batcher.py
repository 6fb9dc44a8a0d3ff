"""Batches requests as they arrive. It has no timer: a batch is whatever came while the workers were busy."""

import asyncio
import logging
import math
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from bertsmith.errors import InputError
from bertsmith.inference.session import keep_to_one_core
from bertsmith.serving.protocol import Failure, RequestError

log = logging.getLogger(__name__)

BATCH_BYTES = 16_384  # of bodies; a larger batch is no faster, and all of it waits for its end
INLINE_BYTES = 512

Request = TypeVar("Request")
Reply = TypeVar("Reply")


class _Waiting(NamedTuple, Generic[Request, Reply]):
    request: Request
    size: int
    future: asyncio.Future[Reply | RequestError]


class Batcher(Generic[Request, Reply]):
    """Runs `answer` on batches of requests in worker threads. All its state belongs to the event loop's thread."""

    def __init__(
        self, answer: Callable[[Sequence[Request]], Sequence[Reply | RequestError]], workers: int, *, is_quick: bool
    ) -> None:
        """With `is_quick`, a small batch takes less time than waking a worker, so the loop runs it if it is alone."""
        self._answer, self.workers, self._idle = answer, workers, workers
        self._inline_bytes = INLINE_BYTES if is_quick else -1
        self._pool = ThreadPoolExecutor(workers, "bertsmith-batch")
        self._queue: deque[_Waiting[Request, Reply]] = deque()

    async def submit(self, request: Request, size: int) -> Reply | RequestError:
        """Wait for the reply to a request whose body has `size` bytes."""
        loop = asyncio.get_running_loop()
        if self._idle and not self._queue:
            loop.call_soon(self._dispatch)  # after the other requests that the loop has already read
        self._queue.append(_Waiting(request, size, future := loop.create_future()))
        return await future

    def close(self) -> None:
        self._pool.shutdown()

    def _dispatch(self) -> None:
        """Share the waiting requests among the idle workers."""
        while self._idle and self._queue:
            batch = self._take(math.ceil(len(self._queue) / self._idle))
            alone = self._idle == self.workers and not self._queue
            self._idle -= 1
            if alone and sum(each.size for each in batch) <= self._inline_bytes:
                keep_to_one_core()  # waking the other cores would take as long, too
                self._finish(batch, self._answer_or_split([each.request for each in batch]))
            else:
                self._pool.submit(self._work, batch, alone)

    def _take(self, most: int) -> list[_Waiting[Request, Reply]]:
        batch = [self._queue.popleft()]
        room = BATCH_BYTES - batch[0].size
        while len(batch) < most and (room := room - self._queue[0].size) >= 0:
            batch.append(self._queue.popleft())
        return batch

    def _work(self, batch: list[_Waiting[Request, Reply]], alone: bool) -> None:
        keep_to_one_core(not alone)
        replies = self._answer_or_split([each.request for each in batch])
        batch[0].future.get_loop().call_soon_threadsafe(self._finish, batch, replies)

    def _answer_or_split(self, requests: Sequence[Request]) -> Sequence[Reply | RequestError]:
        """Answer a batch, or if it fails each half, until only the requests that cause the failure are left."""
        try:
            return self._answer(requests)
        except BaseException as error:  # a panic in tokenizers is no Exception
            if len(requests) == 1:
                return [_explain(error)]
        half = len(requests) // 2
        return [*self._answer_or_split(requests[:half]), *self._answer_or_split(requests[half:])]

    def _finish(self, batch: list[_Waiting[Request, Reply]], replies: Sequence[Reply | RequestError]) -> None:
        self._idle += 1
        self._dispatch()
        for waiting, reply in zip(batch, replies, strict=True):
            if not waiting.future.cancelled():
                waiting.future.set_result(reply)


def _explain(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return RequestError(error.failure, str(error))  # without its traceback, which holds the tokens
    if isinstance(error, InputError):
        return RequestError(Failure.UNREADABLE, str(error))
    # Its message may quote the text, so only the text's sender gets that.
    name, place = type(error).__name__, traceback.extract_tb(error.__traceback__)[-1]
    log.error(f"The model failed on a request: {name} in {place.filename}, line {place.lineno}.")
    return RequestError(Failure.MODEL_FAILED, f"The model failed: {error!a:.300}")
