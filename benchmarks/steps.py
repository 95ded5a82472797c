"""The time of training, beside a plain loop and other trainers: `python benchmarks/steps.py run|tiny|resnet`.

`run` is the CPU time of a whole short run, from making the trainer until it returns. `tiny` and `resnet` time a step
from within each loop, without its start and its end.

Treadle has its logs, checkpoints, report and exactness on. The others have all logging, checkpoints and progress bars
off. Those that are not installed are left out.
"""

import argparse
import gc
import io
import logging
import multiprocessing
import os
import resource
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from _timing import in_turns, show, synchronize
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, TensorDataset

import treadle

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY_STEPS = 3000


class PlainDataset(Dataset):
    def __init__(self, inputs, labels):
        self.inputs = inputs
        self.labels = labels

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


class Clock(nn.Module):
    """Around the model, it times from the start of one step to the start of a later one."""

    def __init__(self, model, first, last):
        super().__init__()
        self.model = model
        self.marks = (first, last)
        self.times = []
        self.calls = [0]

    def forward(self, inputs):
        self.calls[0] += self.training
        if self.training and self.calls[0] in self.marks:
            synchronize(DEVICE)
            self.times.append(time.perf_counter())
        return self.model(inputs)


def plain(model, optimizer, loader, *, waits=True):
    for inputs, labels in loader:
        loss = cross_entropy(
            model(inputs.to(DEVICE, non_blocking=not waits)), labels.to(DEVICE, non_blocking=not waits)
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if waits:
            loss.item()


def ours(model, optimizer, loader, **options):
    with tempfile.TemporaryDirectory() as folder:
        treadle.Trainer(model, optimizer, loss=cross_entropy, run_dir=folder, quiet=True, **options).fit(
            loader, epochs=1
        )


def lightning(model, optimizer, loader):
    import lightning as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    pl.Trainer(max_epochs=1, devices=1, barebones=True).fit(module, loader)


def ignite(model, optimizer, loader):
    from ignite.engine import create_supervised_trainer

    create_supervised_trainer(model, optimizer, cross_entropy, DEVICE).run(loader)


def accelerate(model, optimizer, loader):
    from accelerate import Accelerator

    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for inputs, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(cross_entropy(model(inputs), labels))
        optimizer.step()


def hugging_face(model, optimizer, loader, folder=None, resume=False, **options):
    from transformers import PrinterCallback, Trainer, TrainingArguments

    class Pairs(Trainer):
        def compute_loss(self, model, inputs, **_):
            return cross_entropy(model(inputs["inputs"]), inputs["labels"])

    def collate(samples):
        return dict(zip(("inputs", "labels"), torch.utils.data.default_collate(samples), strict=True))

    usual = {"num_train_epochs": 1, "per_device_train_batch_size": loader.batch_size, "lr_scheduler_type": "constant"}
    usual |= {"logging_strategy": "no", "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    usual |= {"max_grad_norm": 0, "remove_unused_columns": False, "dataloader_pin_memory": DEVICE == "cuda"}
    with tempfile.TemporaryDirectory() as spare:
        arguments = TrainingArguments(folder or spare, logging_nan_inf_filter=False, **usual | options)
        trainer = Pairs(model, arguments, collate, loader.dataset, optimizers=(optimizer, None))
        trainer.remove_callback(PrinterCallback)
        trainer.train(resume_from_checkpoint=resume)


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))


def timed(train, make, loader, *, fused=True, skip=50):
    model = Clock(make().to(DEVICE), skip, len(loader))
    train(model, torch.optim.AdamW(model.parameters(), fused=fused), loader)
    return (model.times[1] - model.times[0]) / (len(loader) - skip)


def treadle_variants():
    return {"Treadle": ours} | (
        {"Treadle, deterministic=False": partial(ours, deterministic=False)} if DEVICE == "cuda" else {}
    )


def quietly_on_one_thread():
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def tiny_loader(dataset_class, steps=TINY_STEPS):
    return DataLoader(dataset_class(torch.randn(32 * steps, 32), torch.randint(10, (32 * steps,))), 32, shuffle=True)


