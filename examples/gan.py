"""A small GAN: two optimizers and an update of your own, with Treadle's resume, logs and checkpoints.

    python examples/gan.py runs/gan
    torchrun --nproc-per-node 2 examples/gan.py runs/gan

It learns to draw points on a ring of radius 2.
"""

import sys

import torch
from torch import nn
from torch.nn.functional import normalize, softplus
from torch.utils.data import DataLoader

import treadle

NOISE = 8


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, outputs)
    )


def update(model, real, optimizers):
    generator = model["generator"]
    critic = model["critic"]
    fake = generator(torch.randn(len(real), NOISE, device=real.device))

    critic_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
    critic_loss.backward()
    optimizers["critic"].step()

    generator_loss = softplus(-critic(fake)).mean()
    generator_loss.backward()
    optimizers["generator"].step()

    off_ring = (fake.norm(dim=1) - 2).abs().mean()
    return treadle.Result({"critic": critic_loss, "generator": generator_loss}, logs={"off_ring": off_ring})


def main(run_dir, steps=1500):
    treadle.seed(0)
    ring = 2 * normalize(torch.randn(32_000, 2))
    model = nn.ModuleDict({"generator": network(NOISE, 2), "critic": network(2, 1)})
    optimizers = {name: torch.optim.Adam(part.parameters(), 2e-3, betas=(0.5, 0.99)) for name, part in model.items()}
    trainer = treadle.Trainer(
        model,
        optimizers,
        update=update,
        schedule=treadle.schedules.cosine(),
        monitor={"train/off_ring": "min"},
        run_dir=run_dir,
    )
    history = trainer.fit(DataLoader(ring, 128, shuffle=True), steps=steps)
    trainer.print(f"Generated points lie {history[-1]['train/off_ring']:.2f} off the ring, on average.")
    return history


if __name__ == "__main__":
    main(*sys.argv[1:2] or ["runs/gan"])
