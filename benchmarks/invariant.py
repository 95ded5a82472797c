"""What `invariant=True` costs beside DDP, in time and in memory. Linux only.

    python benchmarks/invariant.py [--ranks 2]

Time: the median step of the same job, with the same micro-batches, on one thread for each rank. The two ways take
turns, three times each. Memory: one process's peak, for a model whose gradient is 64 MB, as its micro-batches multiply.
"""

import argparse
import multiprocessing
import os
import resource
import socket
import statistics
import tempfile
import time
from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

import treadle

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "torchvision", "treadle._trainer"])


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 4), nn.Flatten(), nn.Linear(64 * 256, 10))


def tiny_network():
    return nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 10))


def wide_network():
    return nn.Sequential(*(nn.Linear(2000, 2000) for _ in range(4)))


JOBS = {
    "ResNet-18, 64 pixels": (lambda: resnet18(num_classes=10), (3, 64, 64), 6),
    "transformer, 3M parameters": (transformer, (64, 256), 6),
    "tiny network": (tiny_network, (32,), 200),
}
"""Each job's model, the shape of a sample, and its number of steps."""


class StepTimes(treadle.callbacks.Callback):
    def __init__(self):
        self._ends = []

    def on_batch(self, trainer):
        self._ends.append(time.perf_counter())

    def median(self):
        return statistics.median(end - start for start, end in pairwise(self._ends[1:]))


def fit(model, shape, folder, *, steps, batch_size, **options):
    data = TensorDataset(torch.randn(batch_size * steps, *shape), torch.randint(10, [batch_size * steps]))
    trainer = treadle.Trainer(
        model,
        torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
        loss=nn.CrossEntropyLoss(),
        run_dir=folder,
        checkpoint_every=None,
        monitor=False,
        device="cpu",
        quiet=True,
        **options,
    )
    trainer.fit(DataLoader(data, batch_size), steps=steps)


def time_jobs(environment, scratch):
    os.environ.update(environment)
    torch.set_num_threads(1)
    for name, (make_model, shape, steps) in JOBS.items():
        seconds = {False: [], True: []}
        for turn in range(6):
            invariant = bool(turn % 2)
            treadle.seed(0)
            times = StepTimes()
            options = {"micro_batch": 8, "invariant": invariant, "callbacks": [times]}
            fit(make_model(), shape, f"{scratch}/{name}-{turn}", steps=steps, batch_size=32, **options)
            seconds[invariant].append(times.median())
        if environment["RANK"] == "0":
            ddp, fixed = min(seconds[False]), min(seconds[True])
            print(f"{name}: DDP {1e3 * ddp:.1f} ms, invariant {1e3 * fixed:.1f} ms, {fixed / ddp:.2f} times")


def peak_memory(count, invariant, folder):
    fit(wide_network(), (2000,), folder, steps=2, batch_size=count, micro_batch=1, invariant=invariant)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"{count} micro-batches, {'invariant' if invariant else 'plain'}: {peak:,.0f} MB")


def run_all(processes):
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    ranks = parser.parse_args().ranks
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    with tempfile.TemporaryDirectory() as scratch:
        environments = [{**job, "RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"} for rank in range(ranks)]
        run_all([CONTEXT.Process(target=time_jobs, args=(environment, scratch)) for environment in environments])
        for count, invariant in [(64, False), (1, True), (4, True), (16, True), (64, True), (256, True)]:
            run_all([CONTEXT.Process(target=peak_memory, args=(count, invariant, f"{scratch}/{count}-{invariant}"))])


if __name__ == "__main__":
    main()
