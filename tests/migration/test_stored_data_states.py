"""A checkpoint of format 1 says nothing of changes to the data, so those that a script makes between `fit`s stand."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from treadle._data.feeds import feed_for
from treadle._distributed.world import World
from treadle._migration.checkpoint import ResumingFit, migrate_state


class Indexed(Dataset):
    def __init__(self):
        self.shift = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + self.shift


class Streamed(IterableDataset):
    def __init__(self):
        self.shift = 0

    def __iter__(self):
        return (index + self.shift for index in range(8))


def migrated(streams):
    signature = {"fixed": {}, "changeable": {"": {}}, "tensors": {}}
    state = {"identity": signature, "running": {"metrics": []}, "streams": streams}
    return migrate_state(state, {"format": 1, "files": {}}, ResumingFit(str, (), (), ["val"]))


def feed_of(dataset, *, training):
    return feed_for(DataLoader(dataset, 4), 0, World(), torch.device("cpu"), training=training)


def rows_of(batch):
    return batch.micro_batches[0].data.tolist()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("dataset_type", "streams"), [(Indexed, []), (Streamed, [None])])
def test_a_scripts_edits_between_stages_stand(dataset_type, streams, training):
    state = migrated(streams)
    dataset = dataset_type()
    feed = feed_of(dataset, training=training)

    def last_batch(epoch, start):
        batches = feed.training_batches(epoch, start) if training else feed.evaluation_batches(None)
        rows = next(rows_of(batch) for batch in batches if rows_of(batch)[0] % 100 == 4)
        batches.close()
        return rows

    dataset.shift = 100
    for _ in range(2):  # the run is past two stages
        feed.note_script_is_behind()
        feed.close()
    feed.load_state_dict(state["streams"] if training else state["validation data"]["val"])
    assert last_batch(0, 1) == [104, 105, 106, 107]

    later_states = feed.state_dict()
    feed.close()
    dataset.shift = 200
    feed.load_state_dict(later_states)
    assert last_batch(1, 0) == [204, 205, 206, 207]


def test_a_stream_takes_nothing_from_a_map_style_loaders_state():
    dataset = Indexed()
    indexed = feed_of(dataset, training=True)
    dataset.shift = 100
    stream = feed_of(Streamed(), training=True)
    stream.load_state_dict(indexed.state_dict())
    assert rows_of(next(stream.training_batches(1, 0))) == [0, 1, 2, 3]
    assert not stream.state_dict()[0]["seeds_each_batch"]
