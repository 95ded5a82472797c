"""The memory that checkpoints of a 100M-parameter model with Adam add to training. Linux only.

    python benchmarks/checkpoint_memory.py

Each case runs four steps in a process of its own, and reports that process's peak resident memory.
"""

import resource
import subprocess
import sys
import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle


def peak_megabytes(case, folder):
    treadle.seed(0)
    model = nn.Sequential(*(nn.Linear(2000, 2000) for _ in range(25)))
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    data = DataLoader(TensorDataset(torch.randn(4, 2000), torch.randn(4, 2000)), 2)
    if case == "plain":
        for x, y in [*data, *data]:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    else:
        options = {"loss": nn.MSELoss(), "checkpoint_every": 1, "run_dir": folder, "device": "cpu", "quiet": True}
        treadle.Trainer(model, optimizer, **options).fit(data, data, epochs=2 if case == "treadle" else 4)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main():
    state = 25 * 2001 * 2000 * 4 * 3 / 1e6
    print(f"weights and Adam's two moments: {state:,.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        # glibc would otherwise keep some freed blocks, and by how much varies from run to run.
        peaks = {
            case: float(
                subprocess.check_output(
                    ["env", "MALLOC_MMAP_THRESHOLD_=1000000", sys.executable, __file__, case, folder]
                )
            )
            for case in ("plain", "treadle", "resumed")
        }
    for case, peak in peaks.items():
        extra = peak - peaks["plain"]
        print(f"{case:8} peak {peak:6,.0f} MB, {extra:6,.0f} MB more: {extra / state:.2f} copies of the state")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(peak_megabytes(*sys.argv[1:]))
    else:
        main()
