"""A module imports only from its own layer, those before it, and declared dependencies."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import qloader

PACKAGE = Path(qloader.__file__).parent
LAYERS = [
    *("allocation", "caching"),
    *("compat", "errors", "libraries", "memory", "profiling", "spans", "permutations"),
    "threads",
    *("primitives", "engines", "encoding", "circuits", "frameworks", "presets", "encoder"),
    *(
        "pairwise",
        "fidelity",
        "kernel_methods",
        "plot",
        "columns",
        "sources",
        "views",
        "pipeline",
        "loader",
        "integrations",
    ),
    "__init__",
]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def test_no_module_imports_from_a_later_layer():
    for path in PACKAGE.rglob("*.py"):
        layer = Path(path.relative_to(PACKAGE).parts[0]).stem
        imported = {name[1] for name in imported_names(path) if name[0] == "qloader"}
        assert imported <= set(LAYERS[: LAYERS.index(layer) + 1]), path


def test_every_imported_library_is_declared():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    declared = {re.match(r"\w+", line)[0] for line in sum(extras, project["dependencies"])}
    callers = {"jax", "lightning", "pytorch_lightning"}  # imported only once they have called us
    imported = {name[0] for path in PACKAGE.rglob("*.py") for name in imported_names(path)}
    libraries = {{"PIL": "pillow"}.get(name, name) for name in imported - sys.stdlib_module_names}
    assert libraries <= declared | callers
