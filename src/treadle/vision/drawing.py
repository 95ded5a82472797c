"""Drawing masks, poses, heatmaps, charts and contact sheets."""

from treadle._recipes.core.previews import evenly_spaced_indices
from treadle._vision.charts import Charts
from treadle._vision.drawing import as_picture, colours_of, distinct_colours, draw_pose, overlay, overlay_heatmaps
from treadle._vision.sheet import Colour, contact_sheet, encode_picture, save_picture, shortened_name

__all__ = [
    "Charts",
    "Colour",
    "as_picture",
    "colours_of",
    "contact_sheet",
    "distinct_colours",
    "draw_pose",
    "encode_picture",
    "evenly_spaced_indices",
    "overlay",
    "overlay_heatmaps",
    "save_picture",
    "shortened_name",
]
