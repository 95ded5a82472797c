"""Checkpoint writing and reading. Checkpoints are atomic, hashed, free of pickle, and saved in the background.

To follow how a checkpoint is written, read in this order:

- `async_writer.py` copies the state, and hands it to a thread.
- `store.py` writes the checkpoint's folder atomically, finds the newest one for a resume, and deletes old ones.
- `manifest.py` and `tensorfile.py` are the formats of the files in that folder.

To load weights, `sources.py` finds them by a label or a path, and `weights.py` and `widths.py` put them into a model.
"""
