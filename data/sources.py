"""From what the user typed to the list of files, or data sets, to read."""

import glob
from collections.abc import Collection, Sequence
from pathlib import Path

from common.files import is_hub
from common.messages import HeedError, listing, notice
from configs.stored import is_run
from data.readers import KNOWN_SUFFIXES, open_bytes, suffix

Source = Path | str  # a file, or "hf:NAME"
TOKEN_FOLDER = "heed-tokens"


def find(names: Sequence[str], leave_out: Collection[Source] = ()) -> list[Source]:
    """Each source once, in a fixed order."""
    barred = {identity(source) for source in leave_out}
    found: dict[object, Source] = {}
    skipped: list[str] = []
    for name in names:
        matches: Sequence[Source] = [name] if is_hub(name) else files(name, skipped)
        for source in matches:
            if identity(source) in barred:
                skipped.append(f"{source} (held out)")
            else:
                found.setdefault(identity(source), source)
    if skipped:
        notice(f"skipped {listing(skipped)}")
    if not found:
        raise HeedError(f"no text files to read in {listing(list(names))}")
    return list(found.values())


def identity(source: Source) -> object:
    """Equal for two names of one file."""
    if isinstance(source, str) or not source.exists():
        return source
    status = source.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else source.resolve()


def files(name: str, skipped: list[str]) -> list[Path]:
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return walk(sorted(path.iterdir()), skipped)
    if path.exists():
        raise HeedError(f"{name} is a pipe or a device; save its text to a file first")
    matches = sorted(Path(match) for match in glob.glob(str(path), recursive=True))
    if not matches:
        raise HeedError(f"{name}: no such file or folder, and no file matches it")
    # `**` reaches inside run folders and prepared tokens without passing through `walk`.
    folders = {folder for match in matches for folder in match.parents}
    closed = {folder for folder in folders if is_heeds(folder)}
    return walk([m for m in matches if closed.isdisjoint(m.parents)], skipped)


def walk(paths: list[Path], skipped: list[str]) -> list[Path]:
    found = []
    for path in paths:
        if path.name.startswith("."):
            skipped.append(f"{path} (hidden)")
        elif path.is_file() and not is_binary(path):
            found.append(path)
        elif not path.is_dir():
            skipped.append(f"{path} (not text)")
        elif path.is_symlink():
            skipped.append(f"{path} (a link to a folder)")
        elif is_heeds(path):
            skipped.append(f"{path} (Heed's own files)")
        else:
            found += walk(sorted(path.iterdir()), skipped)
    return found


def is_heeds(folder: Path) -> bool:
    return folder.name == TOKEN_FOLDER or is_run(folder)


def is_binary(path: Path) -> bool:
    """Pictures and the like. A file named as text is left to its reader, which names the fault."""
    if suffix(path) in KNOWN_SUFFIXES:
        return False
    with open_bytes(path) as file:
        start = file.read(8192)
    return b"\0" in start or start.startswith(b"%PDF")
