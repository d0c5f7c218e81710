"""Builds the wheel as one package, `heed`: a top-level `model` would clash with users' files."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGES = ["checkpoints", "common", "configs", "data", "inspection", "model", "sampling"]
PACKAGES += ["training", "tuning"]
# Private names, or the module heed.train would replace the function heed.train.
SCRIPTS = {
    "heed": "__init__",
    "train": "_train",
    "sample": "_sample",
    "language_model": "_language_model",
    "inspect_attention": "_inspect",
}
IMPORT = re.compile(
    rf"^( *)from ({'|'.join([*PACKAGES, *SCRIPTS])})((?:\.\w+)* import )", re.MULTILINE
)


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.staging = tempfile.TemporaryDirectory()
        if version == "editable":
            return
        root = Path(self.root)
        files = {root / f"{name}.py": Path(f"{renamed}.py") for name, renamed in SCRIPTS.items()}
        for path in (path for name in PACKAGES for path in (root / name).rglob("*")):
            if path.suffix in (".py", ".yaml", ".html", ".css", ".js"):
                files[path] = path.relative_to(root)
        for source, name in files.items():
            text = source.read_text("utf-8")
            text = IMPORT.sub(lambda m: f"{m[1]}from heed.{SCRIPTS.get(m[2], m[2])}{m[3]}", text)
            target = Path(self.staging.name, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text, "utf-8")
        build_data["force_include"][self.staging.name] = "heed"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
