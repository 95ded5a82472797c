"""The run folder: `run.json`, the lock, atomic writes, safe reads, and which files are Treadle's to replace.

Nothing here needs torch.
"""
