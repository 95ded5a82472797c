"""The test score and the CPU time of Treadle's defaults beside the usual stack's, on one thread.

    python benchmarks/time_to_score.py DATA

DATA holds the folders flowers, camvid, lsp and dogs. Each run is a process, timed whole, that starts with empty caches.
Each result is kept as it comes, so the same command goes on after an interruption.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

HERE = Path(__file__).resolve().parent
SCORES = {"flowers": "accuracy", "camvid": "miou", "lsp": "pck", "dogs": "map"}
USUAL = {"usual": [], "usual-dinov2": ["--dinov2"]}
TREADLE = {
    "default": [],
    "quick": ["effort=quick"],
    "best": ["effort=best"],
    "fp32": ["precision=fp32"],
    "uncached": ["feature_cache_mb=0", "cache_disk_mb=0"],
}


def timed(*arguments):
    """Return the CPU seconds of a Python process, and the last line that it printed."""
    before = sum(os.times()[2:4])
    variables = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return sum(os.times()[2:4]) - before, done.stdout.splitlines()[-1]


def measure(data, name, contender, seed):
    """Return the CPU seconds and the test score of one run."""
    if contender in USUAL:
        seconds, line = timed(HERE / "usual_stack.py", name, data / name, "--seed", seed, *USUAL[contender])
        return seconds, json.loads(line)[SCORES[name]]
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        settings = [f"seed={seed}", f"cache_dir={folder}/cache", *TREADLE[contender]]
        config = HERE.parent / "examples" / f"{name}.yaml"
        seconds, _ = timed("-m", "treadle", "train", config, data / name, "--out", run, *settings)
        return seconds, json.loads((run / "scores.json").read_text())["scores"][SCORES[name]]


def spread(values, digits):
    return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def show(rows):
    for name, score in SCORES.items():
        usual_seconds = [row["seconds"] for row in rows if (row["set"], row["contender"]) == (name, "usual")]
        for contender in (*USUAL, *TREADLE):
            runs = [row for row in rows if (row["set"], row["contender"]) == (name, contender)]
            if not runs:
                continue
            seconds = [run["seconds"] for run in runs]
            line = f"{name:<8}{contender:<14}{len(runs)} seed(s)  {score} {spread([run['score'] for run in runs], 3)}"
            line += f"  CPU s {spread(seconds, 0)}"
            if usual_seconds:
                line += f"  {statistics.mean(seconds) / statistics.mean(usual_seconds):.2f} of the usual stack's"
            print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SCORES, default=list(SCORES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--contenders", nargs="+", choices=[*USUAL, *TREADLE], default=["usual", "default", "quick"])
    parser.add_argument("--results", type=Path, default=Path("time-to-score.jsonl"))
    arguments = parser.parse_args()
    arguments.results.touch()
    rows = [json.loads(line) for line in arguments.results.read_text().splitlines()]
    for seed, name, contender in product(arguments.seeds, arguments.sets, arguments.contenders):
        run = {"set": name, "contender": contender, "seed": seed}
        if not any(run.items() <= row.items() for row in rows):
            seconds, score = measure(arguments.data, name, contender, seed)
            rows.append(run | {"seconds": seconds, "score": score})
            with arguments.results.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    show(rows)
