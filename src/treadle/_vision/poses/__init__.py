"""Poses of animals: their types, their boxes, and the reader of SLEAP's files."""
