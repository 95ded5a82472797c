"""The example scripts train: the GAN and the language model."""

import runpy
from pathlib import Path

import pytest
import torch
from support import tiny
from support.paths import EXAMPLES

pytestmark = pytest.mark.slow


def test_the_gan_learns_its_ring():
    history = runpy.run_path(str(EXAMPLES / "gan.py"))["main"]("run")
    assert history[-1]["train/off_ring"] < 0.25 < tiny.logged(key="off_ring")[0]


def save_a_small_gpt2(folder, text):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator([text], special_tokens=["<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=256, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder)


def test_the_language_model_learns_its_text(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # or each later fork would print a warning
    example = runpy.run_path(str(EXAMPLES / "language_model.py"))
    text = "\n\n".join(f"Loom {n} weaves {'blue ' * (n % 3)}wool." for n in range(80))
    Path("text").write_text(text)
    save_a_small_gpt2(example["MODEL"], text)  # a folder of that name comes before the hub's model
    before, after = example["main"]("text", "run", epochs=1)
    assert after < before / 2
