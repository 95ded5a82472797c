"""Irregular time series: one answer for each subject, from observations at any times."""
