"""95% confidence intervals for the metrics, by the bootstrap. Start reading at `bootstrap.py`.

- A group is a set of samples that are not independent, such as one patient's images. Groups are resampled whole.
- A bucket is what is actually resampled: one group, or several where there are too many.
- A draw is one bootstrap replicate: a weight, or a number of copies, for each bucket.
- A group's support is how much it counts towards a score.
"""
