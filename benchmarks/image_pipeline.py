"""Augmented images a second on one core: a 500 x 375 JPEG to 224 x 224, beside Pillow with torchvision.

python benchmarks/image_pipeline.py
"""

import itertools
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from treadle._builtin_recipes.classify.dataset import Images
from treadle._builtin_recipes.classify.listing import LabelledImage
from treadle._builtin_recipes.classify.settings import ClassifySettings
from treadle._data.fetch import seed_sample
from treadle._vision.cache import ImageCache

COUNT = 200
ROUNDS = 5
POSITIONS = itertools.count()
FACTS = {"classes": ["a"], "bands": 3, "ranges": None, "value_type": "uint8"}


def make_photos(folder):
    """Noise at several scales, which compresses about as a photo does."""
    rng = np.random.default_rng(0)
    for number in range(COUNT):
        layers = [cv2.resize(rng.normal(0, 300 / (side + 10), (side, side, 3)), (500, 375)) for side in (4, 24, 200)]
        Image.fromarray((128 + 2 * sum(layers)).clip(0, 255).astype(np.uint8)).save(
            folder / f"{number}.jpg", quality=90
        )
    return sorted(folder.glob("*.jpg"))


def usual_augmentation():
    augment = [v2.RandomResizedCrop(224, (0.35, 1)), v2.RandomHorizontalFlip(), v2.ColorJitter(0.2, 0.2, 0.2)]
    return v2.Compose([*augment, v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [1] * 3)])


def seeded(images, index):
    seed_sample((0, next(POSITIONS)))  # as the trainer does for each sample
    return images[index]


def main(folder):
    torch.set_num_threads(1)
    cv2.setNumThreads(0)  # as in the command
    paths = make_photos(folder)
    usual = usual_augmentation()
    samples = [LabelledImage(path.name, path, "a") for path in paths]
    settings = ClassifySettings(image_size=224, crop=0.35)
    caches = {"no cache": ImageCache(0), "from disk": ImageCache(0, 999, folder / "c"), "from memory": ImageCache(999)}
    loads = {"Pillow with torchvision": lambda index: usual(Image.open(paths[index]).convert("RGB"))}
    loads |= {
        name: partial(seeded, Images(samples, FACTS, cache, settings, augment=True)) for name, cache in caches.items()
    }
    rates = {name: [] for name in loads}
    for _ in range(ROUNDS + 1):
        for name, load in loads.items():
            start = time.process_time()
            for index in range(COUNT):
                load(index)
            rates[name].append(COUNT / (time.process_time() - start))
    print("\nAugmented images on one core")
    base = statistics.median(next(iter(rates.values()))[1:])
    for name, (_, *measured) in rates.items():
        median = statistics.median(measured)
        spread = f"({min(measured):,.0f} to {max(measured):,.0f})"
        print(f"  {name:<24}{median:6,.0f} a second {spread}  {median / base:.1f} times")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
