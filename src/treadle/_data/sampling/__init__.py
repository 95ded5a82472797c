"""The order of the samples: shuffling, samplers, and the lengths of epochs."""
