"""The examples for research train at a tiny size: the GPT, LoRA, diffusion and the Optuna study."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import tiny
from support.paths import EXAMPLES

import treadle

pytestmark = pytest.mark.slow


def load_example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_the_gpts_cool_down_lowers_the_loss_after_a_pause():
    # Random letters cannot be learned, so what is left above their entropy is the noise that a cool-down removes.
    Path("text").write_bytes(np.random.default_rng(0).choice(np.frombuffer(b"abcdefgh", np.uint8), 50_000).tobytes())
    main = load_example("gpt")["main"]
    assert main("gpt", "text", steps=32, max_time="0.001s") is None
    assert tiny.record("gpt/stable")["status"] == "paused"
    assert not Path("gpt/cooled").exists()

    stable_loss, cooled_loss = main("gpt", "text", steps=32)
    assert np.log(8) < cooled_loss < stable_loss < np.log(8) + 0.1
    assert tiny.logged("gpt/cooled")[:24] == tiny.logged("gpt/stable")[:24]
    assert tiny.logged("gpt/stable", "lr")[24:] == [0.01] * 8
    assert tiny.logged("gpt/cooled", "lr")[24:] == pytest.approx(np.linspace(0.01, 0, 9)[:-1])


def test_the_gpt_does_not_see_later_tokens():
    model = load_example("gpt")["GPT"]()
    tokens = torch.arange(32)[None]
    logits = model(tokens)
    other_logits = model(tokens.masked_fill(tokens >= 20, 0))
    assert torch.equal(logits[..., :20], other_logits[..., :20])
    assert not torch.equal(logits[..., 20], other_logits[..., 20])


def test_lora_changes_only_its_adapters():
    from peft import PeftModel
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    treadle.seed(0)
    config = GPT2Config(vocab_size=384, n_positions=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    base = GPT2LMHeadModel(config)
    base.save_pretrained("base")
    ByT5Tokenizer().save_pretrained("base")  # its tokens are bytes, so it needs no download
    base_weights = tiny.weights(base)

    trainer = load_example("lora")["main"]("lora", "base")
    assert trainer.history[-1]["val/loss"] < trainer.history[0]["val/loss"]
    adapters = {name: param for name, param in trainer.model.named_parameters() if "lora_B" in name}
    assert adapters
    assert all(param.any() for param in adapters.values())  # they begin as zeros
    assert tiny.same(PeftModel.from_pretrained(base, "lora/adapters"), trainer.model.cpu())
    assert tiny.same(trainer.model.unload(), base_weights)


def test_the_diffusions_pictures_are_samples_of_the_ema():
    example = load_example("diffusion")
    trainer = example["main"]("run", epochs=2, images=1280)
    assert trainer.history[-1]["val_ema/loss"] < trainer.history[0]["val_ema/loss"]
    pictures = sorted(Path("run").glob("pictures/samples/*"))
    assert len(pictures) == 2

    picture = np.array(Image.open(pictures[-1]).convert("L"))
    treadle.seed(0)
    example["Denoiser"]()  # the script draws its weights before its noise
    noise = example["ShowSamples"]().noise

    def distance_from_picture():
        images = example["sample"](trainer.model, noise.to(trainer.device)).cpu()
        return np.abs(np.hstack(127.5 * (images.numpy() + 1)) - picture).mean()

    last_distance = distance_from_picture()
    trainer.load("ema")
    assert distance_from_picture() < last_distance / 3  # the picture is a JPEG, so it is not exact


def test_the_study_prunes_trials_saves_no_tensors_and_goes_on():
    main = load_example("optuna_study")["main"]
    first_trials = main("study", trials=2, epochs=3).trials
    trials = main("study", trials=5, epochs=3).trials
    assert trials[:2] == first_trials
    assert len({trial.params["lr"] for trial in trials}) == 5
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    for trial in trials:
        record = tiny.record(f"study/trial-{trial.number}")
        assert record["status"] == {"COMPLETE": "finished", "PRUNED": "stopped"}[trial.state.name]
        assert record["step"] == 16 * len(trial.intermediate_values)
    assert not list(Path("study").rglob("*.safetensors"))
