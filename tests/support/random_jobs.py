"""Small jobs drawn from the options that users combine, each runnable by Treadle and by a plain loop."""

import math
import random
import signal
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Sampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

import treadle
from support.tiny import At
from treadle import callbacks, metrics, schedules

RANDOM_ORDERS = ("shuffle", "shuffle with generator", "subset", "weighted", "own generator")
FIXED_ORDERS = ("sequential", "rotating", "uneven batches", "stream")
CHANGES = (
    "thaw",
    "freeze",
    "add group",
    "halve rate",
    "momentum",
    "freeze norm",
    "dropout rate",
    "model attribute",
    "grow buffer",
    "data scale",
    "shrink weights",
)
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.01),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.01, eps=1e-4),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-4, amsgrad=True),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, 0.003, eps=1e-4, momentum=0.5),
}


@dataclass(frozen=True)
class Job:
    samples: int
    batch_size: int
    epochs: int
    order: str
    drop_last: bool
    workers: int
    persistent: bool
    wrapper: str
    noise: str
    ragged: bool
    micro_batch: int | None
    norm: bool
    dropout: float
    optimizer: str
    schedule: str
    ema: float | None
    clip: float | None
    temperature: bool
    counter: bool
    changes: tuple[tuple[str, int], ...]
    """What a callback changes, each after which step."""
    checkpoint_every: int | str
    validate_every: int | str
    validate_first: bool

    @classmethod
    def from_seed(cls, seed):
        draw = random.Random(seed)
        pick = draw.choice
        workers = pick([0, 0, 0, 1, 2])
        return cls(
            samples=draw.randint(14, 26),
            batch_size=draw.randint(3, 7),
            epochs=draw.randint(2, 3),
            order=pick(RANDOM_ORDERS + FIXED_ORDERS),
            drop_last=pick([False, False, True]),
            workers=workers,
            persistent=bool(workers) and pick([False, True]),
            wrapper=pick(["none", "subset", "concat", "own"]),
            noise=pick(["none"] * 4 + ["global", "own generator"]),
            ragged=pick([False, True]),
            micro_batch=pick([None, None, 2, 3]),
            norm=pick([False, True]),
            dropout=pick([0.0, 0.0, 0.0, 0.3]),
            optimizer=pick(list(OPTIMIZERS)),
            schedule=pick(["none", "cosine", "warmup", "milestones", "per_step", "per_epoch", "plateau"]),
            ema=pick([None, 0.8]),
            clip=pick([None, 0.5]),
            temperature=pick([False, True]),
            counter=pick([False, False, True]),
            changes=tuple((change, draw.randint(1, 6)) for change in draw.sample(CHANGES, draw.randint(0, 3))),
            checkpoint_every=pick([1, 1, 2, 3, "1epoch"]),
            validate_every=pick(["1epoch", "1epoch", 3]),
            validate_first=pick([False, False, True]),
        )

    def has_change(self, name):
        return name in dict(self.changes)

    @property
    def has_plain_loop(self):
        """Whether a plain loop gives the same numbers. Its random draws are others, and it has no micro-batches."""
        is_random = self.noise != "none" or self.dropout or self.has_change("dropout rate")
        sees_micro_batches = self.micro_batch and (self.norm or self.counter or self.has_change("grow buffer"))
        has_wrong_length = self.order == "stream" and self.workers > 1 and self.schedule == "cosine"
        return not (is_random or sees_micro_batches or has_wrong_length or self.schedule == "plateau")


def random_kills(seed, steps):
    """One or two, in the order of their steps. `on_gradients` comes before its step is counted."""
    draw = random.Random(f"kills {seed}")
    kills = []
    for step in sorted(draw.sample(range(1, steps), draw.choice([1, 1, 2]))):
        kills.append(
            (step, draw.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]), draw.choice(["on_step", "on_gradients"]))
        )
    return kills


