"""How Heed speaks to its user: errors, notices, progress, and text made safe for a terminal."""

import functools
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from common.machine import is_leader

LOG_SECONDS = 30  # between lines of progress, where there is no terminal
# Control codes other than tab and newline, which a terminal would obey.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class HeedError(ValueError):
    """A fault that the user can mend. The message names the cause and the remedy."""


def printable(text: str) -> str:
    return CONTROL.sub(lambda code: f"\\x{ord(code[0]):02x}", text)


def notice(message: str, any_rank: bool = False) -> None:
    if any_rank or is_leader():
        with suppress(OSError):  # a closed terminal must not cost a checkpoint
            print(printable(message), file=sys.stderr, flush=True)


notice_once = functools.cache(notice)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def listing(items: list[str], most: int = 8) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def command_line(name: str, *arguments: object) -> str:
    """A command to paste: called as this one was, and quoted for the user's shell."""
    script = os.path.basename(sys.argv[0]) == "train.py"
    words = [*(["python", f"{name}.py"] if script else ["heed", name]), *map(str, arguments)]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


@contextmanager
def progress_bar(title: str, total: float | None) -> Iterator[Callable[..., None]]:
    """A live bar on a terminal, or an occasional line. Yields `advance(amount, status="")`."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    live = sys.stderr.isatty() and is_leader()
    columns = TextColumn(title), BarColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, TimeRemainingColumn(), console=Console(stderr=True), transient=True)
    task = bar.add_task("", total=total)
    done = 0.0
    shown = time.monotonic()

    def advance(amount: float, status: str = "") -> None:
        nonlocal done, shown
        done += amount
        if time.monotonic() - shown >= (0.2 if live else LOG_SECONDS):
            shown = time.monotonic()
            status = status or f"{done / 1e6:,.0f} MB"
            bar.update(task, completed=done, description=status)
            if not live:
                notice(f"{title}: {status}" + (f" ({done / total:.0%})" if total else ""))

    with bar if live else nullcontext():
        yield advance
