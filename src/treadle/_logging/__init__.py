"""Logging: the terminal's progress bar and tables, a run's log files, and TensorBoard. Nothing here needs torch."""
