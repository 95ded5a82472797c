"""The defaults, with no settings, on generated sets of 100 to 240 training images that none of them was chosen on.

python benchmarks/unseen_sets.py [segment] [keypoints] [reid] [detect]
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

WIDTH, HEIGHT = 480, 360


def texture(rng, size=(WIDTH, HEIGHT), colour=None):
    colour = rng.uniform(70, 190, 3) if colour is None else colour
    return colour + sum(
        cv2.resize(rng.normal(0, 13, (side, side, 1)) + rng.normal(0, 4, (side, side, 3)), size)
        for side in (3, 12, 60, 200)
    )


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


def segment(folder, rng):
    """Cracks three pixels wide, and patches, among unlabelled straight scratches."""
    for number in range(130):
        image = texture(rng)
        classes = np.zeros((HEIGHT, WIDTH), np.uint8)
        for _ in range(3):
            ends = (rng.random((2, 2)) * (WIDTH, HEIGHT)).astype(int).tolist()
            image -= 35 * cv2.line(np.zeros_like(classes), *ends, 1, 2)[..., None]
        centre = (rng.random(2) * (WIDTH, HEIGHT)).astype(int).tolist()
        axes = rng.integers(20, 80, 2).tolist()
        cv2.ellipse(classes, centre, axes, rng.uniform(0, 180), 0, 360, 2, -1)
        image[classes == 2] = cv2.GaussianBlur(texture(rng, colour=image.mean((0, 1))), (0, 0), 3)[classes == 2]
        for _ in range(rng.integers(1, 3)):
            steps = rng.normal(rng.normal(0, 4, 2), 5, (40, 2))
            cv2.polylines(classes, [(rng.random(2) * (WIDTH, HEIGHT) + steps.cumsum(0)).astype(np.int32)], False, 1, 3)
        image -= cv2.GaussianBlur(45.0 * (classes == 1), (0, 0), 1)[..., None]
        split = "train" if number < 100 else "test"
        save(folder / split / f"images/{number}.jpg", image)
        save(folder / split / f"masks/{number}.png", classes)


def keypoints(folder, rng):
    """An animal of about 100 pixels, seen from above, anywhere and at any angle."""
    names = ["snout", "leftear", "rightear", "tailbase"]
    body = np.array([(45, 0), (22, -15), (22, 15), (-45, 0)])
    for split, count in (("train", 100), ("test", 50)):
        rows = [["scorer", *["a"] * 8], ["bodyparts", *np.repeat(names, 2)], ["coords", *"xy" * 4]]
        for number in range(count):
            image = texture(rng)
            angle = rng.uniform(0, 2 * np.pi)
            turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            points = (body * rng.uniform(0.85, 1.15) + rng.normal(0, 3, (4, 2))) @ turn + rng.uniform(
                70, (WIDTH - 70, HEIGHT - 70)
            )
            snout, left, right, tail = points.round()
            neck = (left + right) / 2
            fur = rng.uniform(20, 60, 3).tolist()
            rods = [(neck, (neck + 3 * tail) / 4, 26), (neck, snout, 10), (left, left, 12), (right, right, 12)]
            for start, end, width in [
                *rods,
                (neck, tail, 8),
                (tail, tail + (tail - neck) / 2 + rng.normal(0, 9, 2), 2),
            ]:
                cv2.line(image, start.astype(int).tolist(), end.astype(int).tolist(), fur, width)
            save(folder / split / f"{number}.png", image + rng.normal(0, 6, image.shape))
            rows.append([f"{number}.png", *points.round().ravel()])
        with (folder / split / "CollectedData.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)


def reid(folder, rng):
    """Eighty piebald coats in like colours, each seen six times, with other grounds, angles and light."""
    for identity in range(80):
        spots = cv2.resize(
            rng.normal(size=(rng.integers(4, 9), rng.integers(4, 9))), (160, 128), interpolation=cv2.INTER_CUBIC
        )
        coat = np.where(
            spots[..., None] > rng.normal(0, 0.4), rng.normal((215, 205, 190), 8), rng.normal((80, 55, 40), 10)
        )
        body = cv2.ellipse(np.zeros((128, 160), np.uint8), (80, 64), (70, 48), 0, 0, 360, 1, -1)
        for number in range(6):
            view = cv2.getRotationMatrix2D(rng.normal((80, 64), 12).tolist(), rng.normal(0, 12), rng.uniform(0.8, 1.2))
            seen, is_body = (cv2.warpAffine(layer, view, (160, 128)) for layer in (coat, body))
            image = np.where(is_body[..., None], seen, texture(rng, (160, 128))) * rng.uniform(0.7, 1.1)
            save(folder / ("train" if identity < 40 else "test") / f"{identity}/{number}.jpg", image)


def detect(folder, rng):
    """Bolts, nuts and washers of any size and angle, which may overlap, among unlabelled stains. Some have none."""
    rows = [("image", "label", "xmin", "ymin", "xmax", "ymax")]
    corners = np.arange(6) * np.pi / 3
    circle = np.arange(24) * np.pi / 12
    outlines = {
        "bolt": np.array([(-9, -4), (-5, -4), (-5, -2), (9, -2), (9, 2), (-5, 2), (-5, 4), (-9, 4)]) / 6,
        "nut": np.column_stack([np.cos(corners), np.sin(corners)]),
        "washer": np.column_stack([np.cos(circle), np.sin(circle)]),
    }
    for number in range(150):
        name = f"{'train' if number < 110 else 'test'}/{number}.jpg"
        image = texture(rng)
        for _ in range(4):
            centre = (rng.random(2) * (WIDTH, HEIGHT)).astype(int).tolist()
            stain = cv2.circle(np.zeros((HEIGHT, WIDTH)), centre, int(rng.integers(8, 30)), 1, -1)
            image += rng.uniform(-50, 50) * cv2.GaussianBlur(stain, (0, 0), 2)[..., None]
        num_parts = rng.integers(12)
        if not num_parts:
            rows.append((name, "", "", "", "", ""))
        for label in rng.choice(list(outlines), num_parts, p=(0.6, 0.3, 0.1)):
            radius = 10 * 4 ** rng.random()
            centre = rng.uniform((30, 30), (WIDTH - 30, HEIGHT - 30))
            turn = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), radius)[:, :2]
            part = cv2.fillPoly(np.zeros((HEIGHT, WIDTH), np.uint8), [np.int32(outlines[label] @ turn + centre)], 1)
            if label != "bolt":
                cv2.circle(part, centre.astype(int).tolist(), int(radius / 2), 0, -1)
            image = np.where(part[..., None], texture(rng, colour=np.full(3, rng.choice((50, 210)))), image)
            left, top, width, height = cv2.boundingRect(part)
            rows.append((name, label, left, top, left + width, top + height))
        save(folder / name, image)
    with (folder / "boxes.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


if __name__ == "__main__":
    for make in (segment, keypoints, reid, detect):
        if make.__name__ in sys.argv or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as name:
                make(Path(name, "data"), np.random.default_rng(0))
                command = ["train", make.__name__, Path(name, "data"), "--out", Path(name, "run")]
                subprocess.run([sys.executable, "-m", "treadle", *command], check=True)
