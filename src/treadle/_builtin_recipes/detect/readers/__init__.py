"""The readers of label files. Each takes a `DataFolder`, and returns `Labels`."""
