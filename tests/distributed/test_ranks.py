"""Distributed training in real processes on loopback. Three, since with two the order of a sum cannot show."""

import math
import os
import signal
import warnings
from functools import partial

import pytest
import torch
from support import tiny
from support.processes import on_ranks, results_on
from support.tiny import At, noisy_run, result
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle import Result, metrics
from treadle.errors import NonFiniteError, PeerError, SettingError, TreadleWarning

BOTH = pytest.mark.parametrize("parallel", ["ddp", "fsdp"])


def blocks():
    treadle.seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(a, b), nn.Tanh()) for a, b in [(4, 7), (7, 5)]), nn.Linear(5, 3))


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().flatten().clone()


def two_terms(model, batch):
    output = model(batch[0])
    mask = batch[1] == 1
    terms = {"some": (output[:, 0].square() * mask).sum() / mask.sum(), "all": cross_entropy(output, batch[1])}
    return Result(terms, weight={"some": mask.sum()})


def coupled(model, batch):
    rows = treadle.gather(model(batch[0]))
    labels = treadle.gather(batch[1])
    return ((rows @ rows.T).log_softmax(1) * (labels[:, None] == labels)).mean()


def _after_uneven_batches(parallel):
    """Batches of 7, 7 and 2: the last leaves a rank with no sample."""
    cases = {
        "plain": {"clip": 0.1},
        "class weights": {"loss": nn.CrossEntropyLoss(torch.tensor([0.1, 1.0, 7.0]), ignore_index=0)},
        "sum": {"loss": nn.CrossEntropyLoss(reduction="sum")},
        "micro-batches": {"loss": nn.CrossEntropyLoss(ignore_index=1), "micro_batch": 2},
        "terms": {"objective": two_terms},
        "terms in micro-batches": {"objective": two_terms, "micro_batch": 2},
        "coupled": {"objective": coupled},
    }
    results = {}
    for name, options in cases.items():
        model = blocks()
        run = tiny.trainer(model, tiny.sgd(model), run_dir=None, parallel=parallel, **options)
        history = run.fit(tiny.loader(16, 7), tiny.loader(), epochs=1)
        results[name] = torch.cat([*map(whole, model.parameters()), torch.tensor(list(history[0].values()))])
    return results


@pytest.mark.slow
@pytest.mark.parametrize(("count", "parallel"), [(3, "ddp"), (3, "fsdp"), (2, "ddp")])
def test_an_update_is_that_of_one_process(count, parallel):
    expected = _after_uneven_batches(parallel)
    for results in results_on(count, _after_uneven_batches, parallel):
        assert {
            name for name in expected if not torch.allclose(results[name], expected[name], rtol=0, atol=1e-6)
        } == set()


def _scores_and_predictions(parallel):
    import torchmetrics

    kinds = {
        "f1": metrics.F1(3),
        "auroc": metrics.AUROC(),
        "order": lambda output, target: output[:, 0].cumsum(0).mean(),
    }
    kinds["theirs"] = torchmetrics.Accuracy("multiclass", num_classes=3)
    run = tiny.trainer(blocks(), metrics=kinds, parallel=parallel)
    loaders = [tiny.loader(count, 4) for count in (1, 2, 21, 101)]
    return [(repr(run.evaluate(loader)), run.predict(loader).tolist()) for loader in loaders]


@pytest.mark.slow
@pytest.mark.parametrize(("count", "parallel"), [(2, "ddp"), (3, "ddp"), (3, "fsdp")])
def test_each_sample_is_scored_once_and_in_order(count, parallel):
    expected = _scores_and_predictions(parallel)
    assert [len(predictions) for _, predictions in expected] == [1, 2, 21, 101]
    assert all(f"'samples': {len(predictions)}}}" in scores for scores, predictions in expected)
    assert results_on(count, _scores_and_predictions, parallel) == [expected] * count


LARGER = {"samples": 34, "batch_size": 9}


@pytest.mark.slow
@BOTH
def test_a_killed_job_resumes_on_the_same_bytes(parallel):
    options = {"parallel": parallel, "dataset": tiny.Noisy, **LARGER}
    histories = results_on(3, noisy_run, "whole", checkpoint_every="1h", **options)
    assert repr(histories[0]) == repr(histories[1]) == repr(histories[2])
    for step, hook, rank, workers in [(3, "on_step", 1, 0), (8, "on_eval", 0, 1), (10, "on_gradients", 2, 0)]:
        at = At(step, signal.SIGKILL, hook, rank)
        codes, errors = on_ranks(3, noisy_run, "run", at=at, workers=workers, **options)
        assert codes == [-9 if index == rank else 1 for index in range(3)]
        assert all(isinstance(error, PeerError) and "killed" in str(error) for error in errors if error)
    results_on(3, noisy_run, "run", **options)
    assert tiny.record()["attempts"][-1]["from_step"] >= 9
    assert result("run") == result("whole")


