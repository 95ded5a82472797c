"""Data fingerprints: other data differs, the same data does not, and taking one changes nothing."""

import ctypes
import functools
import itertools
import json
import mmap
import multiprocessing
import os
import random
import shutil
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import processes, tiny
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

import treadle
from treadle._data.fingerprints.content import content_fingerprint, same_content
from treadle.errors import SettingError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere only the held arrays are compared")


def content(data):
    is_loader = isinstance(data, (DataLoader, Batches))
    return json.loads(json.dumps(content_fingerprint(data if is_loader else DataLoader(data, 4), 0), allow_nan=False))


def same(one, other):
    return same_content(content(one), content(other))


def rows(seed=0, count=200):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 4, generator=generator), torch.randint(3, (count,), generator=generator)


class Batches(list):
    pass


class Arrays(Dataset):
    def __init__(self, inputs, labels):
        self.inputs = inputs.numpy()
        self.labels = labels.tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"x": self.inputs[index] + np.random.randn() + treadle.rng().random(), "y": self.labels[index]}


class Computed(Dataset):
    """Its samples can be seen only by loading them."""

    def __init__(self, load, count=200):
        self.load = load
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.load(index)


class Table(Dataset):
    def __init__(self, inputs, labels):
        self.table = pd.DataFrame(inputs.numpy()).assign(label=labels.numpy())

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return self.table.iloc[index].to_numpy()


class Streamed(IterableDataset):
    def __init__(self, inputs, labels):
        self.inputs = inputs
        self.labels = labels

    def __iter__(self):
        raise AssertionError("reading a stream may use it up")


def hugging_face(inputs, labels):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"x": inputs.tolist(), "y": labels.tolist()}).with_format("torch")


WHOLE = {
    "tensors": TensorDataset,
    "subset": lambda inputs, labels: Subset(TensorDataset(inputs, labels), range(5, 190)),
    "concatenated": lambda inputs, labels: ConcatDataset([TensorDataset(*rows(9)), TensorDataset(inputs, labels)]),
    "arrays": Arrays,
    "table": Table,
    "hugging face": hugging_face,
}
SAMPLED = {
    "list": lambda inputs, labels: list(zip(inputs, labels.tolist(), strict=True)),
    "batches": lambda inputs, labels: Batches(zip(inputs.split(10), labels.split(10), strict=True)),
    "computed": lambda inputs, labels: Computed(lambda index: (inputs[index], f"class {labels[index]}")),
}


@pytest.mark.slow
@pytest.mark.parametrize("dataset_name", [*WHOLE, *SAMPLED])
def test_another_fold_other_labels_and_another_order_differ_but_last_bits_do_not(dataset_name):
    make = (WHOLE | SAMPLED)[dataset_name]
    inputs, labels = rows()
    first = content(make(inputs, labels))
    assert same_content(first, content(make(*rows())))
    assert same_content(first, content(make(inputs.nextafter(rows(1)[0]), labels)))
    assert not same_content(first, content(make(rows(1)[0], labels)))
    assert not same_content(first, content(make(inputs, (labels + 1) % 3)))
    assert not same_content(first, content(make(inputs.flip(0), labels.flip(0))))


@pytest.mark.slow
@pytest.mark.parametrize("dataset_name", WHOLE)
def test_one_changed_label_is_seen_where_the_data_lies_in_memory(dataset_name):
    inputs, labels = rows()
    changed = labels.clone()
    changed[77] += 1
    assert not same(WHOLE[dataset_name](inputs, labels), WHOLE[dataset_name](inputs, changed))


def test_a_fold_that_a_sampler_chooses_and_a_streams_arrays_count():
    def fold(indices):
        return DataLoader(TensorDataset(*rows()), sampler=SubsetRandomSampler(indices))

    assert same(fold(range(100)), fold(range(100)))
    assert not same(fold(range(100)), fold(range(100, 200)))
    assert same(Streamed(*rows()), Streamed(*(column.flip(0) for column in rows())))
    assert not same(Streamed(*rows()), Streamed(*rows(1)))


def test_a_generator_is_not_read_and_a_fingerprint_needs_no_sample():
    batches = iter([1, 2])
    assert content_fingerprint(batches, 0) is None
    assert list(batches) == [1, 2]
    dataset = Arrays(*rows())
    dataset.fingerprint = "version 3"
    assert content(Subset(dataset, [1, 2])) is None


