"""Diagnosis: the cause of a NaN, the learning-rate finder, and the size and FLOPs of the model."""
