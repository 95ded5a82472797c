"""Rasters on a map: their places, the areas of their pixels, and outlines. They need the extra `geo`."""
