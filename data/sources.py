"""From what the user typed to the files, or data sets, to read; and what was left out."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from common.files import is_hub
from common.messages import HeedError, listing, notice
from configs.settings import Reading
from configs.stored import is_run
from data.readers import check_encoding, codec, open_bytes, suffix, unpacked_name
from data.records import ARROW, CSV, JSON, Source, documents

TOKEN_FOLDER = "heed-tokens"
UNWANTED = {  # as a .gitignore would say it
    "secret": "*.pem *.key *.crt *.pub *.ppk *.env *.env.* *.envrc *.tfstate *.tfvars "
    "credentials credentials.* secrets.* passwords.* !*.md !*.rst",
    "backup": "*~ *.bak *.backup *.orig *.old *.save *.swp *.tmp \\#*#",
    "environment": "venv/ node_modules/ site-packages/ __pycache__/ *.egg-info/",
    "generated": "*.lock *-lock.yaml *.min.js *.min.css *.map *.svg dataset_dict.json",
}
PRIVATE_KEY = re.compile(rb"""(?m)(^[ \t]*|["'])-----BEGIN [A-Z0-9 ]*PRIVATE KEY""")
PATTERNS = {kind: GitIgnoreSpec.from_lines(names.split()) for kind, names in UNWANTED.items()}
READABLE = (*JSON, *CSV, *ARROW, ".txt", ".md")
IGNORED, HEEDS = "git-ignored", "Heed's own"

# The ignore files in force, the innermost first; or None, where they do not count.
Rules = list[tuple[Path, GitIgnoreSpec]] | None


class Sources:
    """Each source once, in a fixed order. `legacy` picks them as runs of format 1 did."""

    def __init__(
        self,
        names: Sequence[str],
        options: Reading,
        held_out: Iterable[Source] = (),
        legacy: bool = False,
    ) -> None:
        self.names, self.options, self.legacy = names, options, legacy
        self.skipped: dict[Source, str] = {}  # with the reason
        self.errors: dict[int, str] = {}  # of the files that reading had to pass over, by index
        barred = set(map(identity, held_out))
        found: dict[object, Source] = {}
        for source in (source for name in names for source in self.expand(name)):
            if identity(source) in barred:
                self.skipped[source] = "held out"
            else:
                found.setdefault(identity(source), source)
        self.found = list(found.values())
        # A glob can name what the folder around it would skip, and can reach a folder twice.
        self.skipped = {
            path: kind for path, kind in self.skipped.items() if identity(path) not in found
        }
        # Files and data sets that were typed in full: a fault in one of them ends the command.
        self.named = {identity(name if is_hub(name) else Path(name).expanduser()) for name in names}
        if not self.found:
            raise HeedError(f"no text files to read in {listing(list(names))}{self.omissions()}")
        files = (path for path in self.found if isinstance(path, Path))
        check_encoding((path for path in files if suffix(path) not in ARROW), options.encoding)

    def is_named(self, source: Source) -> bool:
        return identity(source) in self.named

    def expand(self, name: str) -> Sequence[Source]:
        path = Path(name).expanduser()
        if is_hub(name) or path.is_file():
            return [name if is_hub(name) else path]
        if path.is_dir():
            return self.folder(path)
        if path.exists():
            raise HeedError(f"{name} is a pipe or a device; save its text to a file first")
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise HeedError(f"{name}: no such file or folder, and no file matches it")
        # `**` reaches inside run folders and prepared tokens without passing through `walk`.
        folders = {folder for match in matches for folder in match.parents}
        closed = {folder for folder in folders if is_heeds(folder)}
        matches = [match for match in matches if closed.isdisjoint(match.parents)] or matches
        return self.walk(matches, [], named=True)

    def folder(self, path: Path) -> list[Path]:
        """A corpus is often git-ignored itself, so ignore files never leave its folder empty."""
        before, found = dict(self.skipped), self.inside(path, [])
        if IGNORED in self.skipped.values() and not any(map(self.is_readable, found)):
            self.skipped = before
            return self.inside(path, None)
        return found

    def inside(self, folder: Path, rules: Rules) -> list[Path]:
        if rules is not None and (folder / ".gitignore").is_file():
            lines = (folder / ".gitignore").read_text("utf-8-sig", "replace").splitlines()
            rules = [(folder, GitIgnoreSpec.from_lines(filter(is_pattern, lines))), *rules]
        return self.walk(sorted(folder.iterdir()), rules)

    def walk(self, paths: list[Path], rules: Rules, named: bool = False) -> list[Path]:
        found = []
        for path in paths:
            if kind := self.reason_to_skip(path, rules, named):
                self.skipped[path] = kind
            elif path.is_dir():
                found += self.inside(path, rules)
            else:
                found.append(path)
        return found

    def reason_to_skip(self, path: Path, rules: Rules, named: bool) -> str | None:
        """What a glob has `named` is skipped only if it cannot be the user's text."""
        if path.name.startswith(".") and not named:
            return "hidden"
        if not os.access(path, os.R_OK) or not (path.is_dir() or path.is_file()):
            return "unreadable"
        if path.is_dir() and path.is_symlink():
            return "linked"
        if is_heeds(path):
            return HEEDS
        start = b"" if path.is_dir() else first_bytes(path)
        if not named and not self.legacy:
            if kind := unwanted(path, start):
                return kind
            if is_ignored(path, rules):
                return IGNORED
        return "not text" if self.is_binary(path, start) else None

    def is_binary(self, path: Path, start: bytes) -> bool:
        if self.legacy and path.suffix in (".bz2", ".xz", ".zst"):
            return True
        if suffix(path) in READABLE:  # left to its reader, which can say what is wrong
            return False
        encoding = "utf-8" if self.legacy else codec(self.options.encoding)  # UTF-16 has zeros
        return "\0" in start.decode(encoding, "ignore") or start.startswith(b"%PDF")

    def is_readable(self, path: Path) -> bool:
        try:
            return any(any(document) for document in documents(path, self.options))
        except HeedError:
            return False

    def omissions(self) -> str:
        names = defaultdict(list)
        for path, kind in self.skipped.items():
            names[kind].append(Path(path).name)
        kinds = (f"{len(group):,} {kind} ({listing(group, 3)})" for kind, group in names.items())
        return "; skipped " + ", ".join(kinds) if names else ""

    def report(self) -> None:
        """Say what was read of the folders and globs, and what was not."""
        self.skipped |= {self.found[index]: "unreadable" for index in self.errors}
        read = [Path(path) for index, path in enumerate(self.found) if index not in self.errors]
        if self.skipped or not all(map(self.is_named, self.found)):
            kinds = Counter(suffix(path) or "other" for path in read).most_common()
            counts = listing([f"{count:,} {kind}" for kind, count in kinds])
            files = "file" if len(read) == 1 else "files"
            notice(f"read {len(read):,} {files} ({counts}){self.omissions()}")
        for message in list(self.errors.values())[:3]:
            notice(f"  {message}")


def identity(source: Source) -> object:
    """Equal for two names of one file."""
    if isinstance(source, str) or not source.exists():
        return source
    status = source.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else source.resolve()


def is_heeds(folder: Path) -> bool:
    return folder.name == TOKEN_FOLDER or is_run(folder)


def first_bytes(path: Path) -> bytes:
    try:
        with open_bytes(path) as file:
            return file.read(8192)
    except HeedError:  # reading it will say so
        return b""


def unwanted(path: Path, start: bytes) -> str | None:
    """What kind of clutter this is, by its name or by what it holds."""
    if PRIVATE_KEY.search(start):
        return "secret"
    is_export = (path / "model.safetensors").exists() and (path / "config.json").exists()
    if is_export or suffix(path) == ".html" and b"<title>Heed" in start:
        return HEEDS
    if (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
        return "environment"
    name = unpacked_name(path) + ("/" if path.is_dir() else "")
    return next((kind for kind, spec in PATTERNS.items() if spec.match_file(name)), None)


def is_pattern(line: str) -> bool:
    """git passes over a faulty line, where pathspec raises."""
    try:
        return bool(GitIgnoreSpec.from_lines([line]))
    except ValueError:
        return False


def is_ignored(path: Path, rules: Rules) -> bool:
    slash = "/" if path.is_dir() else ""
    names = ((spec, path.relative_to(folder).as_posix() + slash) for folder, spec in rules or [])
    verdicts = (spec.check_file(name).include for spec, name in names)
    return next((verdict for verdict in verdicts if verdict is not None), False)
