"""A file imports only from its own floor and those below, and never in a circle."""

import ast
import graphlib

from tests.support import ROOT

FLOORS = [
    {"model", "common"},
    {"configs"},
    {"data"},
    {"checkpoints"},
    {"sample", "sampling", "tuning"},
    {"language_model", "inspection"},
    {"train", "training"},
    {"compare", "export"},
    {"heed", "inspect_attention"},
]
FLOOR = {name: number for number, names in enumerate(FLOORS) for name in names}


def imports():
    """By module, all that it imports of Heed: also inside a function, or only for a type."""
    paths = [path.relative_to(ROOT) for path in [*ROOT.glob("*.py"), *ROOT.glob("[a-z]*/*.py")]]
    names = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    graph = {}
    for name, path in names.items():
        if path.parts[0] not in ("tests", "benchmarks", "build_hook.py"):
            found = set()
            for node in ast.walk(ast.parse((ROOT / path).read_bytes())):
                if isinstance(node, ast.Import):
                    found |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom):
                    found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            graph[name] = found & names.keys()
    return graph


def test_no_file_imports_from_a_floor_above_its_own():
    def floor(name):
        return FLOOR[name.partition(".")[0]]

    pairs = [(name, other) for name, others in imports().items() for other in others]
    assert len(pairs) > 100
    assert not [(name, other) for name, other in pairs if floor(other) > floor(name)]


def test_no_files_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())  # raises at a circle
    assert order.index("model.gpt") < order.index("train") < order.index("heed")
