"""Data loading: the batch at any position of a run, the same in every process and after every resume.

The words used here:
    loader       What the user passes to `fit`: a `DataLoader`, or any iterable of batches.
    dataset      The loader's source of samples.
    sampler      The loader's source of indices.
    feed         Treadle's reader of one loader. The engine knows data only through `feeds.Feed`.
    batch        The samples of one step, over all processes. Its number is its position in the epoch, from 0.
    shard        One process's part of a batch.
    micro-batch  The part of a shard that goes through the model in one forward pass.

From a `DataLoader` to a batch:
    1. `feeds.feed_for` wraps the loader in a `map_style.MapStyleFeed`, and the loop iterates its `training_batches`.
    2. `sampling/` gives the indices of each batch, from the seed and the epoch.
    3. `fetch.BatchFetcher` seeds, loads and collates them. `dataset_reader` runs it in this process or in `workers/`.
    4. `batch.BatchSharding` picks the rows that it loads: this process's shard, cut into micro-batches.

A loader that cannot be indexed is a stream. `streams.stream.StreamFeed` iterates it, in place of steps 2 and 3.
`changes/` and `fingerprints/` are off this path: they let a resume restore and recognise the data.
"""