def photos(folder, seed):
    Path(folder).mkdir()
    for number, pixels in enumerate(np.random.default_rng(seed).integers(1, 255, (6, 20, 20, 3), np.uint8)):
        Image.fromarray(pixels).save(f"{folder}/{number}.png")


def read_photos(folder, change=lambda image: image):
    paths = sorted(Path(folder).resolve().iterdir())
    return Computed(lambda index: (change(Image.open(paths[index])), str(paths[index]), paths[index].parent), 6)


def test_images_may_move_and_be_decoded_a_grey_level_apart():
    def one_level_off(image):
        pixels = np.array(image)
        pixels[::3] += 1
        return pixels

    photos("here", 0)
    photos("other", 1)
    first = content(read_photos("here"))
    shutil.move("here", "there")
    assert same_content(first, content(read_photos("there")))
    assert same_content(first, content(read_photos("there", one_level_off)))
    assert not same_content(first, content(read_photos("other")))


class Restless(Dataset):
    """It changes in every way that a data set does as it is read."""

    loads_of_all = 0

    def __init__(self, labels):
        self.read_label = lambda index: labels[index]
        self.generators = [np.random.default_rng(), random.Random(), torch.Generator().manual_seed(os.getpid())]
        self.loads = 0
        self.epoch = 0
        self.cache = {}
        self.is_cached = np.zeros(200, bool)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.loads += 1
        Restless.loads_of_all += 1
        self.is_cached[index] = self.cache[index] = True
        draws = self.generators[0].random() + self.generators[1].random() + torch.rand(2, generator=self.generators[2])
        return draws, self.loads, os.urandom(4), self.epoch, self.read_label(index)

    def state(self):
        generators = self.generators[0].bit_generator.state, self.generators[1].getstate()
        counts = self.loads, Restless.loads_of_all, self.epoch, len(self.cache), int(self.is_cached.sum())
        return generators, self.generators[2].get_state().tolist(), counts


def test_what_does_not_repeat_is_left_out_and_the_rest_still_counts():
    labels = rows()[1]
    used = Restless(labels)
    used.set_epoch(3)
    list(DataLoader(Subset(used, range(50)), collate_fn=list))
    assert same(Restless(labels), used)
    assert not same(Restless(labels), Restless(labels + 1))


def test_taking_the_sample_changes_neither_the_data_set_nor_the_global_generators():
    def draws():
        return torch.rand(1).item(), np.random.random(), random.random()

    dataset = Restless(rows()[1])
    dataset.set_epoch(3)
    before = dataset.state()
    treadle.seed(1)
    expected = draws()
    treadle.seed(1)
    assert content(Subset(dataset, range(100)))
    assert (dataset.state(), draws()) == (before, expected)
    counter = itertools.count()
    content(Computed(lambda index: next(counter)))
    assert next(counter) == 0


class LazyFile(Dataset):
    file = None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File("a.h5")
        return self.file["x"][index], open_once("b.h5")["x"][index]


@functools.cache
def open_once(name):
    return h5py.File(name)


def test_no_file_stays_open_for_workers_to_share():
    for name in ("a.h5", "b.h5"):
        with h5py.File(name, "w") as file:
            file["x"] = np.arange(80.0).reshape(8, 10)
    open_before = len(h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE))
    dataset = LazyFile()
    assert content(dataset)
    assert dataset.file is None
    assert len(h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)) == open_before


class ScaledOnFirstUse(Dataset):
    def __init__(self, is_scaled):
        self.pixels = np.full((8, 4), 255, np.float32)
        self.is_scaled = is_scaled

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if not self.is_scaled[index]:
            self.pixels[index] /= 255
            self.is_scaled[index] = 1
        return self.pixels[index]


FLAGS = {
    "bytes": lambda: bytearray(8),
    "shared array": lambda: multiprocessing.Array("b", 8),
    "shared tensor": lambda: torch.zeros(8).share_memory_(),
    "shared mapping": lambda: mmap.mmap(-1, 8),
    "mapped file": lambda: np.memmap("flags", mode="w+", shape=8),
}


