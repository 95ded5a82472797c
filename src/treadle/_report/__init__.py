"""What a person reads of runs: the page, the list and the charts. It needs only the folders, and no torch."""
