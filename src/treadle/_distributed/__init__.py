"""The process group of a job, and the device of each process."""
