"""Running a command: flags from dataclasses, UTF-8 stdio, and one-line errors."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

from common.messages import HeedError, first_line, notice
from common.options import Choices, checked, fields, flag, suggestion, value_type

Options = TypeVar("Options")
PATHS = ("val", "init", "data_dir")


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str, usage: str) -> None:
        super().__init__(f"heed {name}", f"%(prog)s {usage}", description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise HeedError(f"{message}; see {self.prog} --help")

    def add_options(self, kind: Any, title: str, skip: Sequence[str] = ()) -> None:
        group = self.add_argument_group(title)
        for name, field in fields(kind).items():
            if name in skip:
                continue
            spec: dict[str, Any] = {"dest": name, "default": None, "help": field.metadata["help"]}
            base = value_type(field)
            if base is bool:
                spec["action"] = argparse.BooleanOptionalAction
            else:
                spec |= {"type": base, "metavar": {int: "N", float: "X", str: "TEXT"}[base]}
            if name in PATHS:
                spec["metavar"] = "PATH"
            if get_origin(field.type) is Literal:
                spec["metavar"] = "|".join(get_args(field.type))
            if get_origin(field.type) is tuple:
                spec["action"] = "append"
            group.add_argument(flag(name), **spec)

    def read(self, argv: Sequence[str]) -> Choices:
        parsed, extra = self.parse_known_intermixed_args(argv)
        if extra and extra[0].startswith("--"):
            name, known = extra[0].partition("=")[0], [*self._option_string_actions]
            raise HeedError(f"unknown flag {name}{suggestion(name, known)}")
        if extra:
            raise HeedError(f"unexpected argument {extra[0]!r}; put text with spaces in quotes")
        return vars(parsed)


def take(arguments: Choices, kind: type[Options]) -> Options:
    """Move the options of one dataclass out of `arguments`."""
    return kind(**checked(kind, {name: arguments.pop(name, None) for name in fields(kind)}))


def run_command(command: Callable[[], None]) -> NoReturn:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    gc.set_threshold(500_000)  # importing torch and lightning makes many objects and no garbage
    status = 1
    try:
        command()
        sys.stdout.flush()
        status = 0
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except (HeedError, OSError) as error:
        notice("error: " + " ".join(str(error).splitlines()), any_rank=True)
    except KeyboardInterrupt:
        status = 130
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
        notice(f"error: out of memory; ask for less at once ({first_line(error)})", any_rank=True)
    finally:
        gc.freeze()  # spares the interpreter a last walk over those objects
    sys.exit(status)


def out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory")  # GPUs, Unix, Windows
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)
