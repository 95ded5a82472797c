"""Training on a CUDA device in bf16, beside a plain mixed-precision loop: `python benchmarks/gpu.py small jpegs`.

Each contender has a process of its own. They compile together, which takes minutes, and are then timed in turns.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from functools import cache, partial
from pathlib import Path

import timm
import torch
from _timing import in_turns, show
from image_pipeline import FACTS, make_photos, usual_augmentation
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, TensorDataset

import treadle
from treadle._builtin_recipes.classify.dataset import Images
from treadle._builtin_recipes.classify.listing import LabelledImage
from treadle._builtin_recipes.classify.network import Classifier
from treadle._builtin_recipes.classify.settings import ClassifySettings
from treadle._vision.cache import ImageCache

WORKERS = max(min(os.cpu_count() - 2, 14), 1)
WORKLOADS = {  # a title, the steps that empty the workers' queues, and the steps that are timed
    "small": ("ResNet-18 on 128 images of 32 pixels, from tensors", 20, 160),
    "jpegs": (f"ResNet-50 on 128 JPEGs augmented to 224 pixels, by {WORKERS} workers with no cache", 2 * WORKERS, 40),
}


class Photos(Dataset):
    def __init__(self, paths):
        self.paths = paths
        self.augment = usual_augmentation()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.augment(Image.open(self.paths[index]).convert("RGB")), 0


def model_and_loader(workload, folder, *, is_ours):
    if workload == "small":
        data = TensorDataset(torch.randn(128 * 200, 3, 32, 32), torch.randint(10, (128 * 200,)))
        return timm.create_model("resnet18", num_classes=10), DataLoader(data, 128, shuffle=True, pin_memory=True)
    paths = sorted(Path(folder).glob("*.jpg")) * 1280
    if is_ours:  # as `classify` has them
        samples = [LabelledImage(path.name, path, "a") for path in paths]
        settings = ClassifySettings(image_size=224)
        data = Images(samples, FACTS, ImageCache(0), settings, augment=True)
        model = Classifier("resnet50", 1000, 224, pretrained=False)
    else:
        model = timm.create_model("resnet50")
        data = Photos(paths)
    return model, DataLoader(data, 128, True, num_workers=WORKERS, pin_memory=True, multiprocessing_context="fork")


def by_hand(model, loader, _, *, tuned=False):
    """Tuned, it has channels_last, a fused optimizer, CUDA graphs and no waits."""
    torch.backends.cudnn.benchmark = True
    model.to("cuda", memory_format=torch.channels_last if tuned else torch.contiguous_format)
    optimizer = torch.optim.AdamW(model.parameters(), fused=tuned or None)

    def loss_of(inputs, labels):
        return cross_entropy(model(inputs), labels)

    forward = torch.compile(loss_of, mode="reduce-overhead") if tuned else loss_of
    for inputs, labels in itertools.chain.from_iterable(itertools.repeat(loader)):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = forward(inputs.cuda(non_blocking=True), labels.cuda(non_blocking=True))
        loss.backward()
        optimizer.step()
        yield None if tuned else loss.item()


def ours(model, loader, folder, **options):
    model.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    options |= {"precision": "bf16", "run_dir": Path(folder, str(os.getpid())), "quiet": True}
    trainer = treadle.Trainer(model, optimizer, loss=cross_entropy, **options)
    return trainer._runner.start_fit(
        loader, None, {"epochs": 10_000}
    )  # as in `fit`; `fit_steps` would wait at each step


CONTENDERS = {
    "plain loop": by_hand,
    "tuned by hand, with graphs": partial(by_hand, tuned=True),
    "Treadle": ours,
    "Treadle, deterministic=False": partial(ours, deterministic=False),
    "Treadle, graphs": partial(ours, compile="graphs"),
    "Treadle, graphs, deterministic=False": partial(ours, compile="graphs", deterministic=False),
}


@cache
def loop(name, workload, folder):
    torch.set_num_threads(1)
    return CONTENDERS[name](*model_and_loader(workload, folder, is_ours="Treadle" in name), folder)


def milliseconds(name, workload, folder, *counts):
    """Of a step, in the last of these stretches of steps."""
    for count in counts:
        start = time.perf_counter()
        for _ in itertools.islice(loop(name, workload, folder), count):
            pass
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / count


def prepare(name, workload, folder):
    loop(name, workload, folder)


def close(name, workload, folder):
    loop(name, workload, folder).close()


def main(workloads, names, rounds, folder):
    make_photos(Path(folder))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    pools = {
        (name, workload): ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        for workload in workloads
        for name in names
    }

    def submit(function, name, workload, *more):
        return pools[name, workload].submit(function, name, workload, folder, *more)

    def turn(name, workload):
        time.sleep(workload == "jpegs")  # the last contender's workers are still filling their queues
        return submit(milliseconds, name, workload, *WORKLOADS[workload][1:]).result()

    try:
        start = time.monotonic()
        begun = {key: submit(milliseconds, *key, 1) if "graphs" in key[0] else submit(prepare, *key) for key in pools}
        for name, workload in sorted(
            pools, key=lambda key: "graphs" in key[0]
        ):  # cuDNN chooses its kernels by timing them
            begun[name, workload].result()
            submit(milliseconds, name, workload, 5).result()
            print(f"Ready after {time.monotonic() - start:.0f} s: {name}, {workload}", file=sys.stderr, flush=True)
        for workload in workloads:
            measurements = in_turns({name: partial(turn, name, workload) for name in names}, rounds, warm=False)
            show(f"A step of {WORKLOADS[workload][0]}, on an {torch.cuda.get_device_name()}", measurements, "ms")
    finally:
        wait([submit(close, *key) for key in pools])
        for pool in pools.values():
            pool.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager", action="store_true", help="leave out those that compile")
    arguments = parser.parse_args()
    chosen = [name for name in CONTENDERS if not (arguments.eager and "graphs" in name)]
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.workloads, chosen, arguments.rounds, temporary)
