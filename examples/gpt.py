"""A small GPT on a token file: one run at a constant learning rate, and a branch that cools down from it.

    python examples/gpt.py runs/gpt [book.txt]

Tokens are the text's bytes, by default of Python's help topics. A run pauses after ten minutes; run it again to go on.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

import treadle

VOCABULARY = 256
CONTEXT = 32


class TokenWindows(Dataset):
    def __init__(self, tokens):
        self.tokens = tokens

    def __len__(self):
        return (len(self.tokens) - 1) // CONTEXT

    def __getitem__(self, index):
        window = torch.tensor(self.tokens[index * CONTEXT :][: CONTEXT + 1], dtype=torch.int64)
        return window[:-1], window[1:]


class GPT(nn.Module):
    def __init__(self, width=64, depth=2):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, width))
        block = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, depth, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        features = self.blocks(self.embedding(tokens) + self.positions, mask, is_causal=True)
        return self.head(features).transpose(1, 2)  # (batch, vocabulary, position), as cross_entropy takes it


def make_trainer(run_dir, steps, decay_steps):
    return treadle.Trainer(
        GPT(),
        lambda model: torch.optim.AdamW(model.parameters(), 0.01),
        loss=cross_entropy,
        schedule=treadle.schedules.warmup_stable_decay(warmup_steps=steps // 10, decay_steps=decay_steps),
        clip=1.0,
        run_dir=run_dir,
        pin_every=steps // 4,  # these checkpoints stay, to branch from
    )


def main(run_dir, text_file=None, steps=400, max_time="10min"):
    treadle.seed(0)
    folder = Path(run_dir)
    folder.mkdir(parents=True, exist_ok=True)
    text = Path(text_file).read_bytes() if text_file else "".join(topics.values()).encode()
    np.frombuffer(text, np.uint8).astype(np.uint16).tofile(folder / "tokens.new")
    tokens = np.memmap((folder / "tokens.new").replace(folder / "tokens.bin"), np.uint16, mode="r")
    cut = len(tokens) * 49 // 50
    train = DataLoader(TokenWindows(tokens[:cut]), 16, shuffle=True)
    val = DataLoader(TokenWindows(tokens[cut:]), 64)

    stable = make_trainer(folder / "stable", steps, decay_steps=0)
    stable.fit(train, val, steps=steps, max_time=max_time)
    if not stable.finished:
        return None

    # Train the last quarter again, with a falling learning rate. A branch's length counts from its parent's start.
    start = 3 * (steps // 4)
    checkpoint = folder / "stable" / "checkpoints" / f"step-{start:010}"
    cooled = make_trainer(folder / "cooled", steps, decay_steps=steps - start)
    cooled.fit(train, val, steps=steps, from_checkpoint=checkpoint, max_time=max_time)
    if not cooled.finished:
        return None
    losses = stable.history[-1]["val/loss"], cooled.history[-1]["val/loss"]
    cooled.print(f"Validation loss: {losses[0]:.3f} at a constant learning rate, {losses[1]:.3f} with the cool-down.")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:3] or ["runs/gpt"])
