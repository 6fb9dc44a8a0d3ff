"""Opens the port, and runs the app in uvicorn until it is told to stop."""

import ipaddress
import os
import signal
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from typing import NamedTuple

import uvicorn

from bertsmith.errors import InputError
from bertsmith.inference.predictor import LoadedModel
from bertsmith.options import ServeOptions
from bertsmith.serving.app import Api, make_app
from bertsmith.serving.guards import KEY_VARIABLE, HttpProtocol
from bertsmith.training.interrupts import handling

IDLE_SECONDS = 75  # longer than load balancers keep a connection, or they would send on one that is being closed


class Listener(NamedTuple):
    """An open port, and who may use it."""

    socket: socket.socket
    loopback_name: str | None  # --host, if the address is one of loopback
    key: bytes

    @property
    def url(self) -> str:
        address, port = self.socket.getsockname()[:2]
        return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


@contextmanager
def listen(host: str, port: int) -> Iterator[Listener]:
    """Open a port. Any address but loopback is refused without a key."""
    key = os.fsencode(os.environ.get(KEY_VARIABLE, "")).strip()
    try:
        # IPv4 first: most clients try it for localhost, and not all try IPv6.
        family, *_, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if not is_loopback and not key:
            raise InputError(
                f"--host {host} can be reached from other machines, so it needs a key. Set {KEY_VARIABLE} to a long "
                "secret, which clients then send in the header Authorization: Bearer KEY."
            )
        opened = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Check --host and --port.") from None
    with opened:
        # Connections inherit it. Without it, a body would wait for the client to acknowledge the headers.
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        yield Listener(opened, host if is_loopback else None, key)


@contextmanager
def serving(model: LoadedModel, listener: Listener, options: ServeOptions) -> Iterator[Callable[[], None]]:
    """Serve during the block, and yield a function that waits for SIGTERM or Ctrl-C.

    Either way, the requests that were accepted are answered first. The event loop has a thread of its own, since the
    caller's may already run one, as in a notebook.
    """
    with closing(Api(model, options)) as api, ThreadPoolExecutor(1, "bertsmith-server") as thread:
        config = uvicorn.Config(
            make_app(api, loopback_name=listener.loopback_name, key=listener.key),
            http=HttpProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # a URL can hold a text
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        server = uvicorn.Server(config)
        with handling([signal.SIGINT, signal.SIGTERM], server.handle_exit):
            running = thread.submit(server.run, [listener.socket])

            def wait_for_end() -> None:
                while wait([running], timeout=0.5).not_done:  # on Windows, an endless wait takes no signals
                    pass
                running.result()

            try:
                yield wait_for_end
            finally:
                server.should_exit = True
                wait_for_end()
