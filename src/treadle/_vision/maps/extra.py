"""The optional packages for maps."""

from importlib.util import find_spec

from treadle.errors import SettingError

INSTALL_GEO = "pip install 'treadle[geo]'"

_PACKAGES = ("rasterio", "shapely", "pyogrio", "pyproj")


def has_geo() -> bool:
    """Return whether the extra `geo` is installed."""
    return all(map(find_spec, _PACKAGES))


def require_geo(task: str) -> None:
    """Raise a `SettingError` that says what to install for a task, such as "Reading fields.shp"."""
    if not has_geo():
        raise SettingError(f"{task} needs packages for maps that are not installed: {INSTALL_GEO}")
