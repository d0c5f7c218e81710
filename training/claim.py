"""Taking a folder for a run: never one that holds something else, never one in use."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from common.files import PARTIAL
from common.machine import is_leader
from common.messages import HeedError
from configs.resolve import Request
from configs.stored import is_run, read_metrics, read_record, write_record

LOCK = ".heed-lock"
FIRST_FILES = ("config.yaml", "vocabulary.json", "text.safetensors", "metrics.jsonl", "state.pt")


def new_folder(sources: tuple[str, ...]) -> Path:
    """Reserve runs/NAME, or else runs/NAME-2, and so on."""
    stem = Path(sources[0].removeprefix("hf:")).stem if sources else "demo"
    name = "".join(filter(str.isalnum, stem)) or "run"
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


def has_trained(folder: Path) -> bool:
    return is_planned(folder) and any(line["step"] for line in read_metrics(folder))


def is_leftover(path: Path) -> bool:
    return path.name == LOCK or path.name.endswith(PARTIAL)


@contextmanager
def claim(out: Path | None, request: Request) -> Iterator[Path]:
    if not is_leader():  # only rank 0 writes
        yield out or Path()
        return
    made = not (out and out.exists())
    folder = out or new_folder(request.text.sources)
    fresh = not is_run(folder)
    if fresh and not made and (folder.is_file() or not all(map(is_leftover, folder.iterdir()))):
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
        if not request.resumed:
            if is_planned(folder):
                raise HeedError(
                    f"{folder} already holds a run; add --resume, or choose another --out"
                )
            write_record(folder, request.choices)  # from here on, --resume needs no other flag
        for partial in folder.rglob(f"*{PARTIAL}"):  # of a command that was killed
            partial.unlink()
        yield folder
    except Exception as error:
        # Bad input, or a bug in the caller's code: the corrected command should find nothing here.
        promised = isinstance(error, HeedError) and (folder / "state.pt").exists()
        if fresh and not promised and not has_trained(folder):
            shutil.rmtree(folder / "weights", ignore_errors=True)
            for name in FIRST_FILES:
                (folder / name).unlink(missing_ok=True)
            lock.release()
            (folder / LOCK).unlink(missing_ok=True)
            if made:
                with suppress(OSError):
                    folder.rmdir()
        raise
    finally:
        lock.release()
