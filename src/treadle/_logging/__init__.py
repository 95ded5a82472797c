"""A run's logs: the terminal, the log files and TensorBoard. Nothing here needs torch."""
