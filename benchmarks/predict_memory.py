"""The peak memory of `treadle predict` with 1,000 classes, on 1,000 images and on 100,000. It needs 1.5 GB of disk."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 1000
COUNTS = (1000, 100_000)
MOST_MB = 200
SETTINGS = ("model=small", "image_size=32", "epochs=1")
TREADLE = [sys.executable, "-m", "treadle"]


def make_images(folder: Path, count: int, in_each_folder: int) -> None:
    """Small files that decode to 7 kB each, so that keeping them would show."""
    rng = np.random.default_rng(count)
    for number in range(count):
        path = folder / f"class{number // in_each_folder}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (4, 4, 3), np.uint8)).resize((48, 48), Image.Resampling.NEAREST).save(path)


def peak_mb(*arguments: object) -> float:
    child = subprocess.Popen([*TREADLE, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"treadle {arguments[0]} failed.")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    peaks = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_images(folder / "data", 2 * CLASSES, 2)
        peak_mb("train", "classify", folder / "data", "--out", folder / "run", *SETTINGS)
        for count in COUNTS:
            make_images(folder / str(count), count, 1000)
            start = time.perf_counter()
            peaks.append(peak_mb("predict", folder / "run", folder / str(count), "--out", folder / f"{count}.csv"))
            print(f"{count:>7,} images: {peaks[-1]:.0f} MB, {time.perf_counter() - start:.0f} s", flush=True)
    print(f"{peaks[1] - peaks[0]:.0f} MB more; the limit is {MOST_MB}.")
    sys.exit(peaks[1] - peaks[0] >= MOST_MB)


if __name__ == "__main__":
    main()
