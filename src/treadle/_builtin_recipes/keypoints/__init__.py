"""Keypoints of people and animals, found top-down in heatmaps."""
