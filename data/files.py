"""Writing files so that a crash or a full disk never leaves half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from configs.messages import HeedError

PARTIAL = ".heed-partial"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "heed"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, and take its place only once all of it is on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise HeedError(f"cannot write {path}: {error.strerror}; earlier files are whole") from None
    finally:
        if partial.is_file():
            partial.unlink()


def write(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(content)
