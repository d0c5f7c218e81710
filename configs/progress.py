"""Progress on stderr: a live bar on a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from configs.messages import is_leader, notice

LOG_SECONDS = 30


@contextmanager
def progress_bar(title: str, total: float | None) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount, status="")`."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    live = sys.stderr.isatty() and is_leader()
    bar = Progress(
        TextColumn(title),
        BarColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
    )
    task = bar.add_task(title, total=total, status="")
    done, shown = 0.0, time.monotonic()

    def advance(amount: float, status: str = "") -> None:
        nonlocal done, shown
        done += amount
        if time.monotonic() - shown >= (0.2 if live else LOG_SECONDS):
            shown, status = time.monotonic(), status or f"{done / 1e6:,.0f} MB"
            bar.update(task, completed=done, status=status)
            if not live:
                notice(f"{title}: {status}" + (f" ({done / total:.0%})" if total else ""))

    if live:
        bar.start()
    try:
        yield advance
    finally:
        if live:
            bar.stop()
