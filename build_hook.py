"""Builds the wheel as one package, `heed`: a top-level `model` would clash with users' files."""

import re
import shutil
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGES = ["checkpoints", "common", "configs", "data", "inspection", "model", "sampling"]
PACKAGES += ["training", "tuning"]
# Private names, or the module heed.train would replace the function heed.train.
SCRIPTS = {
    "heed": "__init__",
    "train": "_train",
    "sample": "_sample",
    "compare": "_compare",
    "language_model": "_language_model",
    "inspect_attention": "_inspect",
    "export": "_export",
}
IMPORT = re.compile(rf"(?m)^( *)from ({'|'.join([*PACKAGES, *SCRIPTS])})((?:\.\w+)* import )")


def inside_heed(match: re.Match) -> str:
    return f"{match[1]}from heed.{SCRIPTS.get(match[2], match[2])}{match[3]}"


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        self.staging = tempfile.TemporaryDirectory()
        if version == "editable":
            return
        root = Path(self.root)
        staging = Path(self.staging.name)
        for name in PACKAGES:
            shutil.copytree(
                root / name, staging / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        for name, renamed in SCRIPTS.items():
            shutil.copy(root / f"{name}.py", staging / f"{renamed}.py")
        for path in staging.rglob("*.py"):
            path.write_text(IMPORT.sub(inside_heed, path.read_text("utf-8")), "utf-8")
        build_data["force_include"][self.staging.name] = "heed"

    def finalize(self, *_: object) -> None:
        self.staging.cleanup()
