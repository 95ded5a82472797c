"""The public surface is promised for good. `surface.txt` may gain a line, and may never lose one.

To write it anew: `python tests/test_surface.py > tests/surface.txt`.
"""

import inspect
import os
import pkgutil
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from importlib.resources import files

import pytest
import typer
from pydantic import BaseModel
from support.paths import TESTS

import treadle
from treadle import _recipes
from treadle._cli.main import app
from treadle._commands.loading import Predictor
from treadle._data.batch import ReplayedBatch
from treadle._engine.diagnostics.lr_finder import LRFinderResult
from treadle._engine.plan import FitOptions


def arguments(name, function):
    """A line for each, with its place if it can be given by place, and its default."""
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    yield name
    for position, parameter in enumerate(parameters):
        where = (
            f" at {position}" if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.VAR_POSITIONAL) else ""
        )
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}({parameter.name}{where}{default})"


def members(name, cls):
    treadle_bases = [base for base in cls.__mro__ if base.__module__.startswith("treadle")]
    public = [base for base in treadle_bases[1:] if not base.__name__.startswith("_")]
    yield from (f"{name} is a {base.__name__}" for base in public[:1])
    keys = {key for base in treadle_bases for key in [*vars(base), *vars(base).get("__annotations__", ())]}
    if issubclass(cls, BaseModel):
        keys -= {"model_config", *cls.model_fields}  # the settings are listed with the command
    for key in sorted(keys):
        if key == "__init__" and not getattr(cls, "_is_protocol", False):
            yield from arguments(name, cls.__init__)
        elif not key.startswith("_") and not any(hasattr(base, key) for base in public):
            member = getattr(cls, key, None)
            yield from arguments(f"{name}.{key}", member) if inspect.isfunction(member) else [f"{name}.{key}"]


def library():
    for module in (
        treadle,
        treadle.callbacks,
        treadle.errors,
        treadle.metrics,
        treadle.recipes,
        treadle.schedules,
        treadle.vision,
    ):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            yield name
            if inspect.isfunction(value):
                yield from arguments(name, value)
            elif inspect.isclass(value):
                yield from members(name, value)
    for package in (treadle.recipes, treadle.vision):
        for helpers in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            yield from (f"{helpers.name}.{key}" for key in import_module(helpers.name).__all__)
    yield from (f"treadle.Trainer.fit({key})" for key in FitOptions.__annotations__)
    yield from (f"treadle.Trainer.replay().{key}" for key in ReplayedBatch._fields)
    yield from (f"treadle.Trainer.find_rate().{key}" for key in LRFinderResult.__annotations__)
    yield from arguments("treadle.load().predict", Predictor.predict)
    yield from arguments("treadle.load().decide", Predictor.decide)


def command():
    group = typer.main.get_command(app)
    for name, subcommand in [("", group), *group.commands.items()]:
        yield f"$ treadle {name}".strip()
        flags = [flag for parameter in subcommand.params for flag in parameter.opts if flag.startswith("-")]
        yield from (" ".join(f"$ treadle {name} {flag}".split()) for flag in flags)
    common = treadle.recipes.Settings.model_fields
    yield from (f"every recipe: {key}" for key in common)
    for recipe in _recipes.BUILT_IN:
        yield from (f"{recipe}: {key}" for key in _recipes.settings_of(recipe).model_fields if key not in common)


def surface():
    return list(dict.fromkeys([*library(), *command()]))


def test_the_public_surface_is_the_pinned_one():
    pinned = set((TESTS / "surface.txt").read_text("utf-8").splitlines())
    assert not pinned - set(surface()), "this would break users' programs"
    assert not set(surface()) - pinned, "make these private, or pin them for good"


def test_the_package_has_its_version_and_its_types(run):
    assert run("--version") == f"treadle {version('treadle')}\n"
    assert files("treadle").joinpath("py.typed").is_file()


@pytest.mark.slow
def test_the_shell_completes_commands_recipes_and_keys():
    for line, word in {"trai": "train", "train cl": "classify", "train classify digits epo": "epochs="}.items():
        completion = {"COMP_WORDS": f"treadle {line}", "COMP_CWORD": str(len(line.split()))}
        variables = os.environ | completion | {"_TREADLE_COMPLETE": "complete_bash"}
        assert subprocess.check_output([sys.executable, "-m", "treadle"], env=variables, text=True).split() == [word]


if __name__ == "__main__":
    print("\n".join(surface()))
