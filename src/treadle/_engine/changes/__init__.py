"""Tracking what training changes beside the weights, such as flags and attributes, so that checkpoints hold it."""
