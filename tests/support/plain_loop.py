"""A random job in the plain PyTorch loop that its user would have written, as the oracle for Treadle's numbers."""

import math
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch.utils.data import DataLoader

from support import random_jobs


def train(job, epochs_of_indices):
    """`epochs_of_indices` has each epoch's batches. Only their number is used, and a random order."""
    parts = random_jobs.build_parts(job)
    if job.order != "stream":  # torch's persistent workers miss `set_epoch`, which Treadle's are told
        parts.train = random_jobs.loader_for(replace(job, persistent=False), parts.dataset)
    model = parts.model
    optimizer = parts.optimizer
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) if job.schedule.startswith("per_") else None
    loop = SimpleNamespace(model=model, optimizer=optimizer, step=0, epoch=0)
    total = sum(map(len, epochs_of_indices))
    losses = []
    weights_by_step = []
    for epoch, batches in enumerate(epochs_of_indices):
        loader = parts.train
        if job.order in random_jobs.RANDOM_ORDERS:
            loader = DataLoader(parts.dataset, batch_sampler=batches, collate_fn=random_jobs.padded)
        for part in (*parts.sets, loader.sampler, loader.batch_sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        for batch in loader:
            losses.append(_update(job, parts, batch, _factor(job, loop.step, epoch, total)))
            weights_by_step.append({name: value.detach().clone() for name, value in model.named_parameters()})
            loop.step += 1
            if job.schedule == "per_step":
                scheduler.step()
            if job.schedule == "per_epoch" and loop.step == sum(map(len, epochs_of_indices[: epoch + 1])):
                scheduler.step()
            parts.changer.on_step(loop)
        loop.epoch += 1
        parts.changer.on_eval(loop, {})
    return SimpleNamespace(parts=parts, losses=losses, weights_by_step=weights_by_step, val_loss=_val_loss(parts))


def _update(job, parts, batch, factor):
    groups = parts.optimizer.param_groups
    parts.model.zero_grad()
    parts.optimizer.zero_grad()
    loss = parts.objective(parts.model, batch).loss
    loss.backward()
    if job.clip:
        torch.nn.utils.clip_grad_norm_([parameter for group in groups for parameter in group["params"]], job.clip)
    rates = [group["lr"] for group in groups]
    for group in groups:
        group["lr"] *= factor
    parts.optimizer.step()
    for group, learning_rate in zip(groups, rates, strict=True):
        group["lr"] = learning_rate
    return loss.item()


def _factor(job, step, epoch, total):
    return {
        "cosine": (1 + math.cos(math.pi * step / total)) / 2,
        "warmup": min(1, (step + 1) / 3),
        "milestones": 0.5 if epoch else 1,
    }.get(job.schedule, 1)


@torch.no_grad()
def _val_loss(parts):
    parts.model.eval()
    batch = random_jobs.padded([parts.val.dataset[index] for index in range(len(parts.val.dataset))])
    return parts.objective(parts.model, batch).loss.item()
