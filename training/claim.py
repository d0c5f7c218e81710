"""Taking a folder for a run: never one that holds something else, never one in use."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from common.files import PARTIAL, is_run
from common.machine import is_leader
from common.messages import HeedError
from configs.resolve import Request
from configs.stored import read_record, write_record

LOCK = ".heed-lock"
FIRST_FILES = ("config.yaml", "vocabulary.json", "text.safetensors", "metrics.jsonl", LOCK)


def new_folder(source: str = "demo", *_: str) -> Path:
    """Reserve runs/NAME, or else runs/NAME-2, and so on."""
    name = "".join(filter(str.isalnum, Path(source.removeprefix("hf:")).stem)) or "run"
    folder = Path("runs", name)
    for number in itertools.count(2):
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
        folder = Path("runs", f"{name}-{number}")
    return folder


@contextmanager
def claim(request: Request) -> Iterator[Path]:
    out = request.out
    if not is_leader():  # only rank 0 writes
        yield out or Path()
        return
    made = not (out and out.exists())
    folder = out or new_folder(*request.choices.get("sources", ()))
    fresh = not is_run(folder)
    others = [path for path in folder.glob("*") if not path.name.endswith((LOCK, PARTIAL))]
    if folder.is_file() or (fresh and others):
        raise HeedError(f"{folder} holds something other than a run; choose another --out")
    try:
        with FileLock(folder / LOCK, timeout=0):  # the system frees it if this process is killed
            if not request.resumed:
                if is_run(folder) and "corpus" in read_record(folder):
                    raise HeedError(f"{folder} holds a run; add --resume, or choose another --out")
                write_record(folder, {"settings": request.choices})  # now --resume needs no flags
            for partial in folder.rglob(f"*{PARTIAL}"):  # of a command that was killed
                partial.unlink()
            yield folder
    except Timeout:
        raise HeedError(f"another command is training {folder}; choose another --out") from None
    except Exception:
        if fresh and not (folder / "state.pt").exists():  # the corrected command finds it free
            shutil.rmtree(folder / "weights", ignore_errors=True)
            for name in FIRST_FILES:
                (folder / name).unlink(missing_ok=True)
            if made and not any(folder.iterdir()):
                folder.rmdir()
        raise
