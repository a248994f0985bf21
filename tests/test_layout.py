"""The rules of docs/architecture.md that a reader cannot see from one file."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "flowtt_torchrec"
SOURCES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
LAYERS = ["tt", "ops", "modules", "distributed", "serving"]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_private_names_of_other_packages_stand_in_one_module():
    nodes = [node for path, tree in SOURCES.items() if not path.startswith("internals/") for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | {"_replace", "_asdict", "_fields"}
    ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    ours |= {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)}
    used = {node.attr for node in attributes}
    used |= {alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    assert not set(filter(is_private, used)) - ours


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_only_to_earlier_layers(layer):
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], "errors", "records", "timing", ""}
    allowed |= {"internals"} if layer != "tt" else set()
    for path, tree in SOURCES.items():
        modules = [
            node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and path.startswith(layer)
        ]
        assert {f"{name}.".split(".")[1] for name in modules if name.startswith("flowtt_torchrec")} <= allowed, path
