"""Log lines, progress and tables in the terminal. Progress is a bar there, and plain lines elsewhere."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from rich import box
from rich.console import Console
from rich.table import Table

log = logging.getLogger(__name__)


# Users' text passes through here, so nothing in it is read as markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

SECONDS_BETWEEN_LINES = 20
# Controls but for tab and newline; line separators; what reverses the text after it; halves of surrogate pairs.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape the characters with which a label or a file name could command a terminal, or break a file."""
    return UNPRINTABLE.sub(lambda match: _escape(ord(match[0])), text)


def one_line(text: str) -> str:
    """Escape newlines and tabs too, so that a name among others cannot pass for a line of the output."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _escape(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"


class TerminalHandler(logging.Handler):
    """Prints log records to standard error, with warnings and errors in colour."""

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            color = "red" if record.levelno >= logging.ERROR else "yellow"
            console.print(f"{record.levelname.lower()}: {text}", style=color)
        else:
            console.print(text)


@contextmanager
def _logging(level: int, *handlers: logging.Handler) -> Iterator[None]:
    package = logging.getLogger("bertsmith")
    with ExitStack() as restore:
        restore.callback(package.setLevel, package.level)
        package.setLevel(level)
        for handler in handlers:
            package.addHandler(handler)
            restore.callback(package.removeHandler, handler)
        yield


def log_to_terminal(level: int) -> AbstractContextManager[None]:
    return _logging(level, TerminalHandler())


def only_errors() -> AbstractContextManager[None]:
    """Silence the package's messages and warnings within the block."""
    return _logging(logging.ERROR)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Collect the package's warnings, whatever level its logger was given."""
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    with _logging(min(log.getEffectiveLevel(), logging.WARNING), Collector(logging.WARNING)):
        yield messages


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Show progress. Yield a function that takes the amount done so far and a note."""
    if console.is_terminal and log.getEffectiveLevel() < logging.ERROR:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

        columns = (title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
        with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
            task = bar.add_task("", total=total)
            yield lambda done, note: bar.update(task, completed=done, description=note)
        return

    started = shown = time.monotonic()

    def log_progress(done: int, note: str) -> None:
        nonlocal shown
        if (now := time.monotonic()) - shown >= SECONDS_BETWEEN_LINES:
            shown = now
            log.info(f"{title} {done:,}/{total:,}  {(now - started) * (total - done) / done:,.0f} s left  {note}")

    yield log_progress


def figures_table(*headings: str) -> Table:
    """Make a table with a column of names, then a column of figures for each heading."""
    table = Table("", *headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    return table
