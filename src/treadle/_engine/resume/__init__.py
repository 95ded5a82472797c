"""Resuming a run from its checkpoint. Start reading at `start.py`.

`policy.py` decides whether a `fit` may resume, by comparing the signatures of its script and data with the
checkpoint's. `restore.py` puts the saved state back.
"""
