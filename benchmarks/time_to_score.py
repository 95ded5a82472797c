"""CPU seconds to the usual stack's test scores, on one thread: `python benchmarks/time_to_score.py SCRIPT`.

SCRIPT is the usual stack, as `_usual.py` describes it. The data sets are in the folder `data` beside it. Every run is a
process, timed whole. All of them take over four hours, so each result is kept, and the same command goes on from there.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from _timing import in_turns, show

HERE = Path(__file__).resolve().parent
SETS = {  # the job, Treadle's config, and the scores
    "flowers": ("classify", "flowers.yaml", ["accuracy"]),
    "camvid": ("segment", "camvid-quick.yaml", ["miou"]),
    "lsp": ("keypoints", "lsp-quick.yaml", ["pck"]),
    "dogs": ("reid", "dogs-quick.yaml", ["rank1", "map"]),
}
LOOPS = {"plain": "the usual stack", "lightning": "its model under Lightning", "trainer": "its model under Trainer"}


def timed(*arguments):
    """The process's CPU seconds, and the last line that it printed."""
    before = os.times()
    variables = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return sum(os.times()[2:4]) - sum(before[2:4]), done.stdout.splitlines()[-1]


def usual(script, name, seed, loop):
    seconds, line = timed(HERE / "_usual.py", script, SETS[name][0], seed, loop)
    return seconds, {key.partition("@")[0]: score for key, score in json.loads(line).items()}


def ours(script, name, seed):
    with tempfile.TemporaryDirectory() as folder:
        config = HERE.parent / "examples" / SETS[name][1]
        data = script.parent / "data" / name
        run = Path(folder, "run")
        seconds, _ = timed("-m", "treadle", "train", config, data, "--out", run, f"seed={seed}")
        return seconds, json.loads((run / "scores.json").read_text())["scores"]


def whole_runs(arguments):
    rows = (
        [json.loads(line) for line in arguments.results.read_text().splitlines()] if arguments.results.exists() else []
    )
    for seed, name, who in ((s, n, w) for s in arguments.seeds for n in arguments.sets for w in arguments.contenders):
        if not any((row["seed"], row["set"], row["who"]) == (seed, name, who) for row in rows):
            seconds, scores = (
                usual(arguments.script, name, seed, who) if who in LOOPS else ours(arguments.script, name, seed)
            )
            kept = {key: scores[key] for key in SETS[name][2]}
            rows.append({"set": name, "who": who, "seed": seed, "seconds": seconds, **kept})
            with arguments.results.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    for name in arguments.sets:
        print(f"\n{name}")
        by_who = {who: [row for row in rows if (row["set"], row["who"]) == (name, who)] for who in arguments.contenders}
        base = statistics.mean(row["seconds"] for row in next(iter(by_who.values())))
        for who, results in by_who.items():
            ratio = statistics.mean(row["seconds"] for row in results) / base
            cells = [spread(results, "seconds", 0), *(f"{key} {spread(results, key, 3)}" for key in SETS[name][2])]
            print(
                f"  {LOOPS.get(who, 'Treadle'):<28}{len(results)} seed(s)  {ratio:.2f} times  CPU s {', '.join(cells)}"
            )


def spread(rows, key, digits):
    values = [row[key] for row in rows]
    return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(statistics.mean(values), min(values), max(values), n=digits)


def steps_alone(arguments):
    def step(name, loop):
        return lambda: json.loads(
            timed(HERE / "_usual.py", arguments.script, SETS[name][0], 0, loop, arguments.steps)[1]
        )["step"]

    for name in arguments.sets:
        cells = in_turns({title: step(name, loop) for loop, title in LOOPS.items()}, len(arguments.seeds), warm=False)
        show(f"A step on {name}, with its loading", cells, "CPU s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", type=lambda text: Path(text).resolve())
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--contenders", nargs="+", choices=[*LOOPS, "ours"], default=["plain", "lightning", "ours"])
    parser.add_argument("--results", type=Path, default=Path("time-to-score.jsonl"))
    parser.add_argument("--steps", type=int, help="time only so many steps of the usual stack's model, under each loop")
    arguments = parser.parse_args()
    (steps_alone if arguments.steps else whole_runs)(arguments)
