"""`--recipe PATH`: importing the user's own recipes, from a Python file or from a package's `recipe.py`."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from treadle.errors import SettingError

_FILE_IN_PACKAGE = "recipe.py"


def import_recipe(path: Path) -> None:
    """Import the file or the package under its own name, so that spawned workers can import it too."""
    source = path.resolve()
    if source.name == _FILE_IN_PACKAGE and source.with_name("__init__.py").is_file():
        source = source.parent
    if source.is_dir():
        if not (source / _FILE_IN_PACKAGE).is_file() or "." in source.name:
            raise SettingError(f"--recipe {path} must be a folder with a {_FILE_IN_PACKAGE}, and no dot in its name.")
        top_name = source.name
        module_name = f"{top_name}.recipe"
    else:
        if source.suffix != ".py" or not source.is_file() or "." in source.stem:
            raise SettingError(
                f"--recipe {path} must be a Python file, with no other dot in its name, or a folder with a "
                f"{_FILE_IN_PACKAGE}."
            )
        top_name = source.stem
        module_name = top_name
    sys.path.insert(0, str(source.parent))
    if source not in _locations_of(top_name):
        raise SettingError(f"Another module is called {top_name}. Rename {path}.")
    import_module(module_name)
    os.environ["TREADLE_RECIPE"] = str(source)  # for the processes of `verify`


def _locations_of(module_name: str) -> list[Path]:
    """Return the file or the folder that importing this name would load."""
    try:
        spec = find_spec(module_name)
    except ValueError:  # a module that is loaded and has no spec, such as `__main__`
        return []
    if spec is None:
        return []
    locations = [*(spec.submodule_search_locations or ()), spec.origin]
    return [Path(location).resolve() for location in locations if location]
