"""LoRA: train small adapters in a frozen language model. It needs `pip install transformers peft`.

    python examples/lora.py runs/lora

It teaches distilgpt2 the manner of Python's help topics, and leaves the adapters in `runs/lora/adapters`, where
`peft.PeftModel.from_pretrained` finds them.
"""

import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle

CONTEXT = 32


def objective(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


def make_optimizer(model):
    return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], 3e-3)


def main(run_dir, model_name="distilbert/distilgpt2", steps=10):
    treadle.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    adapters = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_name), adapters)

    text = " ".join(topics["specialnames"].split())
    windows = torch.tensor(tokenizer(text, verbose=False)["input_ids"]).unfold(0, CONTEXT, CONTEXT)
    train_set, val_set = random_split(windows, [len(windows) - 8, 8])

    trainer = treadle.Trainer(
        model,
        make_optimizer,
        objective=objective,
        schedule=treadle.schedules.cosine(),
        clip=1.0,
        run_dir=Path(run_dir, "run"),
    )
    history = trainer.fit(
        DataLoader(train_set, 4, shuffle=True),
        DataLoader(val_set, 8),
        steps=steps,
        validate_first=True,  # the first row of the history scores the model as it came
    )
    if trainer.is_main:
        model.save_pretrained(Path(run_dir, "adapters"))
    before, after = math.exp(history[0]["val/loss"]), math.exp(history[-1]["val/loss"])
    trainer.print(f"Perplexity on held-out text: {before:.1f} before, {after:.1f} after.")
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:3] or ["runs/lora"])
