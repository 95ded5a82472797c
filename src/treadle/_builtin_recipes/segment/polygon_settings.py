"""The settings of `segment` for labels that are polygons, and for rasters on a map."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from treadle.recipes import setting

POLYGON_SETTINGS_FOR_SCORING = frozenset({"polygons", "class_field", "outside", "check_place", "trace"})


class PolygonSettings(BaseModel):
    """A part of `SegmentSettings`."""

    model_config = ConfigDict(defer_build=True)

    polygons: str | None = setting(
        None, "A pattern for the files of polygons, such as *.gpkg. By default they are used if there are no masks."
    )
    class_field: str = setting("auto", "The attribute of a map's polygons that holds their class; or none.", "fixed")
    outside: Literal["auto", "background", "unlabelled"] = setting(
        "auto", "What lies outside the polygons: background if all objects are drawn, unlabelled if samples.", "fixed"
    )
    check_place: bool = setting(True, "Refuse a mask that lies elsewhere on the map than its image.", "free")
    trace: bool = setting(True, "Also write what is predicted on a map as polygons.", "free")
