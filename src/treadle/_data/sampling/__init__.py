"""The order of the samples: shuffling, samplers, and the lengths of epochs.

`order.SampleOrder` gives an epoch's indices in chunks: computed by `shuffle`, or drawn by `samplers`.
`training_order.TrainingOrder` adds a run's position in that order, and saves it in checkpoints.
"""
