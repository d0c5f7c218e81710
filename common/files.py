"""Where files are, and writing them so that a crash or a full disk never leaves half of one."""

import glob
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from common.messages import HeedError, first_line

PARTIAL = ".heed-partial"
READER_SECONDS = 60


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "heed"


def is_hub(name: str) -> bool:
    return name.startswith("hf:") and not os.path.exists(name)


def is_run(folder: Path) -> bool:
    try:
        return b"heed_format:" in (folder / "config.yaml").read_bytes()
    except OSError:
        return False


def absolute(name: str) -> str:
    """The same source, as seen from any working directory."""
    if is_hub(name):
        return "hf:" + os.path.abspath(name[3:]) if os.path.isdir(name[3:]) else name
    if not name:  # as from a variable that is not set; it must not stand for the working folder
        raise HeedError("a path is empty; give . for the working folder")
    name = os.path.expanduser(name)
    if os.path.exists(name) or glob.escape(name) == name:
        return os.path.abspath(name)
    return os.path.join(glob.escape(os.getcwd()), name)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, and take its place only once all of it is on the disk."""
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")  # ranks may write at once
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(partial, path)
    except OSError as error:
        raise HeedError(f"cannot write {path}: {error.strerror}; earlier files are whole") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def rename(source: Path, target: Path) -> None:
    """Windows refuses to replace a file while another command reads it, so wait for that."""
    for _ in range(READER_SECONDS):
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(1)
    os.replace(source, target)


def write(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def damage_named(path: Path, *symptoms: type[Exception]) -> Iterator[None]:
    """Around the one call that parses a file. Any other error is a bug, and is left to show."""
    symptoms = (OSError, *symptoms)
    try:
        yield
    except HeedError as error:  # the file is whole, but Heed refuses what it says
        raise HeedError(f"{path}: {error}") from None
    except symptoms as error:
        reason = first_line(error)[:80]
        raise HeedError(f"{path} is damaged ({reason}); restore it from a copy") from None
