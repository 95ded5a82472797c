"""Fine-tune a Hugging Face language model on the paragraphs of a text file. It needs `pip install transformers`.

python examples/language_model.py notes.txt runs/notes
torchrun --nproc-per-node 2 examples/language_model.py notes.txt runs/notes
"""

import math
import sys
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle

MODEL = "distilbert/distilgpt2"


def objective(model, batch):
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    # The loss is a mean over the predicted tokens. Saying so makes micro-batches and processes add up exactly.
    return treadle.Result(model(**batch, labels=labels, use_cache=False).loss, weight=(labels[:, 1:] != -100).sum())


def main(text_file, run_dir, epochs=2):
    treadle.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = [text.strip() for text in Path(text_file).read_text("utf-8").split("\n\n") if text.strip()]
    collate = partial(tokenizer, padding=True, truncation=True, max_length=128, return_tensors="pt")
    train_set, val_set = random_split(paragraphs, [0.8, 0.2])
    train = DataLoader(train_set, 8, shuffle=True, collate_fn=collate)
    val = DataLoader(val_set, 8, collate_fn=collate)

    trainer = treadle.Trainer(
        model,
        lambda model: torch.optim.AdamW(model.parameters(), 1e-4),
        objective=objective,
        schedule=treadle.schedules.polynomial(1),
        micro_batch=4,
        clip=1.0,
        parallel="fsdp",  # with one process this changes nothing
        run_dir=run_dir,
    )
    before = math.exp(trainer.evaluate(val)["loss"])
    trainer.fit(train, val, epochs=epochs)
    trainer.load("best")
    after = math.exp(trainer.evaluate(val)["loss"])
    trainer.print(f"Perplexity on held-out paragraphs: {before:.1f} before, {after:.1f} after.")
    return before, after


if __name__ == "__main__":
    main(*sys.argv[1:3])