@pytest.mark.slow
@pytest.mark.parametrize("dataset_name", FLAGS)
def test_a_cache_is_left_empty_and_counts_the_same_once_it_is_full(dataset_name):
    dataset = ScaledOnFirstUse(FLAGS[dataset_name]())
    first = content(dataset)
    assert any(name.startswith("samples") for name in first)
    assert [dataset[index].tolist() for index in range(8)] == [[1, 1, 1, 1]] * 8
    assert same_content(first, content(dataset))


def test_open_files_keep_their_positions_and_pipes_their_content():
    Path("numbers").write_bytes(bytes(range(200)))
    reader, writer = os.pipe()
    os.write(writer, b"kept")
    os.close(writer)
    with Path("numbers").open("rb", 0) as numbers, Path("log").open("wb", 0) as log, os.fdopen(reader, "rb", 0) as pipe:

        def load(index):
            numbers.seek(index)
            log.write(b"loaded")
            return numbers.read(1), pipe.read(1)

        numbers.seek(7)
        assert not same(Computed(load), Computed(lambda index: load(199 - index)))
        assert (numbers.tell(), pipe.read(), Path("log").read_bytes()) == (7, b"kept", b"")


def _hang():
    Path("pid.new").write_text(str(os.getpid()))
    Path("pid.new").rename("pid")
    time.sleep(3 * processes.TIMEOUT)


@pytest.mark.parametrize("fail", [_hang, functools.partial(ctypes.string_at, 0), sys.exit])
def test_only_the_held_arrays_count_if_loading_hangs_or_crashes(fail, monkeypatch):
    def broken(labels):
        dataset = Computed(lambda index: fail())
        dataset.labels = labels
        return dataset

    monkeypatch.setattr("treadle._data.fingerprints.content._MAX_SECONDS", 0.3)
    first = content(broken(rows()[1]))
    assert list(first) == ["held/labels"]
    assert not same_content(first, content(broken(rows(1)[1])))
    assert not Path("pid").exists() or not Path("/proc", Path("pid").read_text()).exists()


def _sample_for_ever():
    content(Computed(lambda index: _hang()))


@pytest.mark.slow
def test_the_fork_dies_with_its_parent():
    process = processes.start(_sample_for_ever)
    processes.wait_until(Path("pid").exists)
    process.kill()
    processes.wait_until(lambda: not processes.living_in_group(int(Path("pid").read_text())))


def test_a_daemonic_process_takes_the_same_sample(monkeypatch):
    expected = content(Computed(float))
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    assert content(Computed(float)) == expected


def test_without_a_fork_no_sample_is_loaded(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert list(content(Arrays(*rows()))) == ["held/inputs", "held/labels"]


def with_noise(amount):
    def collate(samples):
        inputs, labels = default_collate(samples)
        return inputs + amount * torch.randn_like(inputs), labels

    return collate


@pytest.mark.slow
@pytest.mark.parametrize("dataset", [tiny.points(12), list(tiny.points(12)), tiny.Noisy(12)])
def test_a_collate_function_counts_by_what_it_gives(dataset):
    def loader(collate, batch_size=4):
        return DataLoader(dataset, batch_size, collate_fn=collate)

    assert same(loader(with_noise(0.5)), loader(with_noise(0.5), 2))
    assert same(loader(None), loader(with_noise(0)))
    assert not same(loader(None), loader(with_noise(0.5)))
    assert not same(loader(with_noise(0.1)), loader(with_noise(0.5)))
    assert same(*(loader(lambda samples: os.urandom(8)) for _ in range(2)))


def test_a_resume_with_another_collate_function_is_refused():
    tiny.trainer().fit(tiny.loader(collate_fn=with_noise(0.1)), epochs=1)
    with pytest.raises(SettingError, match="other data"):
        tiny.trainer().fit(tiny.loader(collate_fn=with_noise(0.5)), epochs=2)
    assert len(tiny.trainer().fit(tiny.loader(collate_fn=with_noise(0.1)), epochs=2)) == 2


def test_samples_that_raise_are_left_out():
    assert content(Computed(lambda index: 1 / 0)) is None
    assert same(Computed(lambda index: 1 / (index % 7)), Computed(lambda index: 1 / (index % 7 or 7)))


def test_it_holds_nothing_of_the_data():
    text = json.dumps(content([{"Ada Lovelace": "has gout", "weight": 72.25 + index} for index in range(3)]))
    assert not [secret for secret in ("Ada", "gout", "72.25", "weight") if secret in text]
