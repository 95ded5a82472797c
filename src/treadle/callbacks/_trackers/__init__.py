"""Experiment trackers: callbacks that copy a run's settings and history to MLflow or Weights & Biases."""
