"""A tiny diffusion model that draws samples from the live EMA of its weights while it trains.

    python examples/diffusion.py runs/diffusion

It learns to draw rings on 16 by 16 pixels. Each epoch's samples are a picture in the run's report and in TensorBoard.
"""

import math
import sys
from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import treadle

SIZE = 16


def make_rings(count):
    """Return images of shape (count, SIZE, SIZE), with values from -1 to 1."""
    x, y, radius = torch.rand(3, count, 1, 1)
    pixels = torch.arange(SIZE)
    distance = torch.hypot(pixels - (5.5 + 4 * x), pixels[:, None] - (5.5 + 4 * y))
    return 2 * torch.exp(-((distance - (3 + 2 * radius)) ** 2)) - 1


class Denoiser(nn.Module):
    """Predicts the clean images from noisy ones. The noise level is an angle, from 0 (none) to pi / 2 (pure noise)."""

    def __init__(self, width=256):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(SIZE**2 + 1, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, SIZE**2)
        )

    def forward(self, noisy, angle):
        return self.layers(torch.cat([noisy.flatten(1), angle.view(-1, 1)], 1)).view_as(noisy)


def objective(model, images):
    angle = torch.rand(len(images), 1, 1, device=images.device) * math.pi / 2
    noisy = angle.cos() * images + angle.sin() * torch.randn_like(images)
    return mse_loss(model(noisy, angle), images)


@torch.no_grad()
def sample(model, noise, steps=20):
    """Turn noise into images, by DDIM."""
    images = noise
    for angle, next_angle in pairwise(torch.linspace(math.pi / 2, 0, steps + 1, device=noise.device)):
        clean = model(images, angle.expand(len(images))).clamp(-1, 1)
        noise = (images - angle.cos() * clean) / angle.sin()
        images = next_angle.cos() * clean + next_angle.sin() * noise
    return images


class ShowSamples(treadle.callbacks.Callback):
    def __init__(self):
        self.noise = torch.randn(8, SIZE, SIZE)  # the same in every epoch, so that the pictures can be compared

    def on_eval(self, trainer, scores):
        with trainer.averaged():
            images = sample(trainer.model, self.noise.to(trainer.device))
        trainer.add_picture("samples", (127.5 * (torch.hstack(list(images)) + 1)).byte())


def main(run_dir, epochs=20, images=12_800):
    treadle.seed(0)
    trainer = treadle.Trainer(
        Denoiser(),
        lambda model: torch.optim.AdamW(model.parameters(), 2e-3),
        objective=objective,
        ema=0.99,
        monitor="val_ema/loss",
        callbacks=[ShowSamples()],
        run_dir=run_dir,
    )
    trainer.fit(DataLoader(make_rings(images), 128, shuffle=True), DataLoader(make_rings(256), 256), epochs=epochs)
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:2] or ["runs/diffusion"])
