"""How Heed speaks to its user: errors, notices, and text made safe for a terminal."""

import os
import re
import sys
from contextlib import suppress

# Control codes other than tab and newline, which a terminal would obey.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class HeedError(ValueError):
    """A fault that the user can mend. The message names the cause and the remedy."""


def printable(text: str) -> str:
    return CONTROL.sub(lambda code: f"\\x{ord(code[0]):02x}", text)


def is_leader() -> bool:
    """Is this rank 0, or the only process? Known from the launcher before any process group."""
    names = ["RANK"] if "RANK" in os.environ else ["LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"]
    return all(os.environ.get(name, "0") == "0" for name in names)


def notice(message: str, any_rank: bool = False) -> None:
    if any_rank or is_leader():
        with suppress(OSError):  # a closed terminal must not cost a checkpoint
            print(printable(message), file=sys.stderr, flush=True)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def listing(items: list[str], most: int = 8) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
