"""Signal handling: Ctrl-C, SIGTERM and SIGUSR1 save a checkpoint and end the run."""