def _wide_run(folder, at=None):
    treadle.seed(0)
    model = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 600), nn.Linear(600, 3))
    tiny.trainer(model, run_dir=folder, clip=1, callbacks=[at or At()]).fit(tiny.loader(24, 6), epochs=1)


@pytest.mark.slow
def test_a_model_of_several_buckets_resumes_exactly():
    results_on(3, _wide_run, "whole")
    assert on_ranks(3, _wide_run, "run", At(2, signal.SIGTERM))[0] == [143] * 3
    results_on(3, _wide_run, "run")
    assert result("run") == result("whole")


def _recorded_run(folder, parallel="ddp", at=None):
    seen = {}

    def objective(model, batch):
        inputs = treadle.gather(batch[0])
        if model.training:
            seen[run.step] = inputs.tolist()
        output = model(batch[0])
        return Result(cross_entropy(output, batch[1]), output, batch[1])

    run = tiny.trainer(
        blocks(),
        lambda model: torch.optim.Adam(model.parameters(), 0.01),
        objective=objective,
        metrics={"accuracy": metrics.Accuracy(), "auroc": metrics.AUROC()},
        ema=0.5,
        run_dir=folder,
        parallel=parallel,
    )
    with warnings.catch_warnings(action="ignore", category=TreadleWarning):
        for _ in run.fit_steps(DataLoader(tiny.Noisy(22), 6, shuffle=True), tiny.loader(), epochs=3):
            if run.step == at:
                break
    is_sharded = all(hasattr(state["exp_avg"], "to_local") for state in run.optimizer.state.values())
    assert is_sharded == (parallel == "fsdp")
    return seen, run.history, torch.cat(list(map(whole, run.model.parameters())))


@pytest.mark.slow
def test_a_run_moves_between_numbers_of_processes_and_in_and_out_of_fsdp():
    expected = _recorded_run("whole")
    seen = _recorded_run("run", at=2)[0]
    seen |= results_on(3, _recorded_run, "run", "fsdp", 5)[0][0]
    seen |= results_on(2, _recorded_run, "run", "ddp", 7)[1][0]
    seen |= results_on(3, _recorded_run, "run", "fsdp", 10)[2][0]
    rest, history, weights = _recorded_run("run")
    assert seen | rest == expected[0]
    assert history == [pytest.approx(row, abs=1e-5) for row in expected[1]]
    assert torch.allclose(weights, expected[2], atol=1e-5)
    assert "processes: 1 -> 3" in [entry["change"] for entry in tiny.record()["changes"]]


def _stop(trainer):
    trainer.stop("rank 1 has had enough")


def test_a_stop_on_one_rank_stops_all_at_one_step():
    histories = results_on(3, noisy_run, "run", at=At(6, _stop, rank=1), **LARGER)
    assert [history[-1]["step"] for history in histories] == [6] * 3
    assert tiny.record()["reason"] == "rank 1 has had enough"


def _signal_own_group(number, trainer):
    os.killpg(0, number)


@pytest.mark.slow
def test_a_signal_to_one_rank_or_to_all_saves_at_one_step():
    options = {"checkpoint_every": "1h", "workers": 1, **LARGER}
    results_on(3, noisy_run, "whole", checkpoint_every="1h", **LARGER)
    for step, number, rank in [(2, signal.SIGUSR1, 2), (5, signal.SIGTERM, 1), (7, signal.SIGTERM, None)]:
        at = At(step, partial(_signal_own_group, number), rank=rank)
        assert on_ranks(3, noisy_run, "run", at=at, **options)[0] == [128 + number] * 3
        assert tiny.checkpoints("run")[-1].name == f"step-{step:010d}"
    results_on(3, noisy_run, "run", **LARGER)
    assert result("run") == result("whole")


def _raise(trainer):
    raise ValueError("a bad label")


@pytest.mark.slow
def test_a_rank_that_raises_ends_the_others_with_its_cause():
    codes, errors = on_ranks(3, noisy_run, "run", at=At(3, _raise, rank=2), **LARGER)
    cause = "Rank 2 failed with ValueError: a bad label"
    assert (codes, str(errors[0])) == ([1, 1, 1], cause)
    assert isinstance(errors[1], PeerError)
    assert cause in tiny.record()["reason"]


def _with_a_nan():
    data = tiny.points(24)
    data.tensors[0][11] = math.nan
    tiny.trainer(checkpoint_every=1).fit(DataLoader(data, 6), epochs=1)


@pytest.mark.slow
def test_a_nan_on_one_rank_stops_all_and_names_the_whole_batch():
    for error in on_ranks(3, _with_a_nan)[1]:
        assert isinstance(error, NonFiniteError)
        assert "step 2 the loss is nan. Its samples: 6, 7, 8, 9, 10, 11." in str(error)
    assert tiny.checkpoints("run")[-1].name == "step-0000000001"


