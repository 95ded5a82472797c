"""Three loops as people write them by hand. Each is the oracle for its port, which uses only what the manual offers."""

import copy
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from PIL import Image
from support.processes import results_on
from support.tiny import same, trainer, weights
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import treadle
from treadle import callbacks, metrics, schedules


def split(count, *tensors):
    return TensorDataset(*(tensor[:count] for tensor in tensors)), TensorDataset(
        *(tensor[count:] for tensor in tensors)
    )


def convolutions(channels):
    return nn.Sequential(nn.Conv2d(channels, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, channels, 1))


def column(history, name):
    return [row[name] for row in history]


def classifier():
    torch.manual_seed(0)
    x = torch.randn(96, 8)
    train, val = split(64, x, (x[:, :3] + torch.randn(96, 3)).argmax(1))
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))  # smooth, so rounding cannot flip a unit
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
    return model, optimizer, ReduceLROnPlateau(optimizer, factor=0.5, patience=1), train, val


def distributed_by_hand(dtype):
    model, optimizer, scheduler, train, val = classifier()
    wrapped = DistributedDataParallel(model)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    autocast = torch.autocast("cpu", dtype, enabled=dtype is not None)
    train, val = (DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)) for data in (train, val))
    rates = []
    losses = []
    for _ in range(4):
        for index, (x, y) in enumerate(train):
            accumulating = index % 2 == 0
            with wrapped.no_sync() if accumulating else nullcontext():
                with autocast:
                    loss = cross_entropy(wrapped(x), y) / 2
                scaler.scale(loss).backward()
            if not accumulating:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        with torch.no_grad(), autocast:
            total = sum(cross_entropy(model(x), y, reduction="sum") for x, y in val)
        dist.all_reduce(total)
        rates.append(optimizer.param_groups[0]["lr"])
        losses.append(total.item() / len(val.dataset))
        scheduler.step(losses[-1])
    return weights(model), rates, losses


def distributed_port(precision):
    model, optimizer, scheduler, train, val = classifier()
    options = {"schedule": schedules.per_epoch(scheduler), "micro_batch": 4, "clip": 0.5, "precision": precision}
    run = trainer(model, optimizer, run_dir=precision, **options)
    history = run.fit(DataLoader(train, 4 * 2 * 2), DataLoader(val, 4), epochs=4)  # samples x passes x processes
    return weights(model), column(history, "lr"), column(history, "val/loss")


def distributed_both_ways():
    dist.init_process_group("gloo")
    dtypes = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
    return {name: (distributed_by_hand(dtype), distributed_port(name)) for name, dtype in dtypes.items()}


@pytest.mark.slow
def test_a_distributed_loop_with_mixed_precision_accumulation_and_a_plateau():
    first, second = results_on(2, distributed_both_ways)
    # The samples are dealt to the passes in another order, so the sums are rounded differently.
    for precision, tolerance in {"fp32": 1e-5, "bf16": 2e-2, "fp16": 3e-3}.items():
        (expected, rates, losses), (ported, ported_rates, ported_losses) = first[precision]
        assert ported_rates == rates
        assert rates[-1] < rates[0]
        assert ported_losses == pytest.approx(losses, abs=tolerance)
        torch.testing.assert_close(ported, expected, atol=tolerance, rtol=0)
        assert same(ported, second[precision][1][0])
        assert precision == "fp32" or not same(ported, first["fp32"][1][0])


def pose_estimator():
    torch.manual_seed(0)
    rows, columns = torch.randint(0, 8, (2, 72, 2, 1, 1))
    cells = torch.arange(8.0)
    heatmaps = torch.exp(-((cells[:, None] - rows) ** 2 + (cells - columns) ** 2) / 2)
    visible = (torch.rand(72, 2) > 0.3).float()
    train, val = split(32, heatmaps + 0.5 * torch.randn_like(heatmaps), heatmaps, visible)
    model = convolutions(2)
    return model, torch.optim.Adam(model.parameters(), 0.05), DataLoader(train, 8), DataLoader(val, 12)


def heatmap_loss(output, heatmaps, visible):
    return ((output - heatmaps).square().mean((2, 3)) * visible).sum() / visible.sum()


