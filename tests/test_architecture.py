"""The package's layers: imports run one way, and the engine knows nothing of what is built on it."""

import ast
from functools import cache
from pathlib import Path
from typing import NamedTuple

import treadle

ROOT = Path(treadle.__file__).parent
LAYERS = [
    ["_output", "_urls", "_isolated_thread"],
    ["_version", "errors", "_migration"],
    ["_configs"],
    ["_nest", "_seeding", "_codec", "_distributed", "_formats", "_latency"],
    ["_run"],
    ["_logging"],
    ["_data", "_checkpoint", "metrics", "callbacks"],
    ["schedules", "_watchdog", "_remote"],
    ["_step"],
    ["_scoring"],
    ["_engine", "_report"],
    ["_trainer"],
    ["_vision", "_slim", "_export", "_verify"],
    ["_recipes"],
    ["recipes", "vision", "_tracking"],
    ["_builtin_recipes", "_commands"],
    ["_cli"],
    ["__init__", "__main__"],
]
"""The top-level modules and packages, from the bottom up. Those in one list do not import each other."""
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


class Import(NamedTuple):
    source: tuple[str, ...]
    """The importing file within the package, such as `("_engine", "loop")`."""
    target: tuple[str, ...]
    """The full name of what it imports, such as `("treadle", "_data", "batch", "Batch")`."""


def syntax_nodes(path):
    return ast.walk(ast.parse(path.read_text("utf-8")))


@cache
def all_imports():
    imports = []
    for path in ROOT.rglob("*.py"):
        source = path.relative_to(ROOT).with_suffix("").parts
        for node in syntax_nodes(path):
            if isinstance(node, ast.Import):
                imports += [Import(source, tuple(alias.name.split("."))) for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imports += [Import(source, (*node.module.split("."), alias.name)) for alias in node.names]
    return imports


def internal_imports():
    """Return the imports of something within the package, with the target's name relative to it."""
    return [Import(source, target[1:]) for source, target in all_imports() if target[0] == "treadle" and target[1:]]


def test_each_layer_imports_only_from_those_below():
    upward = [
        (source, target)
        for source, target in internal_imports()
        if target[0] != source[0] and LEVELS[target[0]] >= LEVELS[source[0]]
    ]
    assert not upward


def test_the_built_in_recipes_import_only_public_names():
    for source, target in internal_imports():
        if source[0] == "_builtin_recipes":
            assert not any(part.startswith("_") for part in target), (source, target)


def test_what_recipes_share_reaches_the_engine_through_its_public_names_alone():
    private_layers = set()
    for source, target in internal_imports():
        if source[0] == "_recipes" and any(part.startswith("_") for part in target[:2]):
            private_layers.add(target[0])
    assert private_layers == {"_recipes", "_vision", "_formats", "_logging", "_migration", "_run", "_remote"}


def test_the_engine_imports_neither_the_report_nor_the_recipes():
    engine_level = LEVELS["_engine"]
    for source, target in internal_imports():
        if source[0] != "_report" and LEVELS[source[0]] <= engine_level:
            assert target[0] not in ("_report", "_recipes", "recipes"), source


def test_the_engine_looks_up_no_recipe_in_a_run():
    for path in [ROOT / "_trainer.py", *(ROOT / "_engine").rglob("*.py")]:
        constants = [node.value for node in syntax_nodes(path) if isinstance(node, ast.Constant)]
        assert "recipe" not in constants, path


def test_the_run_folder_needs_no_torch():
    importing_torch = {source[0] for source, target in all_imports() if target[0] == "torch"}
    assert importing_torch.isdisjoint({"_migration", "_run", "_logging", "_report", "_remote"})


def test_the_loop_fits_a_screen():
    functions = {
        node.name: node for node in syntax_nodes(ROOT / "_engine/loop.py") if isinstance(node, ast.FunctionDef)
    }
    for name in ("training_loop", "train_step"):
        assert functions[name].end_lineno - functions[name].lineno < 35, name
