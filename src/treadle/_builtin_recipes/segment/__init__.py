"""Semantic segmentation, from images and their masks."""
