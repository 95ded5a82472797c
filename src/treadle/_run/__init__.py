"""The run folder and the terminal: what a run records and shows. Nothing here needs torch."""
