"""Evaluation and prediction, running metrics, confidence intervals, and the best scores so far."""
