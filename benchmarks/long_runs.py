"""What must not grow with a run: `python benchmarks/long_runs.py resume|start|million`."""

import argparse
import shutil
import tempfile
import time
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from _timing import in_turns, show
from steps import hugging_face, mlp, quietly_on_one_thread
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, TensorDataset

import treadle


class Generated(Dataset):
    def __init__(self, count):
        self.count = count
        self.sample = (torch.randn(32), torch.tensor(3))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.sample


class FirstStep(Exception):
    pass


def trainer(folder, model=None):
    model = model or mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return treadle.Trainer(model, optimizer, loss=cross_entropy, run_dir=folder, quiet=True, device="cpu")


def until_first_step(train):
    """Milliseconds until the model is first called."""

    def stop(*_):
        times.append(time.perf_counter())
        raise FirstStep

    model = mlp()
    model.register_forward_pre_hook(stop)
    times = [time.perf_counter()]
    with suppress(FirstStep):
        train(model)
    return 1e3 * (times[1] - times[0])


def resume(folder):
    """Within the first epoch, where a trainer that replays its data has the most to skip."""
    loader = DataLoader(Generated(4 * 200_000), 4, shuffle=True)

    def ours(step, model):
        trainer(folder / str(step), model).fit(loader, epochs=1)

    def theirs(step, model):
        hugging_face(model, torch.optim.AdamW(model.parameters(), fused=True), loader, folder / f"hf-{step}", True)

    for values in trainer(folder / "100000").fit_steps(loader, epochs=1):
        if values["step"] == 100_000:
            break
    for values in trainer(folder / "100").fit_steps(loader, epochs=1):
        if values["step"] == 100:
            break
    contenders = {f"Treadle at step {n:,}": partial(until_first_step, partial(ours, n)) for n in (100, 100_000)}
    if find_spec("accelerate"):
        model = mlp()
        saving = {"save_strategy": "steps", "save_steps": 100, "max_steps": 100}
        hugging_face(model, torch.optim.AdamW(model.parameters(), fused=True), loader, folder / "hf-100", **saving)
        # Its position is one number in this file, so its later checkpoint is made from the early one.
        state = (
            shutil.copytree(folder / "hf-100/checkpoint-100", folder / "hf-100000/checkpoint-100000")
            / "trainer_state.json"
        )
        state.write_text(state.read_text().replace('"global_step": 100,', '"global_step": 100000,'))
        contenders |= {
            f"Hugging Face Trainer at step {n:,}": partial(until_first_step, partial(theirs, n)) for n in (100, 100_000)
        }
    show("From a resume to its first step, without Python's own start", in_turns(contenders, 5), "ms")


def start(folder):
    def fit(count, model):
        trainer(tempfile.mkdtemp(dir=folder), model).fit(DataLoader(Generated(count), 32, shuffle=True), epochs=1)

    contenders = {f"{n:,} samples": partial(until_first_step, partial(fit, n)) for n in (10**6, 10**7)}
    show("From the start to the first step", in_turns(contenders, 5), "ms")


def million(folder):
    class Marks(treadle.callbacks.Callback):
        def on_start(self, trainer):
            self._time = time.perf_counter()

        def on_eval(self, trainer, scores):
            if trainer.step % 100_000 == 0:
                megabytes = int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6
                microseconds = 10 * (time.perf_counter() - self._time)
                print(f"  to step {trainer.step:>9,}: {microseconds:5.0f} us a step, {megabytes:,.0f} MB", flush=True)
                self.on_start(trainer)

    model = mlp()
    data = TensorDataset(torch.randn(32_000, 32), torch.randint(10, (32_000,)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    print("\nA million steps, in a thousand epochs")
    run = treadle.Trainer(model, optimizer, loss=cross_entropy, run_dir=folder, quiet=True, callbacks=[Marks()])
    run.fit(DataLoader(data, 32, shuffle=True), steps=1_000_000)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["resume", "start", "million"])
    quietly_on_one_thread()
    with tempfile.TemporaryDirectory() as name:
        {"resume": resume, "start": start, "million": million}[parser.parse_args().measure](Path(name))
