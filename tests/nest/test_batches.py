"""How a batch is split into samples. Unrelated lengths are made to agree, and a plain loop is the oracle."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from support import tiny
from support.processes import results_on
from support.tiny import At, Crashed
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import treadle
from treadle import PerSample, _nest, callbacks, metrics
from treadle._data.batch import BatchSharding
from treadle._scoring.hardest_samples import HardestSamples
from treadle.errors import DataError

SIZES = [1, 2, 3, 4, 5, 12]
SHUFFLED = [[7, 2], [0, 11], [5, 1], [3, 10], [9, 4], [8, 6]]


def rows(count=12):
    return torch.randn(count, 3, 2, generator=torch.Generator().manual_seed(0))


def predicted(loader, forward=None, model=None, **options):
    return tiny.trainer(model, None, **options).predict(loader, forward)


class Heads(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@dataclass
class Features:
    maps: torch.Tensor
    pooled: torch.Tensor


OUTPUTS = {
    "a pair": lambda x: (x[:, 0], x[:, 1]),
    "feature maps": lambda x: [x, x[:, :2], x[:, :1]],
    "nested": lambda x: {"logits": x[:, 0], "hidden": (x, x + 1), "attentions": None},
    "time first": lambda x: x.transpose(0, 1),
    "samples last": lambda x: x.permute(1, 2, 0),
    "flattened": lambda x: x.flatten(0, 1),
    "a tensor each": lambda x: [sample[:2] for sample in x],
    "a dict each": lambda x: [{"boxes": sample} for sample in x],
    "two dicts each": lambda x: [{"crop": crop} for sample in x for crop in sample[:2]],
    "a named tuple": lambda x: Heads(x[:, 0], x[:, 1]),
    "a dataclass": lambda x: Features(x, x[:, 0]),
    "marked": lambda x: PerSample(x),
    "numbers": lambda x: x[:, 0].tolist(),
    "numpy": lambda x: x.numpy().swapaxes(0, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTPUTS)
def test_predictions_are_those_of_one_whole_batch_at_any_batch_size(name):
    forward = lambda model, batch: OUTPUTS[name](batch)  # noqa: E731
    loaders = [DataLoader(rows(), size) for size in SIZES] + [list(rows().split(size)) for size in SIZES]
    if name not in ("flattened", "two dicts each"):
        loaders.append(DataLoader(rows(), batch_sampler=SHUFFLED))
    for loader in loaders:
        assert repr(predicted(loader, forward)) == repr(OUTPUTS[name](rows()))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("layers", [1, 2, 3])
def test_a_recurrent_state_is_joined_along_its_samples(layers, batch_first):
    model = nn.LSTM(2, 4, layers, batch_first=batch_first)
    collate = lambda samples: pad_sequence(samples, batch_first)  # noqa: E731
    expected = model(collate(list(rows())))
    for size in SIZES:
        torch.testing.assert_close(predicted(DataLoader(rows(), size, collate_fn=collate), model=model), expected)


def test_time_first_outputs_of_unlike_lengths_come_sample_by_sample():
    sequences = [torch.full((1 + number // 2, 2), float(number)) for number in range(6)]
    predictions = predicted(DataLoader(sequences, 2, collate_fn=pad_sequence), model=nn.Identity())
    torch.testing.assert_close(predictions, sequences)


def test_a_last_sample_that_was_squeezed_keeps_its_row():
    for forward in (lambda model, x: x[:, 0].squeeze(), lambda model, x: x[:, 0, :1].squeeze()):
        assert torch.equal(predicted(DataLoader(rows(7), 3), forward), forward(None, rows(7)))


@pytest.mark.parametrize("size", [2, 3, 5])
def test_a_value_for_each_batch_stays_one(size):
    loss, x = predicted(DataLoader(rows(), size), lambda model, x: (x.mean(), x))
    assert torch.equal(loss, torch.stack([batch.mean() for batch in rows().split(size)]))
    assert torch.equal(x, rows())


def test_a_hugging_face_output_keeps_its_class():
    from transformers.modeling_outputs import SequenceClassifierOutput

    forward = lambda model, x: SequenceClassifierOutput(logits=x[:, 0], hidden_states=(x, -x))  # noqa: E731
    predictions = predicted(DataLoader(rows(), 2), forward)
    torch.testing.assert_close((predictions.logits, predictions["hidden_states"]), (rows()[:, 0], (rows(), -rows())))


def test_dicts_are_joined_by_key():
    def forward(model, batch):
        fields = [("plus", batch), ("minus", -batch)]
        return OrderedDict(fields[::-1] if batch[0] % 2 else fields)

    predictions = predicted(DataLoader(range(9), 3), forward)
    assert predictions["plus"].tolist() == (-predictions["minus"]).tolist() == list(range(9))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda model, x: {f"from {x[0]}": x}, r"fields \['from 0'\] in one batch and .*\['from 3'\] in another"),
        (lambda model, x: {"x": x if x[0] else None}, r"output\['x'\] is None in one batch and a Tensor"),
        (lambda model, x: PerSample([1]), "PerSample of 1 items, but its batch has 2"),
        (lambda model, x: x.repeat(3), "cannot be put in data set order.*PerSample"),
        (lambda model, x: [x.view(2), x.view(2)], "list of 2 items with 2 rows each.*PerSample"),
        (lambda model, x: x.view(2).expand(3, 2), "dimension 1 may or may not hold them.*PerSample"),
    ],
)
def test_outputs_that_cannot_be_joined_are_refused(forward, message):
    with pytest.raises(DataError, match=message):
        predicted(DataLoader(range(4), batch_sampler=[[0, 2], [3, 1]]), forward)


def test_the_batch_of_another_size_leaves_no_trace():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            self.seen += len(x)
            return x

    model = Counting()
    predicted(DataLoader(rows(), 3), model=model)
    assert (model.calls, model.seen) == (4, 12)


def collecting(seen, output_of, **options):
    def objective(model, batch):
        return treadle.Result(model.weight.sum() * 0, output_of(batch), batch[:, 0, 0])

    metric = metrics.Collected(lambda output, target: seen.append(output) or 0, higher_is_better=True)
    return tiny.trainer(objective=objective, metrics={"rows": metric}, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in OUTPUTS if name not in ("numbers", "numpy")])
def test_a_metrics_rows_are_those_of_one_whole_batch_also_after_a_resume(name):
    seen = []
    samples = list(rows())  # a list's content is sampled without a fork
    for size in SIZES:
        collecting(seen, OUTPUTS[name]).evaluate(DataLoader(rows(), size))
    for size in (2, 3):
        options = {"run_dir": f"run{size}", "checkpoint_every": 3}
        with pytest.raises(Crashed):
            collecting(seen, OUTPUTS[name], callbacks=[At(4)], **options).fit(DataLoader(samples, size), epochs=1)
        collecting(seen, OUTPUTS[name], callbacks=[At()], **options).fit(DataLoader(samples, size), epochs=1)
    assert list(map(repr, seen)) == [repr(OUTPUTS[name](rows()))] * (len(SIZES) + 2)


def test_a_metric_alone_joins_lists_with_an_item_per_sample():
    boxes = [torch.ones(count, 4) for count in (1, 2, 2, 2)]
    metric = metrics.Collected(lambda output, target: ([len(item) for item in output], target))
    metric.update(boxes[:2], [[1], [2, 3]])
    metric.update(PerSample(boxes[2:]), [[4, 5], [6, 7]])
    assert metric.compute() == ([1, 2, 2, 2], [[1], [2, 3], [4, 5], [6, 7]])


def image(boxes=3):
    return torch.zeros(3, 5, 5), {"boxes": torch.zeros(boxes, 4), "labels": torch.zeros(boxes)}


READY_MADE = {
    "a pair": lambda count: [torch.zeros(count, 2), torch.zeros(count)],
    "two views": lambda count: ({"left": torch.zeros(count, 2), "right": torch.zeros(count, 2)}, torch.zeros(count)),
    "detection": lambda count: tuple(zip(*[image(1 + number) for number in range(count)], strict=True)),
    "records": lambda count: [{"image": torch.zeros(3, 5, 5), "name": "a"}] * count,
    "pairs": lambda count: [(torch.zeros(3, 5, 5), 1)] * count,
    "names": lambda count: {"x": torch.zeros(count, 3), "name": ["a"] * count, "scale": 2.0},
    "texts": lambda count: ["a"] * count,
    "marked": lambda count: (PerSample([torch.zeros(count, 4)] * count), torch.zeros(count)),
}


@pytest.mark.parametrize("name", READY_MADE)
def test_a_ready_made_batch_is_counted_and_cut_by_its_samples(name):
    for count in (1, 2, 3, 4):
        batch = READY_MADE[name](count)
        assert _nest.num_samples(batch) == count
        parts = BatchSharding(micro_batch_size=1).slice_shard(batch)
        assert [part.samples for part in parts] == [1] * count
        if name != "marked":
            assert repr(parts[0].data) == repr(READY_MADE[name](1))


def test_images_whose_channels_and_boxes_agree_are_still_counted_as_images():
    assert _nest.num_samples(tuple(zip(image(), image(), strict=True))) == 2


def test_a_ready_made_batch_that_can_be_read_in_two_ways_is_refused():
    graphs = {"nodes": torch.zeros(7, 2), "edges": torch.zeros(2, 9), "labels": torch.zeros(3)}
    with pytest.raises(DataError, match=r"fields differ in their first dimension.*PerSample\(range"):
        _nest.num_samples(graphs)
    graphs["graphs"] = PerSample(range(3))
    assert _nest.num_samples(graphs) == 3
    with pytest.raises(DataError, match="could have 2 or 3"):
        _nest.num_samples(([torch.zeros(3, 5, 5)] * 2, [torch.zeros(3, 4)] * 2))
    packed = pack_sequence([torch.ones(2), torch.ones(1)])
    for batch in (graphs, (torch.zeros(2), [torch.zeros(2, 4)] * 2), (packed, torch.zeros(2))):
        with pytest.raises(DataError, match="Cannot cut"):
            BatchSharding(micro_batch_size=1).slice_shard(batch)


class Sequences(IterableDataset):
    def __iter__(self):
        return (torch.ones(7, 2) * number for number in range(10))


COLLATED = {
    "boxes of all images": lambda samples: (torch.stack(samples), torch.cat(samples)),
    "time first": pad_sequence,
    "time first with labels": lambda samples: (pad_sequence(samples), torch.zeros(len(samples))),
    "a list": list,
    "an object": lambda samples: range(0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COLLATED)
@pytest.mark.parametrize("loader_class", [DataLoader, StatefulDataLoader])
def test_a_streams_batch_has_the_samples_that_were_collated(loader_class, name):
    train, val = (loader_class(Sequences(), 4, collate_fn=COLLATED[name], num_workers=workers) for workers in (0, 1))
    (row,) = tiny.trainer(objective=lambda model, batch: model.weight.sum()).fit(train, val, epochs=1)
    assert (row["train/samples"], row["val/samples"]) == (10, 10)
    assert train.collate_fn is val.collate_fn is COLLATED[name]


def test_a_streams_time_first_batches_are_joined_by_sample_and_never_cut_by_time():
    loader = DataLoader(Sequences(), 4, collate_fn=pad_sequence)
    assert torch.equal(predicted(loader, model=nn.Identity()), pad_sequence(list(Sequences())))
    with pytest.raises(DataError, match="Cannot cut"):
        predicted(loader, model=nn.Identity(), micro_batch=2)


@pytest.mark.parametrize("make_loader", [list, lambda batches: DataLoader(batches, None)])
def test_a_batch_of_unknown_size_is_weighed_by_its_first_tensor_and_refused_only_where_the_size_matters(make_loader):
    loader = make_loader([(torch.full((nodes, 4), float(nodes)), torch.zeros(2, 9)) for nodes in (3, 7)])
    objective = lambda model, batch: model.weight.sum() * 0 + batch[0].mean()  # noqa: E731
    (row,) = tiny.trainer(objective=objective).fit(loader, epochs=1)
    assert (row["train/samples"], row["train/loss"]) == (10, pytest.approx(5.8))
    assert predicted(loader, model=nn.Identity()).shape == (10, 4)
    assert predicted(loader, lambda model, batch: PerSample("ab")) == list("abab")
    with pytest.raises(DataError, match=r"size is not known.*PerSample"):
        predicted(loader, lambda model, batch: list(batch))
    with pytest.raises(DataError, match=r"Cannot cut.*PerSample"):
        predicted(loader, model=nn.Identity(), micro_batch=2)


DROPPED = {1, 2, 4, 5, 6, 7, 9}
KEPT = [number for number in range(12) if number not in DROPPED]


def without_none(samples):
    return default_collate([sample for sample in samples if sample is not None])


def by_content(samples):
    kept = [sample for sample in samples if sample[1] >= 0]
    return default_collate(kept) if kept else None


def as_empty_tensors(samples):
    x, y = default_collate(samples)
    return x[y >= 0], y[y >= 0]


def dropping(collate, size=4, **options):
    unusable = (lambda x: None) if collate is without_none else (lambda x: (x, torch.tensor(-1)))
    samples = [unusable(x) if number in DROPPED else (x, y) for number, (x, y) in enumerate(tiny.points(12))]
    return DataLoader(samples, size, collate_fn=collate, **options)


def trained_by_hand():
    model = tiny.linear()
    optimizer = tiny.sgd(model)
    for batch in dropping(by_content):
        if batch is not None:
            optimizer.zero_grad()
            cross_entropy(model(batch[0]), batch[1]).backward()
            optimizer.step()
    return tiny.weights(model)


def trained_without_the_dropped(collate, **options):
    run = tiny.trainer(loss=lambda output, target: cross_entropy(output, target), **options)
    row = run.fit(dropping(collate), dropping(collate), epochs=1)[0]
    return tiny.weights(run.model), (row["step"], row["train/samples"], row["val/samples"])


@pytest.mark.slow
@pytest.mark.parametrize("micro_batch", [None, 1, 2])
@pytest.mark.parametrize("collate", [without_none, by_content, as_empty_tensors])
def test_dropped_samples_have_no_weight_and_an_empty_batch_changes_nothing(collate, micro_batch):
    weights, counts = trained_without_the_dropped(collate, micro_batch=micro_batch)
    torch.testing.assert_close(weights, trained_by_hand())
    assert counts == (3, 5, 5)


def _on_a_rank():
    seen = []
    collecting(seen, OUTPUTS["a tensor each"], run_dir="rows").fit(
        DataLoader(rows(), 6), DataLoader(rows(), 2), epochs=1
    )
    state = predicted(DataLoader(rows(), 3), lambda model, x: x.transpose(0, 1))
    return trained_without_the_dropped(by_content), [len(output) for output in seen], state


@pytest.mark.slow
def test_several_processes_agree_on_dropped_samples_and_on_rows():
    for (weights, counts), lengths, state in results_on(3, _on_a_rank):
        torch.testing.assert_close(weights, trained_by_hand())
        assert (counts, lengths) == ((3, 5, 5), [12, 12])
        assert torch.equal(state, rows().transpose(0, 1))


@pytest.mark.parametrize("collate", [without_none, by_content, as_empty_tensors])
def test_dropped_samples_lend_no_name_and_take_no_place(collate):
    x, y = tiny.points(12)[KEPT]
    run = tiny.trainer()
    predictions = run.predict(dropping(collate, 1, batch_sampler=SHUFFLED))
    torch.testing.assert_close(predictions, run.model(x))
    losses = dict(zip(map(str, KEPT), cross_entropy(predictions, y, reduction="none").tolist(), strict=True))
    assert hardest(run, dropping(collate)) == pytest.approx(losses)


def hardest(run, loader):
    tracker = HardestSamples()
    with run._evaluation_feed(loader, seed=0) as feed:
        run._evaluator.evaluate(feed, tracker)
    return {sample["name"]: sample["loss"] for sample in tracker.top_by_name(str)}


def test_a_collate_function_that_sorts_in_place_moves_no_name_and_no_prediction():
    def sorting(samples):
        samples.sort(key=lambda sample: sample[0][0])
        return default_collate(samples)

    run = tiny.trainer()
    torch.testing.assert_close(run.predict(tiny.loader(collate_fn=sorting)), run.predict(tiny.loader()))
    assert hardest(run, tiny.loader(collate_fn=sorting)) == pytest.approx(hardest(run, tiny.loader()))


def blocks(texts):
    tokens = torch.cat(texts)
    return tokens[: len(tokens) // 4 * 4].view(-1, 4)


TEXTS = [torch.arange(length) + 10 * number for number, length in enumerate([1, 5, 2, 4] * 3)]
HALF_NONE = [torch.ones(3, 2) if number % 2 else None for number in range(12)]


@pytest.mark.parametrize(
    ("samples", "collate", "expected"),
    [
        (TEXTS, blocks, 12),
        (TEXTS, torch.cat, 12),
        (TEXTS, pad_sequence, 12),
        (TEXTS, lambda texts: torch.cat(texts)[None], 12),
        (TEXTS, lambda texts: pad_sequence([text for text in texts if len(text) > 1]), 9),
        (TEXTS, lambda texts: [text for text in texts if len(text) > 2], 6),
        (rows(), lambda samples: torch.stack(samples * 2), 12),
        (HALF_NONE, lambda samples: torch.stack([x for x in samples if x is not None] * 2), 6),
        (HALF_NONE, lambda samples: torch.stack([torch.ones(3, 2) if x is None else x for x in samples]), 12),
        (torch.arange(12) // 2, lambda samples: torch.stack(samples).unique(), 6),
        (
            [(torch.zeros(4, 5, 5), torch.zeros(count, 4)) for count in (4, 0, 4, 4)],
            lambda samples: tuple(zip(*[sample for sample in samples if len(sample[1])], strict=True)),
            3,
        ),
    ],
)
def test_samples_are_counted_however_many_rows_they_make(samples, collate, expected):
    run = tiny.trainer(objective=lambda model, batch: model.weight.sum())
    assert run.evaluate(DataLoader(samples, 4, collate_fn=collate))["samples"] == expected


@pytest.mark.parametrize("copies", [1, 3])
def test_a_function_that_packs_all_it_is_given_is_called_once_a_batch(copies):
    def packing(texts):
        sizes.append(len(texts))
        return torch.cat(texts * copies)

    sizes = []
    run = tiny.trainer(objective=lambda model, batch: model.weight.sum())
    assert run.evaluate(DataLoader(TEXTS, 4, collate_fn=packing))["samples"] == 12
    assert sizes == [4] * 3


def test_a_stream_passes_over_a_batch_with_no_samples_and_may_be_one_of_none():
    class UserLoader(DataLoader):
        def __iter__(self):
            return super().__iter__()

    run = tiny.trainer()
    run.fit(UserLoader(dropping(by_content).dataset, 4, collate_fn=by_content), epochs=1)
    torch.testing.assert_close(tiny.weights(run.model), trained_by_hand())
    assert tiny.trainer(objective=lambda model, batch: model.weight.sum()).evaluate([None] * 3)["samples"] == 3


def test_a_set_of_which_nothing_is_left_is_refused():
    with pytest.raises(DataError, match="dropped every sample"):
        tiny.trainer().evaluate(tiny.loader(collate_fn=lambda samples: None))


class Augmented(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.rand(()), 0


def draws(run):
    """One from the data set, and one from the forward pass."""
    loader = DataLoader(Augmented(), 2)
    return run.predict(loader, lambda model, batch: batch[0])[0].item(), run.predict(
        loader, lambda *_: torch.rand(())
    ).item()


def test_each_prediction_draws_afresh_and_a_script_repeats_them():
    first, second = ([draws(run) for _ in range(3)] for run in (tiny.trainer(), tiny.trainer()))
    assert first == second
    assert len({value for pair in first for value in pair}) == 6
    run = tiny.trainer()
    assert run.evaluate(DataLoader(tiny.Noisy(8), 4)) == run.evaluate(DataLoader(tiny.Noisy(8), 4))


def test_a_prediction_draws_the_same_after_a_resume():
    class Predicting(callbacks.Callback):
        def __init__(self):
            self.seen = []

        def on_start(self, trainer):
            draws(trainer)

        def on_batch(self, trainer):
            self.seen += draws(trainer)

        on_step = on_end = on_batch

    def script(folder, step=None):
        run = tiny.trainer(run_dir=folder, checkpoint_every=1, callbacks=[predicting := Predicting(), At(step)])
        run.fit(tiny.loader(), epochs=1)
        return [*predicting.seen, *draws(run)]

    whole = script("whole")
    assert len(set(whole)) == len(whole) == 16
    with pytest.raises(Crashed):
        script("run", 2)
    assert script("run") == whole
    assert script("run")[-2:] == whole[-2:]
