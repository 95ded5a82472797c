"""Fingerprints of a dataset, by which a resume recognises its data."""
