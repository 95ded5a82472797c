"""Generated identities, hands and time series."""

import runpy
from pathlib import Path

import numpy as np

from support.paths import EXAMPLES
from support.scenes import save

RENDERER = EXAMPLES / "synthetic_hands.py"


def sighting(identity, number):
    """Two colours of its own, one above the other."""
    colours = np.random.default_rng(identity).integers(30, 225, (2, 1, 3)).repeat(16, 0).repeat(16, 1)
    return np.random.default_rng([identity, number]).normal(colours, 12).clip(0, 255).astype(np.uint8)


def sightings(identities=range(10), per_identity=4, name="data/{identity}/{number}.png", first=0):
    return [
        save(name.format(identity=identity, number=number, camera=number % 2 + 1), sighting(identity, first + number))
        for identity in identities
        for number in range(per_identity)
    ]


def hands(frames=30, folder="data"):
    runpy.run_path(str(RENDERER))["write"](Path(folder), frames)


def visits(count=60, first=0):
    """Rows of subject, day, pulse, sugar, sex and label. The pulse of those labelled 1 rises."""
    rows = []
    for subject in range(first, first + count):
        rng = np.random.default_rng(subject)
        label = subject % 2
        for day in np.sort(rng.choice(40, rng.integers(3, 7), replace=False)).tolist():
            pulse = round(rng.normal(70 + label * day + 18 * (subject % 8 == 0), 4), 1)
            sugar = round(rng.normal(1000, 300), 2)
            rows.append([subject, day, pulse, sugar if rng.random() < 0.6 else "", "fm"[subject // 2 % 2], label])
    return rows


def table(rows, header="id,day,pulse,sugar,sex,label", path="data/visits.csv"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n", "utf-8")
    return Path(path)
