"""Resuming a run: whether it is the same run, reading older formats, and restoring its state."""
