"""How long the loop stands still for a checkpoint of ResNet-50 with Adam: `python benchmarks/stall.py`."""

import os
import tempfile
import time
from pathlib import Path

import timm
import torch
from _timing import show

import treadle

ROUNDS = 7

torch.set_num_threads(1)
model = timm.create_model("resnet50")
optimizer = torch.optim.Adam(model.parameters(), fused=True)
batch = torch.randn(2, 3, 32, 32), torch.zeros(2, dtype=torch.long)
measurements = {"torch.save with fsync": [], "Treadle": []}


class Stall(treadle.callbacks.Callback):
    """From the end of a step to the start of the next, with a checkpoint between them."""

    def on_batch(self, trainer):
        if trainer.step:
            measurements["Treadle"].append(1e3 * (time.perf_counter() - self._ended))
            time.sleep(3)  # the write ends, as it would between two real checkpoints

    def on_step(self, trainer):
        start = time.perf_counter()
        with (trainer.run_dir / "plain.pt").open("wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())
        self._ended = time.perf_counter()
        measurements["torch.save with fsync"].append(1e3 * (self._ended - start))


with tempfile.TemporaryDirectory(dir=".") as name:
    options = {"loss": torch.nn.CrossEntropyLoss(), "checkpoint_every": 1, "callbacks": [Stall()], "quiet": True}
    treadle.Trainer(model, optimizer, run_dir=Path(name), **options).fit([batch] * 99, steps=ROUNDS + 2)
print(f"The first checkpoint with Adam's state makes its buffers: {measurements['Treadle'][0]:.0f} ms")
show(
    "The loop's stall for a checkpoint of ResNet-50 and Adam",
    {k: v[1 : ROUNDS + 1] for k, v in measurements.items()},
    "ms",
)
