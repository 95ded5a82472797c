"""Batches as a function of the seed and a position, read from the DataLoader that describes them."""
