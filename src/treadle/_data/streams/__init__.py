"""Streams (an `IterableDataset`, or any other iterable of batches), and how they resume.

`stream.StreamFeed` reads each epoch with a `reader.EpochReader`, from the `source.StreamSource` that wraps the user's
loader. At a resume, `seek` brings a reader back to the position in `saved_state`.
"""
