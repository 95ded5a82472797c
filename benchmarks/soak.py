"""Kill one run many times at random moments, and compare its end with an unbroken run's, byte for byte.

    python benchmarks/soak.py --ranks 1
    python benchmarks/soak.py --ranks 3
    python benchmarks/soak.py --ranks 4 --invariant

With --invariant each start has another number of ranks, from 1 to --ranks, and the unbroken run has one.

Each kill is a SIGKILL to one rank, drawn at random, without its workers. The others must end by themselves. Ranks
are forked from a server that has imported torch, so "start-up" is Treadle's own, and not Python's imports. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import treadle
from treadle import callbacks, metrics, schedules

PHASES = ["start-up", "steps", "validation"]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "torch._inductor.config", "treadle._trainer"])


class Noisy(Dataset):
    def __init__(self, count, seed):
        self.points = torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point + 0.1 * (torch.randn(16) + np.random.randn() + random.random()), point[:4].argmax()


def train(folder, epochs, workers, invariant, phase, environment):
    def objective(model, batch):
        if torch.is_grad_enabled() or phase.value:
            phase.value = PHASES.index("steps" if model.training else "validation")
        output = model(batch[0])
        return treadle.Result(nn.functional.cross_entropy(output, batch[1]), output, batch[1])

    os.setsid()
    os.environ.update(environment)
    os.dup2(os.open(folder.parent / "stderr.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    treadle.seed(0)
    layers = [
        nn.Linear(16, 256),
        nn.BatchNorm1d(256),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(256, 256),
        nn.Linear(256, 4),
    ]
    treadle.Trainer(
        nn.Sequential(*layers),
        lambda model: torch.optim.AdamW(model.parameters(), 1e-3),
        objective=objective,
        metrics={"f1": metrics.F1(4), "auroc": metrics.AUROC()},
        callbacks=[callbacks.EarlyStop(patience=10**6), callbacks.KeepWeights(last=2)],
        schedule=[schedules.cosine(), schedules.plateau(patience=20, factor=0.9, restore_best=True)],
        ema=0.9,
        checkpoint_every=3,
        invariant=invariant,
        micro_batch=5 if invariant else None,
        run_dir=folder,
        device="cpu",
        quiet=True,
    ).fit(
        DataLoader(Noisy(190, 0), 24, shuffle=True, num_workers=workers), DataLoader(Noisy(100, 1), 16), epochs=epochs
    )


def launch(folder, epochs, ranks, workers, invariant):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    phases = [CONTEXT.Value("i", 0, lock=False) for _ in range(ranks)]
    environments = [{**job, "RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"} for rank in range(ranks)]
    processes = [
        CONTEXT.Process(target=train, args=(folder, epochs, workers, invariant, *arguments))
        for arguments in zip(phases, environments, strict=True)
    ]
    for process in processes:
        process.start()
    return processes, phases[0]


def survivors(groups):
    pids = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, group = path.read_text().rpartition(")")[2].split()[:3]
            pids += [int(path.parent.name)] if int(group) in groups and state != "Z" else []
    return pids


def content(folder):
    """Every file but those that hold clock values, the lock's token or the list of all writes. They count by name."""
    timed = ("run.json", "log.txt", "timing.jsonl", "report.html", "events.out.tfevents.treadle")
    timed += ("treadle-owner.txt", "treadle-files.txt")
    return {p.relative_to(folder): p.name in timed or p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def newest_step(folder):
    return max((int(path.name[5:15]) for path in folder.glob("checkpoints/step-*")), default=0)


def attempts(folder):
    return json.loads((folder / "run.json").read_text())["attempts"] if (folder / "run.json").exists() else []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--invariant", action="store_true")
    options = parser.parse_args()
    draws = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        whole = Path(scratch, "whole")
        broken = Path(scratch, "broken")
        landed = Counter()
        groups = set()
        unended = 0

        def run_to_the_end(folder):
            processes, _ = launch(
                folder, options.epochs, 1 if options.invariant else options.ranks, 0, options.invariant
            )
            for process in processes:
                process.join()
                assert process.exitcode == 0, Path(scratch, "stderr.txt").read_text()[-3000:]

        run_to_the_end(whole)
        ranks = options.ranks
        for _ in range(options.kills):
            if options.invariant:
                ranks = draws.choice([count for count in range(1, options.ranks + 1) if count != ranks])
            processes, phase = launch(broken, options.epochs, ranks, draws.choice([0, 1]), options.invariant)
            groups |= {process.pid for process in processes}
            while not phase.value and draws.random() > 0.005 / ranks and processes[0].is_alive():
                time.sleep(0.005)
            if phase.value:  # let it get on by up to two checkpoints, however busy the machine is
                target = newest_step(broken) + draws.choice([0, 1, 4])
                while newest_step(broken) < target and processes[0].is_alive():
                    time.sleep(0.005)
                time.sleep(draws.uniform(0, 0.05 * ranks))
            assert all(process.is_alive() for process in processes), "The run ended too soon: raise --epochs."
            draws.choice(processes).kill()
            is_saving = any(broken.rglob("*.partial"))
            landed["saves" if is_saving and phase.value else PHASES[phase.value]] += 1
            for process in processes:  # until all have met, it is the launcher's job to end the rest
                process.join(1)
                if phase.value:  # also if the first step began only after the kill
                    process.join(20)
                    unended += process.is_alive()
                process.kill()
                process.join()
        run_to_the_end(broken)
        time.sleep(1)
        expected = content(whole)
        actual = content(broken)
        differing = [str(name) for name in expected.keys() | actual.keys() if expected.get(name) != actual.get(name)]
        print(f"{options.kills} kills on {options.ranks} rank(s), during: {dict(landed)}")
        print(
            f"attempts by their number of ranks: {dict(Counter(attempt['processes'] for attempt in attempts(broken)))}"
        )
        print(f"the last resume began at step {attempts(broken)[-1]['from_step']} of {attempts(broken)[-1]['to_step']}")
        print(f"files that differ, are missing or are stray: {differing or 'none'}, of {len(expected)}")
        print(f"stray processes: {survivors(groups) or 'none'}; ranks that did not end by themselves: {unended}")
        sys.exit(bool(differing or survivors(groups) or unended))


if __name__ == "__main__":
    main()
