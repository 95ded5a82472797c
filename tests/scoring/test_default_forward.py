"""`predict` on batches that are dicts, with no `forward` function."""

import re

import pytest
import torch
from support import processes, tiny
from torch import nn
from torch.utils.data import DataLoader

from treadle.errors import SettingError

X = torch.arange(20.0).reshape(5, 4)
MASK = X % 2
Y = torch.arange(5)


def predict(forward, **columns):
    """Predict with a model whose `forward` is this function, in batches of 2, 2 and 1."""
    model = nn.Module()
    model.forward = forward
    samples = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return tiny.trainer(model, None).predict(DataLoader(samples, 2))


@pytest.mark.parametrize(
    ("forward", "columns", "expected"),
    [
        (lambda x: x * 2, {"image": X, "label": Y}, X * 2),
        (lambda x: x[:, 0], {"target": Y, "image": X, "path": "abcde", "image_id": Y}, X[:, 0]),
        (lambda x, **options: x * 2, {"image": X, "label": Y}, X * 2),
        (lambda x: x * 2, {"x": X, "y": Y, "weight": Y}, X * 2),
        (lambda x, y: x[:, 0] + y, {"y": Y, "x": X}, X[:, 0] + Y),
        (lambda x, mask=1, labels=None: x * mask + (labels is not None), {"x": X, "mask": MASK, "labels": Y}, X * MASK),
        (lambda **inputs: sum(inputs.values()), {"input_ids": X, "attention_mask": MASK, "labels": Y}, X + MASK),
        (lambda x: x["x"] * x["mask"], {"x": X, "mask": MASK}, X * MASK),
        (lambda x: x["image"][:, 0] + x["label"], {"image": X, "label": Y}, X[:, 0] + Y),
    ],
)
def test_the_model_gets_what_it_takes(forward, columns, expected):
    assert torch.equal(predict(forward, **columns), expected)


def test_a_model_that_takes_the_dict_is_called_once_for_each_batch():
    sizes = []

    def forward(batch):
        sizes.append(len(batch["image"]))
        return batch["image"]

    predict(forward, image=X, label=Y)
    assert sizes == [2, 2, 1]


def test_the_call_that_fails_uses_up_no_random_numbers():
    def forward(x):
        return torch.rand(1) + x

    assert torch.equal(predict(forward, image=X), predict(lambda batch: forward(batch["image"]), image=X))


@pytest.mark.parametrize(
    ("forward", "columns", "call"),
    [
        (lambda x: x * 2, {"image": X, "depth": X}, "model(batch['image'])"),
        (lambda a, b: a * b, {"left": X, "right": X, "label": Y}, "model(batch['left'], batch['right'])"),
        (lambda x, mask=1: x * mask, {"x": X, "attention_mask": MASK}, "model(x=batch['x'])"),
        (lambda x, y=None: x * 2, {"x": X, "y": Y}, "model(x=batch['x'])"),
    ],
)
def test_doubt_is_refused_with_the_forward_to_write(forward, columns, call):
    with pytest.raises(SettingError, match=re.escape(f"forward=lambda model, batch: {call}.")):
        predict(forward, **columns)


def test_a_models_own_error_is_not_hidden():
    with pytest.raises(KeyError, match="imge"):
        predict(lambda batch: batch["imge"], image=X)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as failure:
        predict(nn.Linear(3, 1).forward, image=X)
    assert "model(batch['image'])" in failure.value.__notes__[0]


def predict_and_fit_sharded():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 3)))
    expected = model(X).detach()
    trainer = tiny.trainer(model, parallel="fsdp")
    outputs = trainer.predict(DataLoader([{"image": row, "label": 0} for row in X], 5))
    trainer.fit(tiny.loader(), epochs=1)
    return torch.equal(outputs, expected)


@pytest.mark.slow
def test_the_call_that_fails_does_a_sharded_model_no_harm():
    assert processes.results_on(2, predict_and_fit_sharded) == [True, True]


@pytest.mark.slow
def test_a_hugging_face_model_gives_logits_without_a_loss_or_a_cache():
    from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=4, n_embd=8, n_layer=1, n_head=1)).eval()
    batches = [
        BatchEncoding({"input_ids": ids, "attention_mask": (ids % 4 < 3).long(), "labels": ids})
        for ids in X.long().split(3)
    ]
    output = tiny.trainer(model, None).predict(batches)
    expected = [model(batch.input_ids, attention_mask=batch.attention_mask).logits for batch in batches]
    assert list(output) == ["logits"]
    assert torch.equal(output.logits, torch.cat(expected))