class Sequences(Dataset):
    def __init__(self, count, seed, *, ragged, noise="none"):
        generator = torch.Generator().manual_seed(seed)
        lengths = torch.randint(1, 5, [count], generator=generator).tolist() if ragged else [3] * count
        self.rows = [torch.randn(length, 4, generator=generator, dtype=torch.float64) for length in lengths]
        self.noise = noise
        self.generator = random.Random(seed)
        self.scale = 1.0
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        rows = self.rows[index]
        label = int(rows[0, :3].argmax())
        if self.noise == "global":
            rows = rows + 0.1 * (torch.randn_like(rows) + random.random())
        elif self.noise == "own generator":
            rows = rows + 0.1 * self.generator.random()
        return rows * self.scale + 0.01 * self.epoch, label


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[len(self.inner) - 1 - index]


class Streamed(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.inner[index] for index in range(first, len(self.inner), stride))


class Rotating(Sampler):
    def __init__(self, count):
        self.count = count
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.count

    def __iter__(self):
        return ((index + 5 * self.epoch) % self.count for index in range(self.count))


class UnevenBatches(Rotating):
    """Each epoch has larger batches than the last, and so fewer."""

    def __init__(self, count, first_size):
        super().__init__(count)
        self.first_size = first_size

    def __len__(self):
        return math.ceil(self.count / (self.first_size + self.epoch))

    def __iter__(self):
        size = self.first_size + self.epoch
        return (list(range(start, min(start + size, self.count))) for start in range(0, self.count, size))


class OwnShuffle(Sampler):
    def __init__(self, count):
        self.indices = list(range(count))
        self.generator = random.Random(1)

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(self.generator.sample(self.indices, len(self.indices)))


def padded(samples):
    rows, labels = zip(*samples, strict=True)
    lengths = torch.tensor([len(row) for row in rows])
    return {"rows": pad_sequence(rows, batch_first=True), "lengths": lengths, "labels": torch.tensor(labels)}


