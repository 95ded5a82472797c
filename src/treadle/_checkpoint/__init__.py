"""Checkpoints and kept weights: atomic, hashed, free of pickle, and written in the background."""
