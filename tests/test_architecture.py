"""Imports run one way."""

import ast
from functools import cache
from pathlib import Path

import treadle

ROOT = Path(treadle.__file__).parent
LAYERS = [
    ["_output"],
    ["_version", "errors"],
    ["_nest", "_seeding", "_codec", "_distributed", "_formats", "_latency"],
    ["_run"],
    ["_logging"],
    ["_report"],
    ["_data", "_checkpoint", "metrics", "callbacks"],
    ["schedules", "_watchdog"],
    ["_step"],
    ["_scoring"],
    ["_engine"],
    ["_vision", "_slim", "_export", "_verify"],
    ["_recipes"],
    ["_commands", "recipes"],
    ["_cli"],
    ["__init__", "__main__"],
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


@cache
def imports():
    return list(_imports())


def _imports():
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = [node.module] if isinstance(node, ast.ImportFrom) else []
                for alias in node.names:
                    yield path.relative_to(ROOT).with_suffix("").parts, ".".join([*prefix, alias.name]).split(".")


def test_each_layer_imports_only_from_those_below():
    upward = [
        (source, target)
        for source, target in imports()
        if target[0] == "treadle" and target[1:2] not in ([], [source[0]]) and LEVELS[target[1]] >= LEVELS[source[0]]
    ]
    assert not upward


def test_recipes_reach_the_engine_through_its_public_names_alone():
    used = {tuple(target[1:3]) for source, target in imports() if source[0] == "_recipes" and target[0] == "treadle"}
    private = {name[0] for name in used if name and any(part.startswith("_") for part in name)}
    assert private == {"_recipes", "_vision", "_formats", "_logging", "_run"}


def test_the_run_folder_needs_no_torch():
    assert not [
        source for source, target in imports() if source[0] in ("_run", "_logging", "_report") and target[0] == "torch"
    ]


def test_the_loop_fits_a_screen():
    source = (ROOT / "_engine/trainer.py").read_text("utf-8")
    loop = next(node for node in ast.walk(ast.parse(source)) if getattr(node, "name", "") == "_loop")
    assert loop.end_lineno - loop.lineno < 35
