"""What a checkpoint of distilgpt2 under LoRA writes, and how long the loop stands still for it.

    python benchmarks/lora_checkpoints.py

It needs `transformers` and `peft`, and downloads the model. The run has AdamW, an EMA and best weights. It is measured
again with every file kept whole. The stall is the CPU time of the loop's thread, which other programs do not lengthen.
"""

import math
import statistics
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import treadle
from treadle._checkpoint import frozen

STEPS = 5


class Measure(treadle.callbacks.Callback):
    """Times the gap between two steps, which has a checkpoint in it, and adds up the files that are new after it."""

    def __init__(self):
        self._stalls = []
        self._written = []
        self._seen = set()
        self._step_ended = None

    def on_step(self, trainer):
        self._step_ended = time.thread_time()

    def on_batch(self, trainer):
        if self._step_ended:
            self._stalls.append(time.thread_time() - self._step_ended)
        trainer._session.checkpoint_writer.wait()  # as it would have between two real checkpoints
        files = {path for name in ("checkpoints", "weights", "frozen") for path in files_in(trainer.run_dir / name)}
        self._written.append(sum(path.stat().st_size for path in files - self._seen))
        self._seen = files


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def next_token_loss(model, batch):
    return model(input_ids=batch[0], labels=batch[0]).loss


def measure(title):
    treadle.seed(0)
    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)).train()
    model_bytes = sum(param.nbytes for param in model.parameters())
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad])
    batches = [(torch.randint(50_000, (1, 8)),)]
    watcher = Measure()
    with tempfile.TemporaryDirectory(dir=".") as name:
        options = {"ema": 0.99, "checkpoint_every": 1, "callbacks": [watcher], "run_dir": name, "quiet": True}
        treadle.Trainer(model, optimizer, objective=next_token_loss, **options).fit(batches * STEPS, batches, epochs=1)
        run_bytes = sum(path.stat().st_size for path in files_in(Path(name)))
    first, *later = watcher._written
    print(f"{title}. The model has {model_bytes / 1e6:.1f} MB.")
    print(f"  the first checkpoint writes {first / 1e6:.1f} MB")
    print(f"  a later one writes at most  {max(later) / 1e6:.1f} MB, {max(later) / model_bytes:.2%} of the model")
    print(f"  the loop stands still for   {1e3 * statistics.median(watcher._stalls):.0f} ms of CPU time (median)")
    print(f"  the finished run holds      {run_bytes / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    measure("Frozen tensors stored once")
    frozen.MIN_BYTES = math.inf
    measure("Whole files")
