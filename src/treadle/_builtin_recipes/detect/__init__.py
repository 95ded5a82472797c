"""The `detect` recipe: object detection with bounding boxes. Start reading at `recipe.py`."""