class Network(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.stem = nn.Linear(4, 6)
        self.norm = nn.BatchNorm1d(6) if job.norm else nn.Identity()
        self.dropout = nn.Dropout(job.dropout)
        self.late = nn.Linear(6, 6)
        self.head = nn.Linear(6, 3)
        self.gain = 1.0
        self.register_buffer("offsets", torch.zeros(1))

    def forward(self, rows, lengths):
        hidden = self.stem(rows.sum(1) / lengths[:, None])
        hidden = self.norm(torch.cat([hidden, -0.5 * hidden]))[: len(hidden)]  # BatchNorm refuses a single sample
        hidden = self.dropout(hidden.tanh())
        return self.head(hidden + self.late(hidden) + self.offsets.mean()) * self.gain


class Objective:
    def __init__(self, job):
        self.temperature = nn.Parameter(torch.ones((), dtype=torch.float64)) if job.temperature else 1.0
        self.counts = job.counter
        self.calls = 0

    def __call__(self, model, batch):
        output = model(batch["rows"], batch["lengths"]) / self.temperature
        if self.counts and model.training:
            self.calls += 1
        loss = cross_entropy(output, batch["labels"]) + 0.001 * self.calls * output.square().mean()
        return treadle.Result(loss, output, batch["labels"])


class Changer(callbacks.Callback):
    """Makes each change once, and keeps no record of it. The data changes between epochs, where a loader sees it."""

    def __init__(self, job, sets):
        self._changes = job.changes
        self._sets = sets
        self._scales_data = job.has_change("data scale") and not job.persistent

    def on_step(self, trainer):
        for name, step in self._changes:
            if step == trainer.step:
                self._change(name, trainer.model, trainer.optimizer)

    def on_eval(self, trainer, scores):
        if self._scales_data:
            for dataset in self._sets:
                dataset.scale = 1.0 + 0.25 * trainer.epoch

    def _change(self, name, model, optimizer):
        group = optimizer.param_groups[0]
        if name == "thaw":
            model.stem.requires_grad_(True)
        elif name == "freeze":
            model.head.bias.requires_grad_(False)
        elif name == "add group":
            optimizer.add_param_group({"params": list(model.late.parameters()), "lr": 0.004})
        elif name == "halve rate":
            group["lr"] /= 2
        elif name == "momentum":
            group.update({"betas": (0.7, 0.99)} if "betas" in group else {"momentum": 0.7})
        elif name == "freeze norm":
            model.norm.eval()
        elif name == "dropout rate":
            model.dropout.p = 0.2
        elif name == "model attribute":
            model.gain = 1.5
        elif name == "grow buffer":
            model.offsets = torch.cat([model.offsets, model.head.bias.detach()])
        elif name == "shrink weights":
            model.head.weight.detach().mul_(0.9)


def build_parts(job):
    """All that a user's script would make before it trains."""
    treadle.seed(0)
    model = Network(job).double()
    model.stem.requires_grad_(not job.has_change("thaw"))
    objective = Objective(job)
    held_back = job.has_change("add group")
    parameters = [value for name, value in model.named_parameters() if not (held_back and name.startswith("late"))]
    optimizer = OPTIMIZERS[job.optimizer](parameters + [objective.temperature] * job.temperature)
    counts = [5, job.samples - 5] if job.wrapper == "concat" else [job.samples + 3 * (job.wrapper == "subset")]
    sets = [Sequences(count, seed, ragged=job.ragged, noise=job.noise) for seed, count in enumerate(counts)]
    wrappers = {
        "none": lambda: sets[0],
        "subset": lambda: Subset(sets[0], range(3, job.samples + 3)),
        "concat": lambda: ConcatDataset(sets),
        "own": lambda: Wrapper(sets[0]),
    }
    dataset = wrappers[job.wrapper]()
    val_set = Sequences(9, 9, ragged=job.ragged)
    if not job.ragged:  # the other jobs pay for a second fork, which samples this set's content
        val_set.fingerprint = "nine sequences of three rows"
    return SimpleNamespace(
        model=model,
        objective=objective,
        optimizer=optimizer,
        sets=sets,
        dataset=dataset,
        train=loader_for(job, dataset),
        val=DataLoader(val_set, 4, collate_fn=padded),
        changer=Changer(job, sets),
    )


def loader_for(job, dataset):
    count = len(dataset)
    loading = {"collate_fn": padded, "num_workers": job.workers, "persistent_workers": job.persistent}
    if job.order == "uneven batches":
        return DataLoader(dataset, batch_sampler=UnevenBatches(count, job.batch_size), **loading)
    order = {
        "shuffle": {"shuffle": True},
        "shuffle with generator": {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
        "subset": {"sampler": SubsetRandomSampler(range(0, count))},
        "weighted": {"sampler": WeightedRandomSampler([1.0 + index % 3 for index in range(count)], count)},
        "own generator": {"sampler": OwnShuffle(count)},
        "rotating": {"sampler": Rotating(count)},
    }.get(job.order, {})
    dataset = Streamed(dataset) if job.order == "stream" else dataset
    return DataLoader(dataset, job.batch_size, drop_last=job.drop_last, **order, **loading)


def _torch_scheduler(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def trainer_for(job, parts, folder, kill=()):
    schedule = {
        "none": lambda: None,
        "cosine": schedules.cosine,
        "warmup": lambda: schedules.warmup(steps=3),
        "milestones": lambda: schedules.milestones(epochs=[1], factor=0.5),
        "per_step": lambda: schedules.per_step(_torch_scheduler(parts.optimizer)),
        "per_epoch": lambda: schedules.per_epoch(_torch_scheduler(parts.optimizer)),
        "plateau": lambda: schedules.plateau(patience=1, min_delta=0.05, factor=0.5, restore_best=True),
    }[job.schedule]()
    return treadle.Trainer(
        parts.model,
        parts.optimizer,
        objective=parts.objective,
        metrics={"accuracy": metrics.Accuracy()},
        callbacks=[parts.changer, At(*kill)],
        schedule=schedule,
        micro_batch=job.micro_batch,
        ema=job.ema,
        clip=job.clip,
        checkpoint_every=job.checkpoint_every,
        run_dir=folder,
        device="cpu",
        quiet=True,
    )


def train(job, folder, kill=()):
    parts = build_parts(job)
    trainer = trainer_for(job, parts, folder, kill)
    validation = {"validate_every": job.validate_every, "validate_first": job.validate_first}
    trainer.fit(parts.train, parts.val, epochs=job.epochs, **validation)
    return trainer, parts
