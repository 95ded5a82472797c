"""Renders depth frames of made-up hands, in the layout of a user's own recording.

python examples/synthetic_hands.py hands
treadle train examples/synthetic-hands.yaml hands --out runs/hands
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

WIDTH = 320
HEIGHT = 240
FOCAL = 240.0
# Where each finger leaves the palm, how far it splays, and the lengths of its bones, in mm. The fingers point to -y.
FINGERS = {
    "thumb": ((-24, -22, 0), -50, (40, 32, 26)),
    "index": ((-26, -88, 0), -8, (42, 25, 21)),
    "middle": ((-6, -92, 0), 0, (46, 28, 22)),
    "ring": ((13, -87, 0), 8, (42, 27, 22)),
    "little": ((30, -77, 0), 18, (34, 20, 19)),
}
JOINTS = ["wrist", *(f"{finger}_{number}" for finger in FINGERS for number in range(1, 5))]


def random_hand(rng, size):
    """The joints in the camera's millimetres, and rods (from, to, radius) that make up the hand and the forearm."""
    points = [np.zeros(3), np.array([rng.uniform(-35, 35), 150, 170])]
    rods = [(0, 1, 25)]
    for base, splay, bones in FINGERS.values():
        rods.append((0, len(points), 15))
        points.append(np.array(base, float))
        turn = Rotation.from_euler("z", splay + rng.uniform(-10, 10), degrees=True)
        curl = rng.beta(0.7, 1.2)
        for length, max_angle in zip(bones, (70, 85, 50), strict=True):
            turn *= Rotation.from_euler("x", max_angle * curl + rng.uniform(-8, 8), degrees=True)
            rods.append((len(points) - 1, len(points), 8.5))
            points.append(points[-1] + turn.apply([0, -length, 0]))
    pose = Rotation.from_euler("xyz", rng.uniform(-1, 1, 3) * (25, 40, 60), degrees=True)
    points = pose.apply((np.array(points) - (0, -70, 0)) * size) + rng.uniform((-70, -40, 380), (70, 40, 560))
    return np.delete(points, 1, 0), [(points[one], points[other], radius * size) for one, other, radius in rods]


def render(rods, rng):
    """Each rod as a row of balls, with a millimetre of noise."""
    depth = np.full((HEIGHT, WIDTH), np.inf)
    for start, end, radius in rods:
        for x, y, z in np.linspace(start, end, int(np.linalg.norm(end - start) / radius * 2) + 2):
            u = x * FOCAL / z + WIDTH / 2
            v = y * FOCAL / z + HEIGHT / 2
            reach = radius * FOCAL / z
            box = tuple(
                slice(max(int(at - reach), 0), max(min(int(at + reach) + 2, n), 0))
                for at, n in ((v, HEIGHT), (u, WIDTH))
            )
            rows, columns = np.ogrid[box]
            inside = 1 - ((columns - u) ** 2 + (rows - v) ** 2) / reach**2
            depth[box] = np.minimum(depth[box], np.where(inside > 0, z - radius * np.abs(inside) ** 0.5, np.inf))
    return np.where(np.isfinite(depth), depth + rng.normal(0, 1, depth.shape), 0).round().astype(np.uint16)


def write(folder, frames, subjects=10):
    """Each subject has a size of hand. The last is for testing."""
    rng = np.random.default_rng(0)
    sizes = rng.uniform(0.88, 1.08, subjects)
    (folder / "depth").mkdir(parents=True)
    (folder / "intrinsics.txt").write_text(f"{FOCAL} {FOCAL} {WIDTH / 2} {HEIGHT / 2}\n")
    with (folder / "joints.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "subject", "split", *(f"{joint}_{axis}" for joint in JOINTS for axis in "xyz")])
        for number in range(frames):
            subject = number % subjects
            joints, rods = random_hand(rng, sizes[subject])
            Image.fromarray(render(rods, rng)).save(folder / f"depth/{number}.png", compress_level=1)
            split = "test" if subject == subjects - 1 else "train"
            table.writerow([f"depth/{number}.png", f"S{subject}", split, *joints.ravel().round(2)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--frames", type=int, default=2000)
    arguments = parser.parse_args()
    write(arguments.folder, arguments.frames)
