"""The example scripts train: the GAN and the language model."""

import runpy
from pathlib import Path

import pytest
from support import tiny
from support.paths import EXAMPLES

pytestmark = pytest.mark.slow


def test_the_gan_learns_its_ring():
    history = runpy.run_path(str(EXAMPLES / "gan.py"))["main"]("run")
    assert history[-1]["train/off_ring"] < 0.25 < tiny.logged(key="off_ring")[0]


def test_the_language_model_learns_its_text():
    from transformers import AutoConfig

    example = runpy.run_path(str(EXAMPLES / "language_model.py"))
    try:
        AutoConfig.from_pretrained(example["MODEL"])
    except OSError:
        pytest.skip("distilgpt2 cannot be downloaded")
    Path("text").write_text("\n\n".join(f"Loom {n} weaves {'blue ' * (n % 3)}wool." for n in range(20)))
    before, after = example["main"]("text", "run", epochs=1)
    assert after < before / 2
