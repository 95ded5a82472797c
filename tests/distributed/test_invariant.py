"""`invariant=True`: the same bits on any number of processes."""

import math
import os
import signal
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import processes, tiny
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, Dataset, default_collate

import treadle
from treadle import metrics, schedules
from treadle._distributed.fixed_order import Subtree, TreeSum
from treadle.errors import SettingError

REPRODUCED = ("model.safetensors", "ema.safetensors", "steps.jsonl", "history.csv")


def bracketed(left, right):
    return f"({left}+{right})"


@given(st.lists(st.booleans(), min_size=1, max_size=40).filter(any), st.lists(st.integers(0, 40), max_size=5))
def test_the_order_of_additions_does_not_depend_on_who_holds_what(is_present, cuts):
    def partial_sums(start, stop):
        tree = TreeSum(bracketed)
        tree.extend((Subtree(place, 1), place) for place in range(start, stop) if is_present[place])
        return tree

    split = TreeSum(bracketed)
    for start, stop in pairwise([0, *sorted(min(cut, len(is_present)) for cut in cuts), len(is_present)]):
        split.extend(partial_sums(start, stop).partial_sums)
    assert split.pop_total() == partial_sums(0, len(is_present)).pop_total()


@pytest.mark.parametrize("start", [0, 1, 333])
def test_the_partial_sums_held_grow_with_the_logarithm(start):
    tree = TreeSum(bracketed)
    for count, place in enumerate(range(start, start + 1000), 1):
        tree.push(Subtree(place, 1), "")
        assert len(tree.partial_sums) <= 2 * math.log2(count) + 1


class Images(Dataset):
    def __init__(self, count):
        self.images = torch.randn(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index] + 0.1 * torch.randn(3, 6, 6), index % 4


class Network(nn.Module):
    """Dropout, BatchNorm, a spectral norm, channels_last, a layer that few samples use, and one that none does."""

    def __init__(self):
        super().__init__()
        treadle.seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.Dropout(0.3), nn.Flatten())
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(80, 3))
        self.rare = nn.Linear(3, 3)
        self.unused = nn.Linear(1, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, images):
        logits = self.head(self.body(images))
        return self.rare(logits) if images[0, 0, 0, 0] > 1 else logits


def two_terms(model, batch):
    images, labels = batch
    logits = model(images)
    is_known = labels < 3
    terms = {"class": cross_entropy(logits, labels, ignore_index=3), "size": logits.square().mean()}
    return treadle.Result(terms, logits, labels % 3, weight={"class": is_known.sum()})


def drop_some(samples):
    kept = [sample for sample in samples if sample[1] != 3] if samples[0][1] else []
    return default_collate(kept) if len(kept) > 1 else None


JOBS = {
    "weighted": {"loss": nn.CrossEntropyLoss(torch.tensor([0.3, 1.0, 2.1]), ignore_index=3), "clip": 0.5},
    "terms": {"objective": two_terms},
    "fp16": {"objective": two_terms, "precision": "fp16"},
    "stream": {"objective": two_terms},
    "dropped": {"objective": two_terms, "skip_nonfinite": 1},
}


def job(name, folder, at=None):
    torch.set_num_threads(3)  # as a launcher sets them by the number of ranks
    mean_logit = metrics.Collected(lambda logits, labels: logits.sum(), higher_is_better=True)
    trainer = tiny.trainer(
        Network(),
        lambda model: torch.optim.AdamW(model.parameters(), 0.01, fused=True),
        run_dir=folder,
        metrics={"logits": mean_logit, "error": FirstLogitError()},
        callbacks=[at or tiny.At()],
        schedule=schedules.cosine(),
        ema=0.9,
        invariant=True,
        micro_batch=3,
        checkpoint_every=1,
        **JOBS[name],
    )
    train = DataLoader(Images(47), 21, shuffle=True, collate_fn=drop_some if name == "dropped" else None)
    try:
        trainer.fit(
            list(DataLoader(Images(47), 21)) if name == "stream" else train, DataLoader(Images(11), 4), epochs=2
        )
    finally:
        torch.set_num_threads(1)


class FirstLogitError(metrics.MSE):
    def sums(self, output, target):
        return super().sums(output[:, 0].double() / 3, target)


def all_jobs(ranks):
    for name in JOBS:
        job(name, f"{name}-{ranks}")


def reproduced(folder):
    files = tiny.result(folder)
    return {name: files[name] for name in REPRODUCED}


@pytest.mark.slow
def test_weights_and_history_are_identical_on_one_two_three_and_four_ranks():
    """The last batch of 5 samples leaves two of four ranks without a micro-batch."""
    all_jobs(1)
    for ranks in (2, 3, 4):
        processes.results_on(ranks, all_jobs, ranks)
        for name in JOBS:
            assert reproduced(f"{name}-{ranks}") == reproduced(f"{name}-1"), (name, ranks)


@pytest.mark.slow
def test_a_run_that_is_killed_and_changes_its_ranks_ends_on_the_same_bits():
    job("weighted", "whole")
    assert any(processes.on_ranks(3, job, "weighted", "run", tiny.At(3, signal.SIGKILL, rank=2))[0])
    with pytest.raises(tiny.Crashed):
        job("weighted", "run", tiny.At(5))
    processes.results_on(2, job, "weighted", "run")
    assert reproduced("run") == reproduced("whole")
    assert tiny.record()["changes"] == []


