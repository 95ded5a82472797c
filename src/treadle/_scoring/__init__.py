"""Evaluation and prediction, running losses and metrics, confidence intervals, and the best scores so far."""
