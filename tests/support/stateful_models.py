"""Models that keep state outside their parameters."""

import warnings

import torch
from torch import nn

from support import tiny


def quantization_aware_model():
    model = nn.Sequential(tiny.linear(), nn.ReLU(), nn.Linear(3, 3))
    with warnings.catch_warnings(action="ignore"):
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        torch.ao.quantization.prepare_qat(model, inplace=True)
    return model


class Remembering(nn.Linear):
    """It keeps something of every kind between its calls."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("queue", torch.zeros(0, 4))
        self.register_buffer("first", None)
        self.register_buffer("mean", torch.zeros(4), persistent=False)
        self.register_buffer("count", torch.tensor(0))
        self.calls = 0
        self.hidden = None
        self.pool = []
        self.noise = torch.Generator().manual_seed(0)

    def forward(self, x):
        if self.training:
            self.queue = torch.cat([self.queue, x[:1]])
            self.count = self.count + 0.5
            self.first = x[0].clone() if self.first is None else self.first
            self.mean.lerp_(x.mean(0), 0.5)
            self.calls += 1
            self.hidden = x.mean(0) + (0 if self.hidden is None else self.hidden / 2)
            self.pool.append(x[-1].numpy())
            if not hasattr(self, "late"):
                self.register_buffer("late", x[1].clone())
            x = x + 0.1 * torch.randn(4, generator=self.noise)
        self.posterior = torch.distributions.Normal(x, 1)
        if not self.calls:
            return super().forward(x)
        memory = self.queue.mean(0) + self.first + self.mean + self.hidden + self.late + torch.tensor(sum(self.pool))
        return super().forward(x + 0.1 * memory) * (1 + 0.1 * (self.calls + self.count))
