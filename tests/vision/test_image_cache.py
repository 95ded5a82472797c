"""The image cache never changes a result."""

import os
import pickle
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from support.photos import RGB_FACTS, photo
from torch.utils.data import DataLoader

from treadle._vision.bands import ImageDecoder
from treadle._vision.cache import ImageCache

DECODE = ImageDecoder(RGB_FACTS)
PLACES = {"memory": (1, 0), "disk": (0, 1), "nowhere": (0, 0)}


@dataclass(frozen=True)
class Counted:
    """Counts in a file, so that workers are counted too."""

    def __call__(self, path):
        with Path("decoded").open("a") as file:
            file.write("x")
        return DECODE(path)


class Cached:
    def __init__(self, cache, paths):
        self.cache = cache
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.cache.get(self.paths[index], Counted()).copy()


def decoded():
    return len(Path("decoded").read_text())


def cache_in(storage):
    return ImageCache(*PLACES[storage], Path("cache"))


@pytest.mark.parametrize(("storage", "decodings"), [("memory", 1), ("disk", 1), ("nowhere", 3)])
def test_a_hit_and_a_miss_are_the_same(storage, decodings):
    path = photo("a.jpg", (100, 50, 0))
    cache = cache_in(storage)
    assert all(np.array_equal(cache.get(path, Counted()), DECODE(path)) for _ in range(3))
    assert decoded() == decodings
    assert cache.get(path, ImageDecoder.for_photos(RGB_FACTS, 12)).shape == (12, 16, 3)


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_a_file_that_changes_is_decoded_again_even_with_its_old_size_and_date(storage):
    path = photo("a.bmp", (200, 0, 0))
    cache = cache_in(storage)
    before = path.stat()
    cache.get(path, DECODE)
    cache.get(path, ImageDecoder(RGB_FACTS))
    time.sleep(0.02)
    os.utime(photo(path, (0, 0, 200)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert np.array_equal(cache.get(path, DECODE), DECODE(path))
    assert len(list(Path().glob("cache/*"))) == (storage == "disk")


@pytest.mark.parametrize(
    "damage", [lambda data: data[:900], lambda data: data[:500] + bytes(9) + data[509:], bytes.upper]
)
def test_a_damaged_entry_is_made_anew(damage):
    path = photo("a.png", (100, 100, 100))
    cache_in("disk").get(path, Counted())
    (entry,) = Path("cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert np.array_equal(cache_in("disk").get(path, Counted()), DECODE(path))
    assert decoded() == 2


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "filled_first"), [("memory", True), ("disk", True), ("disk", False)])
def test_workers_share_what_was_decoded(storage, filled_first):
    images = Cached(cache_in(storage), [photo(f"{n}.png", (n, 0, 0)) for n in range(6)])
    if filled_first:
        list(images)
    for _ in range(2):
        assert len(list(DataLoader(images, num_workers=2, shuffle=True))) == 6
    assert decoded() == 6


def test_a_spawned_worker_is_sent_no_pixels_and_decodes_none():
    path = photo("a.png", (9, 9, 9))
    cache = ImageCache(1, 1, Path("cache"))
    pixels = cache.get(path, Counted())
    sent = pickle.dumps(cache)
    assert len(sent) < pixels.nbytes / 2
    assert np.array_equal(pickle.loads(sent).get(path, Counted()), pixels)
    assert decoded() == 1


def test_the_disk_keeps_to_its_limit_and_drops_only_its_own_old_files():
    paths = [photo(f"{n}.png", (9, 9, 9)) for n in range(400)]
    Path("cache").mkdir()
    for name in ("old.pixels", "thesis.txt"):
        Path("cache", name).touch()
        os.utime(Path("cache", name), (0, 0))
    list(Cached(cache_in("disk"), paths))
    assert len(list(Path("cache").glob("*.pixels"))) == 2**20 // (30 * 40 * 3)
    assert (Path("cache/old.pixels").exists(), Path("cache/thesis.txt").exists()) == (False, True)


def test_a_folder_that_cannot_be_made_costs_only_time():
    path = photo("a.png", (9, 9, 9))
    assert np.array_equal(ImageCache(0, 1, path / "cache").get(path, DECODE), DECODE(path))
