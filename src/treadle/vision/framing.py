"""Resizing a new image as a sharper photo or as a wider survey, and refusing one that may be either."""

from treadle._recipes.image.framing import FramingFacts, TrainingFiles, check_framing, scale_for

__all__ = ["FramingFacts", "TrainingFiles", "check_framing", "scale_for"]
