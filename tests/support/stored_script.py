"""The script that wrote the run in `stored/script`."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle import callbacks, metrics, schedules


def build(folder):
    """Return the trainer and its two loaders.

    The run has every kind of state that a checkpoint holds, and draws nothing from torch's generators.
    """
    x = torch.arange(88.0).view(22, 4).mul(0.7).sin()
    data = TensorDataset(x, x[:, :3].argmax(1))
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
    for parameter in model.parameters():
        parameter.data = torch.arange(1.0, parameter.numel() + 1).cos().view_as(parameter)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    trainer = treadle.Trainer(
        model,
        optimizer,
        loss=nn.CrossEntropyLoss(),
        metrics={"f1": metrics.F1(3), "auroc": metrics.AUROC()},
        schedule=[
            schedules.warmup(steps=3),
            schedules.plateau(patience=1, min_delta=9, factor=0.5),
            schedules.per_epoch(torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])),
        ],
        callbacks=[callbacks.EarlyStop(patience=4, min_delta=9), callbacks.KeepWeights(every=2)],
        ema=0.9,
        device="cpu",
        run_dir=folder,
    )
    return trainer, (DataLoader(data, 6, shuffle=True), DataLoader(data, 8))
