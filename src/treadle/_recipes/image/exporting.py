"""Describing the input of an exported image model, and how a file's values become that input."""

import torch

from treadle._recipes.core.export_spec import ExportInput
from treadle._vision.band_facts import BandFacts


def image_input(height: int | str, width: int | str, bands: int = 3) -> dict[str, ExportInput]:
    """Return the inputs of a model that takes a batch of uint8 images, with the channels last."""
    meaning = f"{'RGB' if bands == 3 else 'Bands'} from 0 to 255. The model normalises them itself."
    return {"images": ExportInput(torch.uint8, ("batch", height, width, bands), meaning)}


def band_preprocessing(facts: BandFacts) -> dict[str, object]:
    """Return the preprocessing entries that say how a file's values become the model's 0 to 255."""
    about: dict[str, object] = {}
    if "value_type" in facts:
        about["value_type"] = facts["value_type"]
        about["bands"] = 1 if facts["is_grey"] else facts["bands"]
        about["values"] = (
            "The model is for files of that value_type and number of bands. Repeat one grey band three times. "
            "Blend transparent pixels with 255, and set those without data to 255."
        )
    if facts.get("ranges"):
        about["ranges"] = facts["ranges"]
        about["deep_images"] = (
            "Before resizing, map each band so that its numbers in ranges become evenly spaced levels from 0 to 255, "
            "with straight lines between them. Clip, and round."
        )
    return about
