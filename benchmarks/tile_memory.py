"""The peak memory of scoring and predicting one 6000 x 6000 tile of six classes, with the default model.

python benchmarks/tile_memory.py
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COLOURS = [(255, 255, 255), (0, 0, 255), (0, 255, 255), (0, 255, 0), (255, 255, 0), (255, 0, 0)]


def make_tile(folder, side):
    import cv2
    import numpy as np
    from PIL import Image

    rng = np.random.default_rng(side)
    classes = cv2.resize(rng.random((side // 60, side // 60, 6), np.float32), (side, side)).argmax(2)
    mask = np.array(COLOURS, np.uint8)[classes]
    for name, pixels in (("images", mask // 2 + rng.integers(0, 128, mask.shape, np.uint8)), ("masks", mask)):
        (folder / name).mkdir(parents=True)
        Image.fromarray(pixels).save(folder / name / "tile.tif")


def treadle(*arguments):
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "treadle", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{arguments[0]}: {peak / 1e9:.2f} GB at the peak, {time.monotonic() - start:.0f} s"


def main(folder):
    for name, side in (("small", 1200), ("large", 6000)):  # apart: a child's peak starts from its parent's
        maker = multiprocessing.Process(target=make_tile, args=(folder / name, side))
        maker.start()
        maker.join()
    treadle("train", "segment", folder / "small", "--out", folder / "run", "epochs=3", "scale=1", "device=cpu")
    print(treadle("evaluate", folder / "run", folder / "large", "device=cpu"))
    print(treadle("predict", folder / "run", folder / "large/images", "device=cpu"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
