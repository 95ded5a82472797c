"""Drawing poses, charts and contact sheets."""

from treadle._vision.charts import Charts
from treadle._vision.drawing import as_picture, distinct_colours, draw_pose
from treadle._vision.sheet import Colour, contact_sheet, font_of_size, shortened_name

__all__ = [
    "Charts",
    "Colour",
    "as_picture",
    "contact_sheet",
    "distinct_colours",
    "draw_pose",
    "font_of_size",
    "shortened_name",
]
