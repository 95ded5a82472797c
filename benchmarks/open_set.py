"""How often `treadle predict` names a known animal rightly, and how often it calls a stranger unknown.

    python benchmarks/open_set.py runs/dogs PATH/TO/dogs

For each seed, half of the test identities are left out of the gallery, so their queries are strangers. The command
names all queries by the run's own threshold, which has seen no test image.
"""

import argparse
import csv
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from treadle._builtin_recipes.reid.listing import list_sightings
from treadle._builtin_recipes.reid.sighting import GALLERY, QUERY

COLUMNS = ("threshold", "right names", "wrong names", "taken for strangers", "strangers caught")


def predict(run, queries, gallery, folder):
    """Return the row of `identities.csv` for each query."""
    with (folder / "gallery.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "identity"), *((sample.image, sample.group) for sample in gallery)])
    inputs = [str(sample.image) for sample in queries]
    command = ["predict", str(run), *inputs, f"gallery={folder / 'gallery.csv'}", "--out", str(folder / "out")]
    subprocess.run([sys.executable, "-m", "treadle", *command], check=True, stdout=subprocess.DEVNULL)
    with (folder / "out" / "identities.csv").open(newline="", encoding="utf-8") as file:
        rows = {row["query"]: row for row in csv.DictReader(file)}
    return [rows[name] for name in inputs]


def measure(run, samples, seed):
    """Return the values of `COLUMNS` for one half, and how many queries were of known identities and of strangers."""
    queries = [sample for sample in samples if sample.role == QUERY]
    identities = sorted({sample.group for sample in samples if sample.role == GALLERY})
    kept = set(random.Random(seed).sample(identities, len(identities) // 2))
    gallery = [sample for sample in samples if sample.role == GALLERY and sample.group in kept]
    with tempfile.TemporaryDirectory() as folder:
        rows = predict(run, queries, gallery, Path(folder))
    if not rows[0]["threshold"]:
        sys.exit(f"{run} has no threshold. To choose one: treadle resume {run}")
    known = [(row, query.group) for row, query in zip(rows, queries, strict=True) if query.group in kept]
    strangers = [row for row, query in zip(rows, queries, strict=True) if query.group not in kept]
    values = (
        float(rows[0]["threshold"]),
        statistics.mean(row["known"] == "true" and row["identity"] == truth for row, truth in known),
        statistics.mean(row["known"] == "true" and row["identity"] != truth for row, truth in known),
        statistics.mean(row["known"] == "false" for row, _ in known),
        statistics.mean(row["known"] == "false" for row in strangers),
    )
    return values, len(known), len(strangers)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a finished reid run")
    parser.add_argument("data", type=Path, help="its data, with the folders query and gallery")
    parser.add_argument("--halves", type=int, default=5, help="how many seeded halves to try")
    arguments = parser.parse_args()
    samples = list_sightings(arguments.data.resolve(), print)
    if not any(sample.role == QUERY for sample in samples):
        sys.exit(f"{arguments.data} has no queries.")

    print(f"| seed | known queries | strangers | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 3)}|")
    results = []
    for seed in range(arguments.halves):
        values, num_known, num_strangers = measure(arguments.run, samples, seed)
        results.append(values)
        cells = " | ".join(f"{value:.3f}" for value in values)
        print(f"| {seed} | {num_known} | {num_strangers} | {cells} |", flush=True)
    print(f"| mean | | | {' | '.join(f'{statistics.mean(column):.3f}' for column in zip(*results, strict=True))} |")


if __name__ == "__main__":
    main()
