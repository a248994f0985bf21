"""The rules of docs/architecture.md that a reader cannot see from one file."""

import ast
import functools
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "flowtt_torchrec"
SOURCES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
LAYERS = ["tt", "ops", "modules", "distributed", "serving", "conversion"]
OUTSIDE_INTERNALS = [path for path in sorted(SOURCES) if not path.startswith("internals/")]
# Named tuples and ctypes document these.
PUBLIC = {"_replace", "_asdict", "_fields", "_fields_"}


def is_private(name):
    return name.startswith("_") and name.isidentifier() and not name.endswith("__") and name != "_"


def nodes_of(tree, *kinds):
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def defined_in(tree):
    """The names of the functions, classes and attributes that `tree` defines."""
    names = {node.name for node in nodes_of(tree, ast.FunctionDef, ast.ClassDef)}
    names |= {node.id for node in nodes_of(tree, ast.Name) if isinstance(node.ctx, ast.Store)}
    stored = [node for node in nodes_of(tree, ast.Attribute) if isinstance(node.ctx, ast.Store)]
    return names | {node.attr for node in stored if ast.unparse(node.value) == "self"}


def foreign_names(tree):
    """The private names that `tree` uses, but that are not its own."""
    own = defined_in(tree)
    foreign = set()
    for node in nodes_of(tree, ast.Attribute):
        is_on_self = ast.unparse(node.value) in ("self", "cls")
        # Another object may be of a class of this file, unless PyTorch's or TorchRec's objects have that name too.
        if node.attr not in own or (not is_on_self and node.attr in used_by_internals()):
            foreign.add(node.attr)
    for node in nodes_of(tree, ast.Import, ast.ImportFrom):
        paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
        foreign.update(".".join(paths).split("."))
    for node in nodes_of(tree, ast.Call):
        if ast.unparse(node.func) in ("getattr", "hasattr", "setattr", "attrgetter"):
            names = [each.value for each in node.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
            foreign.update(set(names) - own)
    for node in nodes_of(tree, ast.Set):
        names = [each.value for each in node.elts if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        foreign.update(set(names) - own)
    return set(filter(is_private, foreign)) - PUBLIC


@functools.cache
def used_by_internals():
    trees = [tree for path, tree in SOURCES.items() if path.startswith("internals/")]
    return {node.attr for tree in trees for node in nodes_of(tree, ast.Attribute)}


def test_private_names_of_other_packages_stand_in_internals():
    found = {path: foreign_names(SOURCES[path]) for path in OUTSIDE_INTERNALS}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "module._modules",
        "self._lookups",
        "self._rank = sharding._rank",
        "getattr(sharder, '_use_index_dedup')",
        "from torch._dynamo import config",
        "allowed = {'_StorageInfo'}",
    ],
)
def test_that_check_finds_each_way_to_use_one(source):
    assert foreign_names(ast.parse(source))


def test_no_result_depends_on_the_call_stack_a_process_wide_hook_or_the_command_line():
    forbidden = re.compile(
        r"_getframe|currentframe|inspect\.stack|f_locals|f_back|extract_stack|walk_stack|sys\.(orig_)?argv"
        r"|register_optimizer_step_\w+_hook|register_module_\w+_hook"
    )
    assert [path for path, tree in SOURCES.items() if forbidden.search(ast.unparse(tree))] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_only_to_earlier_layers(layer):
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], "errors", "records", "timing"}
    if layer != "tt":
        allowed.add("internals")
    for path, tree in SOURCES.items():
        if path.startswith(f"{layer}/"):
            names = [f"{node.module}.{alias.name}" for node in nodes_of(tree, ast.ImportFrom) for alias in node.names]
            names += [alias.name for node in nodes_of(tree, ast.Import) for alias in node.names]
            assert {name.split(".")[1] for name in names if name.startswith("flowtt_torchrec.")} <= allowed, path
