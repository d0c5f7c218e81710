"""Running a command: flags from dataclasses, UTF-8 stdio, and one-line errors."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from common.messages import HeedError, first_line, notice
from common.options import Choices, checked, fields, flag, suggestion


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str, usage: str) -> None:
        super().__init__(f"heed {name}", f"%(prog)s {usage}", description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise HeedError(f"{message}; see {self.prog} --help")

    def add_options(self, kind: Any, title: str, skip: str = "") -> None:
        """Values arrive as text, and `checked` converts them."""
        group = self.add_argument_group(title)
        for name, field in fields(kind).items():
            spec: dict[str, Any] = {"dest": name, "metavar": "VALUE"}
            if field.type in (bool, bool | None):
                spec = {"dest": name, "action": argparse.BooleanOptionalAction}
            elif get_origin(field.type) is Literal:
                spec["metavar"] = "|".join(get_args(field.type))
            elif get_origin(field.type) is tuple:
                spec["action"] = "append"
            if name != skip:
                group.add_argument(flag(name), help=field.metadata["help"], **spec)

    def read(self, argv: Sequence[str]) -> Choices:
        parsed, extra = self.parse_known_intermixed_args(argv)
        if extra and extra[0].startswith("--"):
            name = extra[0].partition("=")[0]
            raise HeedError(
                f"unknown flag {name}{suggestion(name, [*self._option_string_actions])}"
            )
        if extra:
            raise HeedError(f"unexpected argument {extra[0]!r}; put text with spaces in quotes")
        return vars(parsed)


def take(arguments: Choices, kind: Any) -> Choices:
    """Move the options of one dataclass out of `arguments`."""
    return checked(kind, {name: arguments.pop(name, None) for name in fields(kind)})


def run_command(command: Callable[[], None]) -> None:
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
