"""Distributed training: the process group of a job, its collectives, and the device of each process."""
