"""Skeletons and heatmaps on their crops."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from treadle._recipes.keypoints.dataset import Crop, Crops
from treadle._vision import drawing, warp
from treadle._vision.sheet import contact_sheet, tail

_SIDE = 256
_SHOWN_FROM = 0.05


def labelled(crop: Crop, facts: Mapping[str, Any]) -> np.ndarray:
    return _posed(crop, crop.points.numpy(), facts)


def predicted(crop: Crop, found: np.ndarray, facts: Mapping[str, Any]) -> np.ndarray:
    """A joint with next to no peak is left out."""
    points = warp.warp_points(found[:, :2], crop.view.numpy())
    return _posed(crop, np.where(found[:, 2:] >= _SHOWN_FROM, points, np.nan), facts)


def comparison(crops: Crops, looks: Sequence[Any], facts: Mapping[str, Any]) -> dict[str, Image.Image]:
    """A column for each figure: its labels, the prediction, and the heatmaps."""
    colours, shown, (found, heat) = drawing.colours_of(facts["joints"]), [crops[n] for n in range(len(crops))], looks
    cells = [labelled(crop, facts) for crop in shown]
    cells += [predicted(crop, own, facts) for crop, own in zip(shown, found.numpy(), strict=True)]
    for crop, own in zip(shown, heat.numpy(), strict=True):
        cells.append(drawing.glow(drawing.fitted(crop.image.numpy(), _SIDE), own, [*colours.values()]))
    captions = [tail(figure.name, 26) for figure in crops.samples]
    captions += ["predicted"] * len(shown) + ["heatmaps"] * len(shown)
    return {"keypoints": contact_sheet(cells, captions, side=_SIDE, columns=len(shown), key=colours)}


def _posed(crop: Crop, points: np.ndarray, facts: Mapping[str, Any]) -> np.ndarray:
    picture = drawing.fitted(crop.image.numpy(), _SIDE)
    points = (points + 0.5) * _SIDE / max(crop.image.shape[:2]) - 0.5
    drawing.draw_pose(picture, points, facts["limbs"], [*drawing.colours_of(facts["joints"]).values()])
    return picture
