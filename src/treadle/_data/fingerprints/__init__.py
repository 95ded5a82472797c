"""Fingerprints of a data set, by which a resume recognises its data."""
