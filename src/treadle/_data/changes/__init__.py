"""Tracking what training changes in data sets and samplers, so that workers and checkpoints get it."""
