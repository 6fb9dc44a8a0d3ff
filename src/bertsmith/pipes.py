"""Start child processes that are controlled through their standard input, on POSIX and on Windows."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any


def start_python(arguments: Sequence[str], variables: Mapping[str, str], **settings: Any) -> subprocess.Popen[bytes]:
    """Start `python *arguments` with this process's imports. Ctrl-C does not reach it: the parent says what to do."""
    imports = os.pathsep.join(map(str, sys.path))  # a notebook may have added the folder that bertsmith is in
    return subprocess.Popen(
        [sys.executable, "-P", *arguments],  # or a random.py in the working directory would be imported
        stdin=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": imports, **variables},
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # Windows has no sessions
        **settings,
    )


def take_standard_input() -> int:
    """Move the parent's pipe from standard input to a new descriptor, and return that.

    On Windows, loading a library can touch standard input, which blocks while another thread waits to read it.
    """
    pipe, devnull = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    os.dup2(devnull, 0)
    os.close(devnull)
    return pipe
