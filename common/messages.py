"""How Heed speaks to its user: errors, notices, progress, and text made safe for a terminal."""

import functools
import gc
import io
import os
import shlex
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import NoReturn, TextIO

import regex

from common import is_leader

LIVE_SECONDS = 0.2  # between updates of a bar
LOG_SECONDS = 30  # between lines of progress, where there is no bar
# Control codes other than tab and newline, which a terminal would obey.
CONTROL = regex.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# Messages are written with flags. For a Python caller, the first rule that fits a flag replaces it.
KEYWORDS = {
    r"no-(aids|cache|compile|copying|lines|wandb)": r"\1=False",
    r"(aids|cache|compile|copying|int8|lines|resume|special|verify|wandb)": r"\1=True",
    r"model\.(\w+) (\d[\d,.]*\b)": r'model={"\1": \2}',
    r"model\.(\w+) (full|window|sparse|linear|none)": r'model={"\1": "\2"}',
    r"model\.(\w+)": r'model={"\1": ...}',
    r"(precision|tokenizer) (fp32|bpe)": r'\1="\2"',
    r"(bpe|data|eval|ignore|max|micro|min|repetition|save|top|val|weight)-(\w+)"
    r"(?: (\d[\d,.]*))?": r"\1_\2=\3",
    r"(batch|column|config|context|devices?|echo|encoding|generate|head|init|link|lr|minutes|nodes"
    r"|out|precision|samples|seed|split|steps?|stop|subset|temperature|tokenizer|tokens|val|vocab"
    r")(?: (\d[\d,.]*))?": r"\1=\2",
    "help": "`heed COMMAND --help`",
}
# Quoted text is the user's own, and a command is there to be pasted into a shell.
VERBATIM = r"""(?<!\w)'.*?'|".*?"|(?:heed (?:train|sample|inspect)|train\.py) .*"""
in_shell = False

# In a notebook, the libraries that import tqdm would ask for ipywidgets. Heed's bar needs none.
warnings.filterwarnings("ignore", "IProgress not found")


@contextmanager
def shell_command() -> Iterator[None]:
    """Meanwhile, messages keep their flags."""
    global in_shell
    before = in_shell
    in_shell = True
    try:
        yield
    finally:
        in_shell = before


def for_caller(message: str) -> str:
    """In Python, "add --resume" becomes "add resume=True". A flag is a whole word."""
    if not in_shell:
        for flag, keyword in KEYWORDS.items():
            pattern = rf"(?:{VERBATIM})(*SKIP)(*FAIL)|(?<!\S)--{flag}(?![^\s,;:)])"
            message = regex.sub(pattern, keyword, message)
    return message


class HeedError(ValueError):
    """A fault that the user can mend. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(for_caller(message))


def printable(text: str) -> str:
    return CONTROL.sub(lambda code: f"\\x{ord(code[0]):02x}", text)


def in_notebook() -> bool:
    return "ipykernel" in type(sys.stderr).__module__


def notice_stream() -> TextIO:
    return sys.stdout if in_notebook() else sys.stderr  # a notebook shows stderr in a red box


def notice(message: str, any_rank: bool = False) -> None:
    if any_rank or is_leader():
        with suppress(OSError):  # a closed terminal must not cost a checkpoint
            print(printable(for_caller(message)), file=notice_stream(), flush=True)


notice_once = functools.cache(notice)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def listing(items: list[str], most: int = 8) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def command_line(name: str, *arguments: object) -> str:
    """A command to paste: called as this one was, and quoted for the user's shell."""
    program = f"python {name}.py" if sys.argv[0].endswith("train.py") else f"heed {name}"
    quote: Callable = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return program + " " + quote(map(str, arguments))


@contextmanager
def progress_bar(title: str, total: float | None) -> Iterator[Callable]:
    """A live bar where one can be drawn, or else an occasional line.

    Yields `advance(amount, status="")`.
    """
    from rich.console import Console
    from rich.progress import Progress

    notebook = in_notebook()
    terminal = sys.stderr.isatty() and is_leader()
    pause = LIVE_SECONDS if terminal or notebook else LOG_SECONDS
    bar = Progress(console=Console(stderr=True), transient=True)
    task = bar.add_task(title, total=total)
    output = None  # the bar's place in a notebook, which quick work never takes
    done = 0.0
    shown = time.monotonic()

    def advance(amount: float, status: str = "") -> None:
        nonlocal done, shown, output
        done += amount
        if time.monotonic() - shown >= pause:
            shown = time.monotonic()
            line = f"{title}: {status}" if status else f"{title}: {done / 1e6:,.0f} MB"
            bar.update(task, completed=done, description=line)
            if output:
                output.update(bar)
            elif notebook:  # where rich's own live display would need ipywidgets
                from IPython.display import display

                output = display(bar, display_id=True)
                closing.callback(output.update, {}, raw=True)
            elif not terminal:
                notice(f"{line} ({done / total:.0%})" if total else line)

    with ExitStack() as closing, bar if terminal else nullcontext():
        yield advance


@shell_command()
def run_command(command: Callable) -> None:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    gc.set_threshold(500_000)  # importing torch and lightning makes many objects and no garbage
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (HeedError, OSError) as error:
        fail(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
        fail(f"out of memory; ask for less at once ({first_line(error)})")
    finally:
        gc.freeze()  # or the interpreter walks over all those objects as it exits


def fail(message: str) -> NoReturn:
    notice("error: " + " ".join(message.splitlines()), any_rank=True)
    sys.exit(1)


def out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory")  # GPUs, Unix, Windows
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)
