"""Multi-object tracking: an online tracker, its scores, and the files of tracks. Start reading at `tracker.py`."""