@pytest.mark.parametrize(
    "options", [{"loss": nn.CrossEntropyLoss(ignore_index=2)}, {"loss": nn.CrossEntropyLoss(reduction="sum")}, {}]
)
def test_the_update_is_the_whole_batchs(options):
    def objective(model, batch):
        output = model(batch[0])
        terms = {"class": cross_entropy(output, batch[1], ignore_index=2), "size": mse_loss(output, output * 0)}
        return treadle.Result(terms, weight={"class": (batch[1] != 2).sum()})

    trainer = tiny.trainer(invariant=True, micro_batch=2, **(options or {"objective": objective}))
    trainer.fit(tiny.loader(11, 11), epochs=1)
    model = tiny.linear()
    inputs, targets = tiny.points(11).tensors
    loss = (
        options["loss"](model(inputs), targets) if options else sum(objective(model, (inputs, targets)).loss.values())
    )
    loss.backward()
    assert torch.allclose(trainer.model.weight, model.weight - 0.1 * model.weight.grad, atol=1e-6)


def test_running_statistics_move_once_a_step_by_the_micro_batches_mean():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    tiny.trainer(model, invariant=True, micro_batch=4).fit(tiny.loader(10, 10), epochs=1)
    inputs, _ = tiny.points(10).tensors
    variance = sum(len(piece) * piece.var(0) for piece in inputs.split(4)) / 10
    assert torch.allclose(model[0].running_mean, 0.1 * inputs.mean(0), atol=1e-7)
    assert torch.allclose(model[0].running_var, 0.9 + 0.1 * variance)
    assert model[0].num_batches_tracked == 1


def test_an_objective_that_counts_its_calls_is_refused():
    calls = []

    def objective(model, batch):
        calls.append(1)
        return model(batch[0]).square().mean() * min(1, len(calls) / 100)

    with pytest.raises(SettingError, match="earlier forward passes"):
        tiny.trainer(objective=objective, invariant=True, micro_batch=2).fit(tiny.loader(), epochs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"micro_batch": None}, "needs micro_batch"), ({"parallel": "fsdp"}, "fsdp"), ({"halve_on_oom": True}, "halve")],
)
def test_what_would_depend_on_the_processes_is_refused_also_on_one(options, message):
    with pytest.raises(SettingError, match=message):
        tiny.trainer(**{"invariant": True, "micro_batch": 2, **options})


class LazyMean(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("mean", None)

    def forward(self, inputs):
        self.mean = inputs.mean(0)
        return super().forward(inputs - self.mean)


class InitialisedByData(nn.Linear):
    def forward(self, inputs):
        self.bias.data.fill_(inputs.mean())
        return super().forward(inputs)


@pytest.mark.parametrize(
    ("model", "message"), [(LazyMean(), "resized model.mean"), (InitialisedByData(4, 3), "write to")]
)
def test_a_model_whose_processes_would_drift_apart_is_refused(model, message):
    with pytest.raises(SettingError, match=message):
        tiny.trainer(model, invariant=True, micro_batch=2).fit(tiny.loader(), epochs=1)


def test_a_gradient_penalty_trains_as_without_invariance():
    def objective(model, batch):
        inputs = batch[0].requires_grad_()
        output = model(inputs)
        (slope,) = torch.autograd.grad(output.sum(), inputs, create_graph=True)
        return cross_entropy(output, batch[1]) + slope.square().mean()

    plain = tiny.trainer(objective=objective, run_dir="plain").fit(tiny.loader(), epochs=1)
    fixed = tiny.trainer(objective=objective, invariant=True, micro_batch=2).fit(tiny.loader(), epochs=1)
    assert fixed[0] == pytest.approx(plain[0])


class CountsInPlace(metrics.Metric):
    def __init__(self):
        self.count = torch.zeros(())

    def update(self, output, target):
        self.count += target.shape[-1]

    def compute(self):
        return self.count.item()

    def reset(self):
        self.count.zero_()

    def state_dict(self):
        return {"count": self.count}

    def merge(self, state):
        self.count += state["count"]


def scores_of_a_random_objective(invariant):
    def objective(model, batch):
        output = model(batch[0] + torch.randn_like(batch[0]))
        return treadle.Result(cross_entropy(output, batch[1]), output.T, output.T)

    trainer = tiny.trainer(
        objective=objective,
        run_dir=f"run-{invariant}-{os.environ.get('WORLD_SIZE')}",
        metrics={"count": CountsInPlace(), "rows": lambda output, target: len(output)},
        invariant=invariant,
        micro_batch=3,
    )
    before = trainer.evaluate(list(tiny.loader(12, 6)))
    return before, trainer.fit(tiny.loader(12, 6), list(tiny.loader(12, 6)), epochs=1)[0]


def both_ways():
    return [scores_of_a_random_objective(invariant) for invariant in (False, True)]


@pytest.mark.slow
def test_metrics_that_reset_in_place_time_major_outputs_and_random_validation_of_a_stream():
    alone = both_ways()
    together = processes.results_on(2, both_ways)[0]
    for before, row in alone + together:
        assert before == alone[0][0]
        assert (row["train/count"], row["val/count"], row["train/rows"], row["val/rows"]) == (12, 12, 3, 3)
    assert together[1] == alone[1]
