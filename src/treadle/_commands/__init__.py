"""What each `treadle` command does, and `treadle.load`. The command line in `_cli` is a thin layer over this.

`config.py`, `branch_config.py`, `stored.py`, `sweeping.py`, `run_location.py` and `reporting.py` need no torch, so that
a mistake in a command is refused at once.
"""
