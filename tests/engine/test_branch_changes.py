"""Branches whose schedulers, callbacks, streams or parents are not the plain case."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import processes, tiny
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

from treadle import callbacks, schedules
from treadle.errors import SettingError


def checkpoint(step):
    return f"parent/checkpoints/step-{step:010d}"


def learning_rates(folder="run"):
    return tiny.logged(folder, "lr")


def test_without_its_parents_torch_scheduler_a_branch_has_the_scripts_learning_rate():
    annealing = schedules.per_epoch(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 2))
    tiny.trainer(run_dir="parent", schedule=annealing).fit(tiny.loader(), epochs=2)
    tiny.trainer().fit(tiny.loader(), epochs=3, from_checkpoint="parent")
    tiny.trainer(run_dir="parent").fit(tiny.loader(), epochs=3, accept_changes=True)
    assert learning_rates()[6:] == learning_rates("parent")[6:] == [0.1] * 3


def test_a_torch_scheduler_of_epochs_times_batches_stays_on_its_curve():
    def run(folder, batch_size, at=None, **options):
        loader = tiny.loader(48, batch_size)
        cycle = schedules.per_step(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 4 * len(loader)))
        trainer = tiny.trainer(run_dir=folder, schedule=cycle, pin_every=2, callbacks=[tiny.At(at)])
        trainer.fit(loader, epochs=4, **options)

    run("parent", 8)
    with pytest.raises(tiny.Crashed):
        run("run", 16, at=15, from_checkpoint=checkpoint(12))
    run("run", 16, from_checkpoint=checkpoint(12))
    run("large", 16)
    assert learning_rates()[12:] == learning_rates("large")[6:]


def test_a_new_schedule_lies_over_the_branchs_length_though_the_parent_had_kept_its_own():
    tiny.trainer(run_dir="parent", schedule=schedules.polynomial(1)).fit(tiny.loader(), steps=4)
    extended = tiny.trainer(run_dir="parent", schedule=schedules.polynomial(1), pin_every=6)
    extended.fit(tiny.loader(), steps=10, extend="keep")
    branch = tiny.trainer(schedule=schedules.warmup_stable_decay(decay_steps=2))
    branch.fit(tiny.loader(), steps=10, from_checkpoint=checkpoint(6))
    assert learning_rates()[6:] == [0.1, 0.1, 0.1, 0.05]


def test_torchs_plateau_counts_afresh_on_other_validation_data():
    def run(folder, val, **options):
        plateau = schedules.per_epoch(lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
        tiny.trainer(run_dir=folder, schedule=plateau).fit(tiny.loader(), val, **options)

    inputs, targets = tiny.points(12).tensors
    run("parent", tiny.loader(), epochs=3)
    run("run", DataLoader(TensorDataset(inputs, (targets + 1) % 3), 4), epochs=5, from_checkpoint="parent")
    assert learning_rates()[-1] == 0.1


class Anneal(callbacks.Callback):
    def on_step(self, trainer):
        trainer.model[3].p *= 0.9


def test_a_layers_new_option_wins_over_what_the_parent_had_annealed_it_to():
    tiny.trainer(tiny.network(), run_dir="parent", callbacks=[Anneal()]).fit(tiny.loader(), epochs=1)
    model = tiny.network()
    model[3].p = 0.0
    tiny.trainer(model).fit(tiny.loader(), epochs=2, from_checkpoint="parent")
    assert model[3].p == 0


class ShrinkAtBranch(callbacks.Callback):
    def on_start(self, trainer):
        if trainer.step == 3:
            trainer.model.weight.data.mul_(0.5)


def test_what_on_start_does_at_the_branch_point_is_done_once():
    def run(folder, at=None):
        trainer = tiny.trainer(run_dir=folder, callbacks=[ShrinkAtBranch(), tiny.At(at)])
        trainer.fit(tiny.loader(), epochs=2, from_checkpoint="parent")

    tiny.trainer(run_dir="parent").fit(tiny.loader(), epochs=1)
    with pytest.raises(tiny.Crashed):
        run("broken", 5)
    run("broken")
    run("unbroken")
    assert tiny.result("broken") == tiny.result("unbroken")
    assert {"step": 3, "change": "callbacks: absent -> ShrinkAtBranch"} in tiny.record("unbroken")["changes"]


def test_a_parent_that_was_trained_anew_counts_only_if_it_is_the_same():
    def script(clip):
        shutil.rmtree("parent", ignore_errors=True)
        tiny.trainer(run_dir="parent", clip=clip).fit(tiny.loader(), epochs=1)
        return tiny.trainer().fit(tiny.loader(), epochs=2, from_checkpoint="parent")

    assert script(None) == script(None)
    with pytest.raises(SettingError, match="holds now"):
        script(0.01)


def test_a_link_or_a_copy_of_a_checkpoint_is_a_parent_too():
    def run(folder, **options):
        trainer = tiny.scripted([9, 1, 2], run_dir=folder, monitor="val/score", train_metrics=False)
        trainer.fit(tiny.loader(), tiny.loader(), **options)
        trainer.load("best")
        return tiny.record(folder)["best"]["val/score"]["value"]

    run("parent", epochs=1)
    Path("link").symlink_to(checkpoint(3))
    shutil.copytree(checkpoint(3), "copy")
    assert run("linked", epochs=3, from_checkpoint="link") == 9
    assert tiny.logged("linked", "step") == list(range(1, 10))
    assert run("copied", epochs=3, from_checkpoint="copy") == 2  # the parent's best weights did not come along


def test_a_new_random_split_is_refused():
    def split(seed):
        parts = random_split(tiny.points(40), [0.5, 0.5], torch.Generator().manual_seed(seed))
        return [DataLoader(part, 4) for part in parts]

    tiny.trainer(run_dir="parent").fit(*split(0), epochs=1)
    with pytest.raises(SettingError, match="was trained on"):
        tiny.trainer().fit(*split(1), epochs=2, from_checkpoint="parent")


class Numbers(IterableDataset):
    def __init__(self, first=0, count=12):
        self.first = first
        self.count = count
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        for number in self.generator.permutation(self.count) + self.first:
            yield torch.full((4,), number / 1000), 0


def numbers_seen(folder, loader, at=None, **options):
    seen = []

    class Seen(callbacks.Callback):
        def on_batch(self, trainer):
            self._seen += (trainer.batch[0][:, 0] * 1000).round().long().tolist()

    watcher = Seen()
    watcher._seen = seen
    tiny.trainer(run_dir=folder, pin_every=4, checkpoint_every=1, callbacks=[watcher, tiny.At(at)]).fit(
        loader, **options
    )
    return seen


def test_a_stream_that_shuffles_itself_goes_on_in_a_later_epoch_with_other_batches_and_resumes():
    whole = numbers_seen("parent", DataLoader(Numbers(), 4), epochs=3)
    options = {"epochs": 3, "from_checkpoint": checkpoint(4)}
    assert numbers_seen("unbroken", DataLoader(Numbers(), 2), **options) == whole[16:]
    with pytest.raises(tiny.Crashed):
        numbers_seen("run", DataLoader(Numbers(), 2), at=11, **options)
    numbers_seen("run", DataLoader(Numbers(), 2), **options)
    assert tiny.logged() == tiny.logged("unbroken")


def test_another_stream_with_another_batch_size_is_read_from_its_beginning():
    numbers_seen("parent", DataLoader(Numbers(count=24), 4), steps=4)
    seen = numbers_seen("run", DataLoader(Numbers(100, 8), 8), steps=5, from_checkpoint="parent")
    assert sorted(seen) == list(range(100, 108))


def larger_batches():
    return numbers_seen("run", DataLoader(Numbers(count=24), 8), steps=5, from_checkpoint=checkpoint(4))


@pytest.mark.slow
def test_the_same_stream_goes_on_with_larger_batches_on_more_processes():
    whole = numbers_seen("parent", DataLoader(Numbers(count=24), 4), epochs=1)
    assert processes.results_on(2, larger_batches) == [whole[16:20], whole[20:]]
