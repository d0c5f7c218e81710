"""Running a command: flags from dataclasses, UTF-8 stdio, and one-line errors."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Callable
from functools import partialmethod
from typing import Any, Literal, NoReturn, get_args, get_origin

from common.messages import HeedError, first_line, notice, shell_command
from common.options import Choices, checked, fields, flag, suggestion


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, usage: str, purpose: str) -> None:
        super().__init__(f"heed {name}", f"%(prog)s {usage} [options]", purpose, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise HeedError(f"{message}; see {self.prog} --help")

    def add(self, name: str, help: str, **spec: Any) -> None:
        self.add_argument(name, help=help, **spec)

    switch = partialmethod(add, action="store_true")

    def add_options(self, title: str, kind: type) -> None:
        """A flag for each option that has none yet. Values arrive as text, for `checked`."""
        group = self.add_argument_group(title)
        added = [action.dest for action in self._actions]
        for name, field in fields(kind).items():
            spec: Any = {"metavar": "VALUE"}
            if field.type in (bool, bool | None):
                spec = {"action": argparse.BooleanOptionalAction}
            elif get_origin(field.type) is Literal:
                spec["metavar"] = "|".join(get_args(field.type))
            elif get_origin(field.type) is tuple:
                spec["action"] = "append"
            if name not in added:
                group.add_argument(flag(name), help=field.metadata["help"], **spec)

    def read(self, argv: list[str], **kinds: type) -> Choices:
        """The options of each dataclass in `kinds` come back together, under its keyword."""
        for title, kind in kinds.items():
            self.add_options(title, kind)
        parsed, extra = self.parse_known_intermixed_args(argv)
        for word in extra:
            if word.startswith("--"):
                name = word.partition("=")[0]
                hint = suggestion(name, list(self._option_string_actions))
                raise HeedError(f"unknown flag {name}{hint}")
            raise HeedError(f"unexpected argument {word!r}; put text with spaces in quotes")
        flags = vars(parsed)
        for title, kind in kinds.items():
            flags[title] = checked(kind, {name: flags.pop(name, None) for name in fields(kind)})
        return flags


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