def _loud(seed=0):
    import contextlib
    import io

    torch.manual_seed(int(os.environ["RANK"]))
    model = nn.ModuleDict({"used": nn.Linear(4, 3), "unused": nn.Linear(1, 1)})
    out = io.StringIO()
    objective = lambda model, batch: cross_entropy(model["used"](batch[0]), batch[1])  # noqa: E731
    with contextlib.redirect_stdout(out):
        run = tiny.trainer(model, objective=objective, quiet=False, seed=seed)
        run.fit(tiny.loader(), tiny.loader(), epochs=1)
    run.load("best")
    return out.getvalue(), torch.cat(list(map(whole, model.parameters()))).tolist()


@pytest.mark.slow
def test_only_rank_0_prints_all_share_its_model_and_all_hear_a_refusal(capfd):
    outs, weights = zip(*results_on(3, _loud), strict=True)
    assert ["in 3 processes" in outs[0], *outs[1:]] == [True, "", ""]
    assert weights[0] == weights[1] == weights[2]
    assert capfd.readouterr().err == ""
    assert [type(error) for error in on_ranks(3, _loud, seed=1)[1]] == [SettingError] * 3


def _batchnorm_scores():
    with pytest.raises(SettingError, match="CUDA only"):
        tiny.trainer(tiny.network(), sync_batchnorm=True)
    run = tiny.trainer(tiny.network())
    return run.fit(tiny.loader(18, 9), tiny.loader(), epochs=1)[0]["val/loss"]


@pytest.mark.slow
def test_validation_uses_the_statistics_that_are_saved():
    run = tiny.trainer(tiny.network())
    expected = results_on(3, _batchnorm_scores)
    run.load("best")
    assert [run.evaluate(tiny.loader())["loss"]] * 3 == expected


def test_gather_refuses_micro_batches():
    with pytest.raises(SettingError, match="Remove micro_batch"):
        tiny.trainer(objective=coupled, micro_batch=2).fit(tiny.loader(), epochs=1)


def _in_fp16(parallel):
    data = TensorDataset(tiny.points(12).tensors[0], torch.arange(12) % 3)
    steep = lambda output, target: 20 * cross_entropy(output, target)  # noqa: E731
    run = tiny.trainer(blocks(), loss=steep, clip=1, precision="fp16", parallel=parallel, ema=0.5)
    run.fit(DataLoader(data, 6), epochs=4)
    return torch.cat(list(map(whole, run.model.parameters()))).tolist()


@pytest.mark.slow
@BOTH
def test_all_ranks_skip_an_fp16_overflow_together(parallel):
    weights = results_on(3, _in_fp16, parallel)
    assert weights[0] == weights[1] == weights[2]
    assert all(map(math.isfinite, weights[0]))
    assert set(tiny.logged(key="skipped")) == {True, False}


def _routed(parallel):
    """Rank 0's samples go to one head, and those of the others to another, which has a term of its own."""

    def objective(model, batch):
        terms = {}
        weights = {}
        for name, chosen in (("a", batch[1] == 0), ("b", batch[1] == 1)):
            if chosen.any():
                terms[name] = model[name](batch[0][chosen]).square().mean()
                weights[name] = chosen.sum()
        return Result(terms, weight=weights)

    treadle.seed(0)
    model = nn.ModuleDict({"a": nn.Linear(4, 3), "b": nn.Linear(4, 3)})
    data = TensorDataset(tiny.points(6).tensors[0], torch.tensor([0, 0, 1, 1, 1, 1]))
    tiny.trainer(model, objective=objective, parallel=parallel, run_dir=None).fit(DataLoader(data, 6), epochs=2)
    return torch.cat(list(map(whole, model.parameters())))


@pytest.mark.slow
def test_ranks_may_use_different_terms_and_parameters_but_not_under_fsdp():
    assert torch.allclose(results_on(3, _routed, "ddp")[1], _routed("ddp"), atol=1e-6)
    assert all("same parameters on every process" in str(error) for error in on_ranks(3, _routed, "fsdp")[1])


def _each_with_its_own():
    rank = int(os.environ["RANK"])
    data = tiny.points(16)
    messages = []
    loaders = [
        DataLoader(torch.utils.data.Subset(data, range(rank, 16, 2)), 4),
        DataLoader(data, 4, sampler=range(rank, 16, 2)),
        DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(rank)),
    ]
    for seed, loader in [(rank, tiny.loader()), *((0, loader) for loader in loaders)]:
        with pytest.raises(treadle.errors.SettingError) as refusal:
            tiny.trainer(seed=seed).fit(loader, epochs=1)
        messages.append(str(refusal.value).partition(" is ")[0])
    return messages


@pytest.mark.slow
def test_ranks_that_differ_in_their_seed_or_their_data_are_refused():
    assert results_on(2, _each_with_its_own) == [["The seed", "The data set", "The order", "The order"]] * 2
