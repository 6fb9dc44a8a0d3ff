"""bertsmith serve"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bertsmith.api.load import load_model
from bertsmith.api.verb import verb
from bertsmith.options import ServeOptions
from bertsmith.serving.server import listen, serving

log = logging.getLogger(__name__)


@verb(ServeOptions)
def serve(options: ServeOptions) -> None:
    with start(options) as (_, wait_for_signal):
        wait_for_signal()


@contextmanager
def start(options: ServeOptions) -> Iterator[tuple[str, Callable[[], None]]]:
    """Serve during the block. Yield the URL, and a function that waits until a signal has stopped the server."""
    with listen(options.host, options.port) as listener:  # first, since a model can take long to download
        model = load_model(
            options.model, options.backend, options.device, options.max_length, count_deferred=True, task=options.task
        )
        url = listener.url
        with serving(model, listener, options) as wait_for_signal:
            log.info(f"Serving {options.model} at {url}. Open it to try a text; the API is described at /docs.")
            yield url, wait_for_signal
