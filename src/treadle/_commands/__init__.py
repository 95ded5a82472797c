"""Running a recipe: what the commands do, and `treadle.load`."""
