"""The scores of `treadle track` at its defaults, on people and on flies.

    python benchmarks/tracking.py mot PATH/TO/mot
    python benchmarks/tracking.py flies PATH/TO/flies --out runs/flies

`mot` tracks each sequence's `det/det.txt`, and scores it against `gt/gt.txt`. `flies` trains `detect` and `keypoints`
on `two_flies.slp`, and tracks `three_flies.mp4`, whose labels only score the result. Given again, it trains no more.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from functools import reduce
from operator import add
from pathlib import Path

from treadle._run.text import format_number
from treadle._tracking import table
from treadle._tracking.truth import Truth


def treadle(*arguments):
    """Run the command, and return its standard output and its CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "treadle", *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return output, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def print_table(rows):
    columns = list(next(iter(rows.values())))
    print(f"| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, scores in rows.items():
        print(f"| {name} | {' | '.join(format_number(scores.get(column, float('nan'))) for column in columns)} |")


def people(data):
    tallies = {}
    for detections in sorted(data.glob("*/det/det.txt")):
        sequence = detections.parents[1]
        with tempfile.TemporaryDirectory() as out:
            treadle("track", detections, "--out", out)
            truth = Truth(sequence / "gt/gt.txt", sequence, table.CENTRE, None)
            tallies[sequence.name] = truth.tally(table.read_frames(Path(out, "det-tracks.csv")), "empty")
    if not tallies:
        sys.exit(f"{data} has no SEQUENCE/det/det.txt.")
    tallies["all"] = reduce(add, tallies.values())
    print_table({name: tally.scores() for name, tally in tallies.items()})


def flies(data, out, settings):
    for recipe in ("detect", "keypoints"):
        _, seconds = treadle("train", recipe, data / "two_flies.slp", "--out", out / recipe, *settings)
        print(f"Training {recipe} took {seconds:.0f} CPU s.", flush=True)
    command = ["track", out / "detect", data / "three_flies.mp4", "--keypoints", out / "keypoints", "--video"]
    command += ["--truth", data / "three_flies.slp", "--json"]
    rows = {}
    for name, options in {"count-unknown": [], "three-subjects": ["--subjects", 3]}.items():
        output, seconds = treadle(*command, *options, "--out", out / name)
        rows[name] = json.loads(output) | {"CPU s": round(seconds)}
    print_table(rows)
    print(f"The videos of the results are in {out}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["mot", "flies"])
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", help="key=value, for both trainings")
    parser.add_argument("--out", type=Path, default=Path("runs/flies"))
    arguments = parser.parse_intermixed_args()
    if arguments.job == "mot":
        people(arguments.data)
    else:
        flies(arguments.data, arguments.out, arguments.settings)


if __name__ == "__main__":
    main()
