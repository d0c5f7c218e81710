"""From what the user typed to the files, or data sets, to read; and what was left out."""

import glob
import hashlib
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from os.path import expanduser, realpath
from pathlib import Path

from pathspec import GitIgnoreSpec

from common.files import is_hub, is_run
from common.messages import HeedError, listing, progress_bar
from configs import Reading
from data.tables import Source, pieces
from data.text import BOUNDARY, Text, check_encoding, no_empty_documents, open_bytes, unpacked_name

TOKEN_FOLDER = "heed-tokens"
# What a folder holds besides the user's text, as a .gitignore would say it.
CLUTTER = r"""
    .* *.pem *.key *.crt *.pub *.ppk *.env *.env.* *.envrc *.tfstate *.tfvars
    secrets secrets.* passwords passwords.* credentials credentials.*
    *~ *.bak *.backup *.orig *.old *.save *.swp *.tmp \#*#
    venv node_modules site-packages __pycache__ *.egg-info
    *.lock *-lock.yaml *.min.js *.min.css *.map *.ipynb dataset_dict.json
    *.svg *.png *.jpg *.jpeg *.gif *.webp *.ico *.mp3 *.mp4 *.wav *.bin *.pt *.ckpt *.gguf *.npy
"""
UNWANTED = GitIgnoreSpec.from_lines(CLUTTER.split())
MODEL = "model.safetensors"
MARKERS = ("pyvenv.cfg", "conda-meta", MODEL)  # of an environment, or of a model
# A private key, or one of Heed's own pages.
TELLTALE = re.compile(rb"""(?m)(^[ \t]*|["'])-----BEGIN [A-Z0-9 ]*PRIVATE KEY|<title>Heed""")
PEEK = 8192  # bytes searched for those
CONTINUATION = bytes(range(0x80, 0xC0))  # of a UTF-8 character, after its first byte
LONGEST_NAME = 200  # characters that an error shows


class Sources:
    """Each source once, in a fixed order."""

    def __init__(self, names: Sequence[str], options: Reading, held_out: Sequence = ()) -> None:
        self.names = names
        self.options = options
        self.seen: set[Source] = set()  # what is seen and not read is reported as skipped
        found = {realpath(source): source for name in names for source in self.expand(name)}
        self.seen.update(found.values())
        for source in held_out:
            found.pop(realpath(source), None)
        self.found = [*found.values()]
        self.files = [source for source in self.found if isinstance(source, Path)]
        self.hubs = [source for source in self.found if isinstance(source, str)]

    def expand(self, name: str) -> Sequence[Source]:
        if not isinstance(name, str):
            raise HeedError(f"a source is a path or hf:NAME, not a {type(name).__name__}")
        path = Path(expanduser(name))
        if is_hub(name):
            return [name]
        if os.path.isfile(path):  # unlike Path's, this takes any name
            return [path]
        if name and os.path.isdir(path):  # to Path, an empty name is the working folder
            if is_run(path) or (path / MODEL).exists():
                raise HeedError(
                    f"{name} is a model, not text; give each its own `heed eval`, or use "
                    "`heed compare`; to train it further, use --init"
                )
            # A corpus is often git-ignored itself, so ignore files never leave its folder empty.
            return self.walk(path, []) or self.walk(path, None)
        found = []
        for match in sorted(map(Path, glob.glob(expanduser(name), recursive=True))):
            if not any(map(is_heeds, [match, *match.parents])):
                found += [match] if match.is_file() else self.walk(match, [])
        if not found:
            shown = name.replace("\n", " ")[:LONGEST_NAME]  # it may be a text, in place of its path
            raise HeedError(f"{shown}: no such file or folder, and no file matches it")
        return found

    def walk(self, folder: Path, rules: list | None) -> list[Path]:
        """`rules` are the .gitignore files above the folder, or None if those do not count."""
        if rules is not None:
            rules = [(folder, ignore_file(folder)), *rules]
        found = []
        for path in sorted(folder.glob("*")):
            if is_ignored(path, rules or []) or is_clutter(path):
                self.seen.add(path)
            else:
                found += self.walk(path, rules) if path.is_dir() else [path]
        return found

    def read_into(self, text: Text, nfc: bool) -> list[str]:
        """Returns what to tell the user. A faulty file is refused if named, else taken back."""
        check_encoding(self.files, self.options.encoding)
        most = self.options.max_bytes or sys.maxsize
        named = {realpath(expanduser(name)) for name in self.names}
        read = set()
        errors = []
        with progress_bar("reading", None) as advance:
            for source in self.found:
                before = text.size
                room = most - before
                if room <= 0:
                    break
                try:
                    for piece in no_empty_documents(pieces(source, self.options, nfc)):
                        if len(piece) > room:  # it ends with a whole character
                            whole = piece[: room + 1].rstrip(CONTINUATION)[:-1]
                            text.write(whole.rstrip(BOUNDARY) + BOUNDARY)
                            break
                        room -= text.write(piece)
                        advance(len(piece))
                    read.add(source)
                except HeedError as error:
                    errors.append(f"{source}: {error}")
                    if realpath(source) in named:
                        raise HeedError(errors[-1]) from None
                    text.truncate(before)
        skipped = sorted(Path(source).name for source in self.seen - read)
        summary = f"files read: {len(read):,}; skipped: {len(skipped):,} ({listing(skipped)})"
        notes = [summary, *errors[:3]] if skipped else []
        if self.names and not text.size:
            raise HeedError("; ".join([f"there is no text in {listing([*self.names])}", *notes]))
        return notes

    def fingerprint(self) -> bytes:
        """Changes whenever a file's content does, or the way that it is read."""
        parts = [getattr(self.options, field.name) for field in fields(Reading)]
        parts += self.hubs
        for path in self.files:
            with path.open("rb") as file:
                parts += path.name, hashlib.file_digest(file, "sha256").digest()
        return repr(parts).encode()


