"""Each rank's peak memory under FSDP, against one process's: a transformer of 300M parameters with Adam. Linux only.

    python benchmarks/sharded_memory.py [--width 1024] [--ranks 4]

A job builds the model on the meta device, trains two steps, validates, and saves. New processes then resume it, train
two more, load the best weights and evaluate. The peak is resident memory, less that after the imports. At the full
width it needs 13 GB of memory, and 14 GB of disk in the temporary folder. `--width 384` gives 48M parameters.
"""

import argparse
import importlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import treadle

VOCABULARY = 12_000
LAYERS = 22
TARGET = 0.35


class LanguageModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True, norm_first=True) for _ in range(LAYERS)
        )
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden).transpose(1, 2)


def loader(num_samples):
    tokens = torch.randint(VOCABULARY, (num_samples, 9), generator=torch.Generator().manual_seed(num_samples))
    return DataLoader(TensorDataset(tokens[:, :-1], tokens[:, 1:]), 4)


def plain_loop(width):
    model = LanguageModel(width)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for inputs, targets in loader(8):
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()


def with_treadle(width, folder, epochs):
    with torch.device("meta"):
        model = LanguageModel(width)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    options = {"parallel": "fsdp", "device": "cpu", "run_dir": folder, "checkpoint_every": "1epoch", "quiet": True}
    trainer = treadle.Trainer(model, optimizer, loss=cross_entropy, init="reset_parameters", **options)
    trainer.fit(loader(8), loader(6), epochs=epochs)
    trainer.load("best")
    trainer.evaluate(loader(6))


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(arguments):
    """Run one job in this process, and print its peak."""
    for module in ("torch._dynamo", "torch.distributed.fsdp", "treadle._trainer"):  # each is imported at its first use
        importlib.import_module(module)
    after_imports = megabytes("VmRSS")
    if arguments.epochs:
        with_treadle(arguments.width, arguments.folder, arguments.epochs)
    else:
        plain_loop(arguments.width)
    os.write(1, f"{megabytes('VmHWM') - after_imports}\n".encode())


def largest_peak(ranks, width, folder, epochs):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}"]
    job = [__file__, f"--width={width}", f"--folder={folder}", f"--epochs={epochs}"]
    command = [sys.executable, *(launcher if ranks > 1 else []), *job]
    output = subprocess.check_output(command, env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"})
    return max(map(float, output.split()))


def main(arguments):
    with torch.device("meta"):
        print(f"{sum(param.numel() for param in LanguageModel(arguments.width).parameters()):,} parameters")
    plain = largest_peak(1, arguments.width, "unused", 0)
    print(f"a plain loop, which saves nothing: {plain:,.0f} MB", flush=True)
    peaks = {}
    for ranks in (1, arguments.ranks):
        with tempfile.TemporaryDirectory() as folder:
            new, resumed = (largest_peak(ranks, arguments.width, folder, epochs) for epochs in (1, 2))
        peaks[ranks] = max(new, resumed)
        print(f"Treadle on {ranks} process(es): {new:,.0f} MB new, {resumed:,.0f} MB resumed", flush=True)
    peak = peaks[arguments.ranks]
    print(f"the largest rank has {peak / peaks[1]:.3f} of one process's (target {TARGET}), {peak / plain:.3f} of plain")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    parser.add_argument("--epochs", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    (measure if arguments.folder else main)(arguments)
