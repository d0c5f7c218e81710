"""Taking a folder for a run: never one that holds something else, never one in use."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from configs.messages import HeedError
from configs.stored import is_run, read_record
from data.files import PARTIAL

LOCK = ".heed-lock"


def new_folder(name: str) -> Path:
    """Reserve runs/NAME, or else runs/NAME-2, and so on."""
    Path("runs").mkdir(exist_ok=True)
    folder, number = Path("runs", name), 1
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        number += 1
        folder = Path("runs", f"{name}-{number}")


def is_planned(folder: Path) -> bool:
    return is_run(folder) and "corpus" in read_record(folder)


@contextmanager
def claim(folder: Path, resume: bool, made: bool) -> Iterator[None]:
    """`made` says that the folder was created for this command."""
    fresh, made = not is_run(folder), made or not folder.exists()
    ours = {LOCK, "config.yaml" + PARTIAL}
    if fresh and not made and (folder.is_file() or {p.name for p in folder.iterdir()} - ours):
        raise HeedError(f"{folder} holds something other than a run; choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)  # the system frees it if this process is killed
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise HeedError(
            f"another command is training {folder}; wait, or choose another --out"
        ) from None
    try:
        if not resume and is_planned(folder):
            raise HeedError(f"{folder} already holds a run; add --resume, or choose another --out")
        yield
    except Exception:
        if fresh and not is_planned(folder):  # bad input: leave nothing behind
            (folder / "config.yaml").unlink(missing_ok=True)
            lock.release()
            (folder / LOCK).unlink(missing_ok=True)
            if made:
                with suppress(OSError):
                    folder.rmdir()
        raise
    finally:
        lock.release()