def is_heeds(folder: Path) -> bool:
    return folder.name == TOKEN_FOLDER or is_run(folder)


def is_clutter(path: Path) -> bool:
    if UNWANTED.match_file(unpacked_name(path)) or not os.access(path, os.R_OK):
        return True
    if path.is_dir():
        marked = any((path / name).exists() for name in MARKERS)
        return marked or path.is_symlink() or is_heeds(path)
    if path.is_file():
        with suppress(HeedError), open_bytes(path) as file:
            return bool(TELLTALE.search(file.read(PEEK)))
    return not path.is_file()  # a pipe is skipped; a damaged file is left to its reader


def ignore_file(folder: Path) -> tuple[GitIgnoreSpec, GitIgnoreSpec]:
    """Its patterns for files, and those for folders. pathspec would rank `*` above a later `*/`."""
    for_files = GitIgnoreSpec([])
    for_folders = GitIgnoreSpec([])
    with suppress(OSError):
        for line in (folder / ".gitignore").read_text("utf-8-sig", "replace").splitlines():
            with suppress(ValueError):  # git passes over a faulty line too
                for_files += GitIgnoreSpec.from_lines([line])
                for_folders += GitIgnoreSpec.from_lines([line.rstrip().rstrip("/")])
    return for_files, for_folders


def is_ignored(path: Path, rules: list) -> bool:
    """The innermost ignore file that has a pattern for the path decides."""
    for folder, specs in rules:
        verdict = specs[path.is_dir()].check_file(path.relative_to(folder)).include
        if verdict is not None:
            return verdict
    return False


def demo_text() -> str:
    from pydoc_data.topics import topics

    # Topics share paragraphs, and a repeated one would be both trained on and held out.
    paragraphs = (
        part.strip("\n") for name in sorted(topics) for part in topics[name].split("\n\n")
    )
    return "\n\n".join(
        {" ".join(part.split()): part for part in paragraphs if part.strip()}.values()
    )