def count_correct_joints(output, heatmaps, visible):
    predicted = output.flatten(2).argmax(2)
    true = heatmaps.flatten(2).argmax(2)
    return (((predicted // 8 - true // 8).abs() + (predicted % 8 - true % 8).abs() <= 1) * visible).sum()


def heatmaps_by_hand():
    model, optimizer, train, val = pose_estimator()
    losses = []
    pcks = []
    kept = {}
    top = []
    for epoch in range(1, 9):
        model.train()
        for x, *target in train:
            optimizer.zero_grad()
            heatmap_loss(model(x), *target).backward()
            model[1].weight.grad.add_(0.01 * model[1].weight.detach().sign())
            optimizer.step()
        model.eval()
        with torch.no_grad():
            x, heatmaps, visible = val.dataset.tensors
            loss = heatmap_loss(model(x), heatmaps, visible).item()
            pck = count_correct_joints(model(x), heatmaps, visible).item() / visible.sum().item()
        state = copy.deepcopy(model.state_dict())
        if loss < min(losses, default=float("inf")):
            kept["best:val/loss"] = state
        if pck > max(pcks, default=-1):
            kept["best:val/pck"] = state
        if epoch % 3 == 0:
            kept[f"epoch-{epoch}"] = state
        top = sorted([*top, (-pck, epoch, state)])[:3]
        losses.append(loss)
        pcks.append(pck)
    return losses, pcks, {**kept, **{f"epoch-{epoch}": state for _, epoch, state in top}, "last": state}


class PCK(metrics.Summed):
    higher_is_better = True

    def sums(self, output, target):
        return {"found": count_correct_joints(output, *target), "visible": target[1].sum()}

    def score(self, totals):
        return totals["found"] / totals["visible"]


def heatmap_objective(model, batch):
    x, heatmaps, visible = batch
    output = model(x)
    return treadle.Result(heatmap_loss(output, heatmaps, visible), output, (heatmaps, visible), weight=visible.sum())


def test_a_heatmap_loop_with_hidden_joints_sparsity_and_several_kept_weights():
    losses, pcks, kept = heatmaps_by_hand()
    assert not same(kept["best:val/loss"], kept["best:val/pck"])

    model, optimizer, train, val = pose_estimator()
    run = trainer(
        model,
        optimizer,
        objective=heatmap_objective,
        metrics={"pck": PCK()},
        monitor=["val/loss", "val/pck"],
        callbacks=[callbacks.Sparsity(0.01, shares=()), callbacks.KeepWeights(every=3, best=3, monitor="val/pck")],
    )
    history = run.fit(train, val, epochs=8)
    assert column(history, "val/loss") == pytest.approx(losses, rel=1e-5)
    assert column(history, "val/pck") == pytest.approx(pcks)
    for label, state in kept.items():
        run.load(label)
        assert same(model, state), label
    for label in {f"{prefix}-{epoch}" for prefix in ("top", "epoch") for epoch in range(1, 9)} - kept.keys():
        with pytest.raises(treadle.TreadleError, match="no weights called"):
            run.load(label)


def segmenter():
    torch.manual_seed(0)
    masks = torch.randint(0, 3, (22, 8, 8))
    images = one_hot(masks).permute(0, 3, 1, 2) + 0.7 * torch.randn(22, 3, 8, 8)
    masks[torch.rand(22, 8, 8) < 0.2] = 255
    model = convolutions(3)
    groups = [{"params": model[:3].parameters(), "lr": 0.05}, {"params": model[3].parameters(), "lr": 0.5}]
    loss = nn.CrossEntropyLoss(torch.tensor([0.5, 1.0, 2.0]), ignore_index=255)
    return (
        model,
        torch.optim.SGD(groups, momentum=0.9),
        loss,
        *(DataLoader(dataset, 4) for dataset in split(16, images, masks)),
    )


def painted(logits):
    return (255 * one_hot(logits.argmax(0), 3)).to(torch.uint8)


def segmentation_by_hand():
    model, optimizer, criterion, train, val = segmenter()
    bases = [group["lr"] for group in optimizer.param_groups]
    rows = []
    pictures = []
    best = 0
    waited = 0
    for epoch in range(30):
        model.train()
        for index, (x, y) in enumerate(train):
            for group, base in zip(optimizer.param_groups, bases, strict=True):
                group["lr"] = base * (1 - (epoch * len(train) + index) / (30 * len(train))) ** 0.9
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            output = torch.cat([model(x) for x, _ in val])
            masks = val.dataset.tensors[1]
        counts = torch.bincount((3 * masks + output.argmax(1))[masks != 255], minlength=9).view(3, 3)
        miou = (counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())).mean().item()
        rows.append(
            {"lr": optimizer.param_groups[0]["lr"], "val/loss": criterion(output, masks).item(), "val/miou": miou}
        )
        pictures.append(painted(output[0]))
        waited += 1
        if miou > best:
            best = miou
            waited = 0
            best_weights = copy.deepcopy(model.state_dict())
        if waited == 3:
            break
    return rows, pictures, weights(model), best_weights


class Samples(callbacks.Callback):
    def __init__(self, loader):
        self._loader = loader
        self.pictures = []

    def on_eval(self, trainer, scores):
        self.pictures.append(painted(trainer.predict(self._loader)[0]))
        trainer.add_picture("sample", self.pictures[-1])


def test_a_segmentation_loop_with_class_weights_a_poly_schedule_early_stopping_and_pictures():
    rows, pictures, last, best = segmentation_by_hand()

    model, optimizer, criterion, train, val = segmenter()
    samples = Samples(val)
    run = trainer(
        model,
        optimizer,
        loss=criterion,
        metrics={"miou": metrics.IoU(3, ignore_index=255)},
        monitor="val/miou",
        schedule=schedules.polynomial(0.9),
        callbacks=[callbacks.EarlyStop("val/miou", patience=3), samples],
    )
    history = run.fit(train, val, epochs=30)
    assert len(history) == len(rows) < 30
    for name in rows[0]:
        assert column(history, name) == pytest.approx(column(rows, name), rel=1e-5), name
    assert same(model, last)
    run.load("best")
    assert same(model, best)

    assert torch.equal(torch.stack(samples.pictures), torch.stack(pictures))
    files = sorted(Path("run/pictures/sample").iterdir())
    assert [int(file.stem.removeprefix("step-")) for file in files] == column(history, "step")
    with Image.open(files[-1]) as picture:
        assert picture.size == (8, 8)
