"""What every command shares: flags from dataclasses, UTF-8 stdio, and one-line errors."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from configs.messages import HeedError, first_line, notice
from configs.options import Choices, flag, options, suggestion, value_type


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str | None, usage: str) -> None:
        super().__init__(f"heed {name}", f"%(prog)s {usage}", description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise HeedError(f"{message}; see {self.prog} --help")

    def add_options(self, kind: Any, title: str, skip: Sequence[str] = ()) -> None:
        group = self.add_argument_group(title)
        for name, field in options(kind).items():
            if name in skip:
                continue
            how: dict[str, Any] = {"dest": name, "default": None, "help": field.metadata["help"]}
            base = value_type(field)
            if base is bool:
                how["action"] = argparse.BooleanOptionalAction
            else:
                how |= {"type": base, "metavar": {int: "N", float: "X", str: "TEXT"}[base]}
            if get_origin(field.type) is Literal:
                how["metavar"] = "|".join(get_args(field.type))
            if get_origin(field.type) is tuple:
                how["action"] = "append"
            group.add_argument(flag(name), **how)

    def read(self, argv: Sequence[str]) -> Choices:
        """The arguments that were given."""
        parsed, extra = self.parse_known_intermixed_args(argv)
        if extra and extra[0].startswith("--"):
            name = extra[0].partition("=")[0]
            raise HeedError(
                f"unknown flag {name}{suggestion(name, [*self._option_string_actions])}"
            )
        if extra:
            raise HeedError(f"unexpected argument {extra[0]!r}; put text with spaces in quotes")
        return {name: value for name, value in vars(parsed).items() if value is not None}


def take(given: Choices, kind: Any) -> Choices:
    """Move the options of one dataclass out of `given`."""
    return {name: given.pop(name) for name in options(kind) if name in given}


def command(name: str) -> str:
    """How to call a command, in the style in which this one was called."""
    return f"python {name}.py" if os.path.basename(sys.argv[0]) == "train.py" else f"heed {name}"


def run_command(main: Callable[[list[str]], None], argv: list[str]) -> NoReturn:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    gc.set_threshold(500_000)  # importing torch and lightning makes many objects and no garbage
    status = 1
    try:
        main(argv)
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
