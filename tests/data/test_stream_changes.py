"""What a callback changes in a stream is state."""

import pytest
import torch
from support import tiny
from torch.utils.data import DataLoader, IterableDataset

from treadle import callbacks
from treadle._data.changes.tracker import DataChangeTracker
from treadle.errors import SettingError


class Scaled(IterableDataset):
    def __init__(self):
        self.points = tiny.points(16)
        self.scale = 1.0
        self.transform = torch.sin

    def __iter__(self):
        for index in range(len(self.points)):
            inputs, label = self.points[index]
            yield self.transform(inputs) * self.scale, label


class Rescale(callbacks.Callback):
    def __init__(self, *streams):
        self._streams = streams

    def on_step(self, trainer):
        if trainer.step in (1, 4, 6):
            for stream in self._streams:
                stream.scale = 1.0 + trainer.step


def train(folder, crash=None, workers=0):
    streams = Scaled(), Scaled()
    run = tiny.trainer(run_dir=folder, callbacks=[Rescale(*streams), tiny.At(crash)], checkpoint_every=1)
    history = run.fit(*(DataLoader(stream, 4, num_workers=workers) for stream in streams), epochs=3)
    return history, streams[0].scale


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_changes_within_and_between_epochs_survive_a_crash_at_any_step(workers):
    whole = train("whole", workers=workers)
    for step in range(2, 12):
        with pytest.raises(tiny.Crashed):
            train("run", step, workers)
    assert train("run", workers=workers) == whole
    assert tiny.result("run") == tiny.result("whole")
    assert train("run", workers=workers) == whole


def test_a_change_at_every_step_takes_no_look_at_all_the_rows(monkeypatch):
    def looks(batch_size):
        calls = []
        stream = Scaled()
        monkeypatch.setattr(DataChangeTracker, "scan", lambda tracker: calls.append(scan(tracker)))
        for values in tiny.trainer(run_dir=None).fit_steps(DataLoader(stream, batch_size), epochs=1):
            stream.scale = 1.0 + values["step"]
        return len(calls)

    scan = DataChangeTracker.scan
    assert looks(1) == looks(4)


def test_a_new_transform_that_the_resume_lacks_is_refused():
    def swap(crash):
        stream = Scaled()
        change = tiny.At(4, lambda trainer: setattr(stream, "transform", torch.cos))
        tiny.trainer(callbacks=[change, tiny.At(crash)], checkpoint_every=1).fit(DataLoader(stream, 4), epochs=3)

    with pytest.raises(tiny.Crashed):
        swap(7)
    with pytest.raises(SettingError, match=r"dataset\.transform.*on_start"):
        swap(None)
