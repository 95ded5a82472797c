"""Streams (an `IterableDataset`, or any other iterable of batches), and how they resume.

`stream.StreamFeed` reads each epoch with a `reader.EpochReader`, from the `source.StreamSource` that wraps the user's
loader. It keeps its `progress`, which a checkpoint holds as `saved_state`. `resume` decides where to go on, and `seek`
brings a reader there. `branch` compares the stream with that of a parent run.
"""
