"""What torchrun tells the processes that it starts. Nothing heavy is imported: the command uses this too."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def launched_processes() -> int | None:
    """How many there are, if torchrun started this one."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() else None


def launch_id() -> str | None:
    """Stays the same while one torchrun starts its processes again and again. Its folder for errors does too."""
    parents = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents  # LAUNCH/attempt_N/RANK/error.json
    return parents[2].name if len(parents) > 2 else None


def interface_for_gloo() -> str | None:
    """The one that leads to process 0, where gloo would listen on loopback and no other host could reach it.

    gloo takes the address of the host's name, which Debian and Ubuntu set to 127.0.1.1, or loopback if it has none.
    """
    if sys.platform != "linux" or os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        return None
    import fcntl

    with suppress(OSError):
        host, *_ = socket.getaddrinfo(socket.gethostname(), None)[0][4]
        if not str(host).startswith("127.") and host != "::1":
            return None
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((os.environ["MASTER_ADDR"], 1))  # picks a route and sends nothing, so any port will do
        own = socket.inet_aton(route.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no IPv4 address
                if fcntl.ioctl(route, SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))[20:24] == own:
                    return name
    return None