def installed_peers():
    """Return each one's function, and the module that has its trainer."""
    peers = {
        "Ignite": (ignite, "ignite.engine"),
        "Accelerate": (accelerate, "accelerate"),
        "Lightning": (lightning, "lightning"),
        "Hugging Face Trainer": (hugging_face, "transformers.trainer"),
    }
    if not find_spec("accelerate"):
        del peers["Hugging Face Trainer"]
    return {name: peer for name, peer in peers.items() if find_spec(peer[1].partition(".")[0])}


def bare_loop(model, optimizer, loader):
    for inputs, labels in loader:
        loss = cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def ours_by_default(model, optimizer, loader):
    treadle.Trainer(model, optimizer, loss=cross_entropy, run_dir="run").fit(loader, epochs=1)


def cpu_seconds():
    """Of all threads of this process, and of its children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def whole_run(train):
    def arguments(steps):
        model = mlp()
        return model, torch.optim.AdamW(model.parameters(), fused=True), tiny_loader(PlainDataset, steps)

    bare_loop(*arguments(10))  # torch's own first use is nobody's cost
    timed_arguments = arguments(TINY_STEPS)
    gc.collect()  # nor is the garbage of the imports
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        start = cpu_seconds()
        train(*timed_arguments)
        return cpu_seconds() - start


def whole_run_in_a_fork(train, module):
    """So each run is its process's first, and pays for all that is done once but for importing `module`."""
    import_module("torch._dynamo")  # as any optimizer does
    import_module(module)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(whole_run, train).result()


def run(rounds):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    trainers = {"plain loop": (bare_loop, "torch"), "Treadle": (ours_by_default, "treadle._trainer")}

    def measure(pool, train, module):
        return pool.submit(whole_run_in_a_fork, train, module).result()

    with ExitStack() as stack:
        contenders = {}
        for name, trainer in (trainers | installed_peers()).items():
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), quietly_on_one_thread)
            contenders[name] = partial(measure, stack.enter_context(pool), *trainer)
        title = f"{TINY_STEPS:,} steps of a 32-64-10 MLP on a Dataset of one's own, with the start and the end"
        show(title, in_turns(contenders, rounds, warm=False), "CPU s")


def tiny_step(train, dataset_class):
    return 1e6 * timed(train, mlp, tiny_loader(dataset_class))


def tiny(rounds):
    """Each has a process of its own: after Lightning has run in one, a plain loop there is a fifth slower."""
    trainers = {"plain loop": plain, **treadle_variants()}
    trainers |= {name: train for name, (train, _) in installed_peers().items()}
    pools = {name: multiprocessing.get_context("spawn").Pool(1, quietly_on_one_thread) for name in trainers}
    for dataset_class in (TensorDataset, PlainDataset):
        contenders = {
            name: partial(pools[name].apply, tiny_step, (train, dataset_class)) for name, train in trainers.items()
        }
        title = f"A step of a 32-64-10 MLP, batch 32, fused AdamW, on {DEVICE}: {dataset_class.__name__}"
        show(title, in_turns(contenders, rounds), "us")
    for pool in pools.values():
        pool.close()
        pool.join()


def resnet(rounds):
    import timm

    inputs = torch.randn(16 * (8 if DEVICE == "cpu" else 200), 128, 128, 3).permute(0, 3, 1, 2)
    loader = DataLoader(
        PlainDataset(inputs, torch.randint(10, (len(inputs),))), 16, shuffle=True, pin_memory=DEVICE == "cuda"
    )

    def step(train, layout, fused):
        def make():
            return timm.create_model("resnet18", num_classes=10).to(memory_format=layout)

        return lambda: 1e3 * timed(train, make, loader, fused=fused, skip=2)

    usual = (torch.contiguous_format, None)
    tuned = (torch.channels_last, True)
    contenders = {
        "tuned by hand: channels_last, fused, no waits": step(partial(plain, waits=False), *tuned),
        **{f"{name}, that model and optimizer": step(train, *tuned) for name, train in treadle_variants().items()},
        "plain loop": step(plain, *usual),
        "Treadle, the plain loop's model and optimizer": step(ours, *usual),
    }
    show(f"A step of ResNet-18, 16 images of 128 pixels, on {DEVICE}", in_turns(contenders, rounds), "ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["run", "tiny", "resnet"])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    quietly_on_one_thread()
    {"run": run, "tiny": tiny, "resnet": resnet}[arguments.model](arguments.rounds)
