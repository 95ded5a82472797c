"""A hyperparameter search with Optuna, which prunes trials that fall behind. It needs `pip install optuna`.

    python examples/optuna_study.py runs/study

Trials are short, so they save no checkpoints. The study is a file, so the same command runs the trials that remain.
"""

import sys
from functools import partial
from pathlib import Path

import optuna
import torch
from optuna.trial import TrialState
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import treadle


def make_spirals(count):
    labels = torch.arange(count) % 3
    radius = torch.rand(count)
    angle = 6 * radius + labels * 2 * torch.pi / 3 + 0.3 * torch.randn(count)
    return TensorDataset(4 * torch.view_as_real(torch.polar(radius, angle)), labels)


def run_trial(trial, folder, train, val, epochs):
    treadle.seed(0)  # trials differ by their settings alone
    width = trial.suggest_int("width", 8, 128, log=True)
    lr = trial.suggest_float("lr", 1e-4, 1.0, log=True)
    model = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3))
    trainer = treadle.Trainer(
        model,
        torch.optim.Adam(model.parameters(), lr),
        loss=nn.functional.cross_entropy,
        run_dir=folder / f"trial-{trial.number}",
        checkpoint_every=None,
        monitor=False,  # no best weights either
        settings=trial.params,
        quiet=True,
    )
    for row in trainer.fit_epochs(train, val, epochs=epochs):
        trial.report(row["val/loss"], row["epoch"])
        if trial.should_prune():
            trainer.stop("pruned")
    if trainer.epoch < epochs:
        raise optuna.TrialPruned
    return trainer.history[-1]["val/loss"]


def main(run_dir, trials=20, epochs=10):
    treadle.seed(0)
    train_set, val_set = random_split(make_spirals(1000), [0.8, 0.2])
    train = DataLoader(train_set, 50, shuffle=True)
    val = DataLoader(val_set, 200)

    folder = Path(run_dir)
    folder.mkdir(parents=True, exist_ok=True)
    study = optuna.create_study(
        study_name="spirals",
        storage=f"sqlite:///{folder / 'study.db'}",
        load_if_exists=True,
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    # A sampler's state is not stored. With its first seed, a resumed study would repeat its first trials.
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))
    done = study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])
    study.optimize(
        partial(run_trial, folder=folder, train=train, val=val, epochs=epochs),
        n_trials=trials - len(done),
        catch=treadle.errors.NonFiniteError,  # a trial that diverges does not end the study
    )
    print(f"The best validation loss is {study.best_value:.3f}, with {study.best_params}.")
    return study


if __name__ == "__main__":
    main(*sys.argv[1:2] or ["runs/study"])
