"""Iterable data sets and other streams of batches, and how they resume."""
