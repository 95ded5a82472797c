"""The report of a million steps, and the list of a hundred runs: `python benchmarks/long_reports.py`."""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def treadle(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "treadle", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


with tempfile.TemporaryDirectory() as name:
    run = Path(name, "runs/0")
    treadle("train", "classify", "digits", "--out", run)
    for number in range(1, 100):
        shutil.copytree(run, run.with_name(str(number)), ignore=shutil.ignore_patterns("checkpoints", "weights"))
    for flags in ([], ["--csv"], ["--json"]):
        print("runs", *flags, f"{sorted(treadle('runs', run.parent, *flags) for _ in range(5))[2]:.2f} s")
    print(
        f"report of all: {treadle('report', run.parent):.1f} s, {(run.parent / 'report.html').stat().st_size:,} bytes"
    )
    names = json.loads((run / "steps.jsonl").read_text().partition("\n")[0])
    with (run / "steps.jsonl").open("w") as log:  # generated steps, with the names of real ones
        for step in range(1, 1_000_001):
            print(json.dumps({key: random.random() for key in names} | {"step": step}), file=log)
    print(f"a million steps: {treadle('report', run):.1f} s, {(run / 'report.html').stat().st_size:,} bytes")
