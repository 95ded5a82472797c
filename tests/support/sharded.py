"""A tiny job for FSDP: uneven and empty shards, a tied weight, a buffer that is not saved, an EMA and clipping."""

import os

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from support import tiny


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.linear = nn.Linear(8, 8)

    def forward(self, hidden):
        return hidden + self.linear(self.norm(hidden)).tanh()


class Network(nn.Module):
    def __init__(self, *, recomputes=False):
        super().__init__()
        self.recomputes = recomputes
        self.embedding = nn.Embedding(5, 8)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.gain = nn.Linear(8, 1)
        self.head = nn.Linear(8, 5)
        self.head.weight = self.embedding.weight
        self.register_buffer("positions", torch.linspace(0, 1, 8), persistent=False)

    def reset_parameters(self):
        self.positions.copy_(torch.linspace(0, 1, 8))

    def forward(self, tokens):
        hidden = self.embedding(tokens) + self.positions
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False) if self.recomputes else block(hidden)
        return self.head(hidden * self.gain(hidden).sigmoid())


def loader(count=36, batch_size=12):
    tokens = torch.randint(5, (count,), generator=torch.Generator().manual_seed(count))
    return DataLoader(TensorDataset(tokens, (tokens + 1) % 5), batch_size)


def fit(folder, *, steps=6, validate=True, from_checkpoint=None, frozen=None, recomputes=None, per_node=0, **options):
    """`recomputes` is the kind of activation checkpointing: "function" or "wrapper"."""
    if per_node:
        os.environ["LOCAL_WORLD_SIZE"] = str(per_node)
    with torch.device("meta"):
        model = Network(recomputes=recomputes == "function")
    if recomputes == "wrapper":
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    if frozen:
        model.get_submodule(frozen).requires_grad_(False)
    defaults = {"parallel": "fsdp", "ema": 0.9, "clip": 0.5, "checkpoint_every": 1, "seed": 0}
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=0.01)  # a large eps lets a gradient's scale show
    trainer = tiny.trainer(model, optimizer, run_dir=folder, init="reset_parameters", **defaults | options)
    trainer.fit(loader(), loader(5, 4) if validate else None, steps=steps, from_checkpoint=from_checkpoint)
    return trainer


def whole_weights(model):
    """Every rank must call this. It takes a model, or tensors by name."""
    tensors = model.state_dict() if isinstance(model, nn.Module) else model
    return {
        name: (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu().clone()
        for name, tensor in tensors.items()
    }
