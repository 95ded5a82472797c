"""`folds=K` with the default kind of model, whose frozen part all folds share, and with several labels."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from sklearn import metrics
from support.photos import photo

import treadle
from treadle._commands.frozen_features import shared_feature_cache
from treadle._vision.recent_features import RecentFeatures
from treadle._vision.transformer import TransformerBackbone

LABELS = ["blue", "green", "red"]


def test_recent_features_forget_the_oldest():
    computed = []
    cache = RecentFeatures(memory_mb=1)

    def compute(images):
        computed.append(int(images))
        return [images.flatten(1).expand(1, 2**17)]  # half of the memory

    for value in (1, 2, 1, 3, 2, 1):
        assert cache.get(torch.full((1, 1, 1, 1), float(value)), compute, "")[0][0, 0] == value
    assert computed == [1, 2, 3, 1]


def write_photos(count):
    lines = ["file,labels"]
    for index in range(count):
        marks = np.array([index % 5 == 0, index % 2, index % 3 == 0], int)
        photo(f"data/{index}.png", 50 + 120 * marks[::-1], index)
        lines.append(f"{index}.png,{';'.join(np.compress(marks, LABELS))}")
    Path("data/labels.csv").write_text("\n".join(lines))


def label_sets(path, heading):
    with Path(path).open() as file:
        return np.array([[label in row[heading].split("; ") for label in LABELS] for row in csv.DictReader(file)])


@pytest.mark.slow
def test_the_frozen_part_sees_each_image_once_and_each_label_gets_its_threshold(run, monkeypatch):
    write_photos(30)
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit", num_classes=0).state_dict(), "vit.safetensors")
    shared_feature_cache.cache_clear()
    seen = []
    embed = TransformerBackbone._embed

    def note_images(backbone, images):
        seen.extend(image.numpy().tobytes() for image in images if image[0].std() > 0)
        return embed(backbone, images)

    monkeypatch.setattr(TransformerBackbone, "_embed", note_images)
    settings = ("model=test_vit", "init_from=vit.safetensors", "image_size=32", "effort=quick", "target_recall=0.8")
    command = ("train", "classify", "data", "folds=2", *settings, "--out", "run")
    run(*command)
    saved = json.loads(Path("run/scores.json").read_text())["scores"]
    truth, found = (label_sets("run/cross-validation.csv", heading) for heading in ("truth", "prediction"))
    assert truth.sum(0).tolist() == [6, 15, 10]
    assert saved["sensitivity"] == pytest.approx(metrics.recall_score(truth, found, average="macro"))

    seen.clear()
    assert run(*command).count("was done before") == 2
    assert not seen
    evaluated = json.loads(run("evaluate", "run", "--json"))
    assert evaluated == {name: value for name, value in saved.items() if not isinstance(value, list)}
    assert len(seen) == 30
    files = [f"data/{index}.png" for index in range(10)]
    run("predict", "run", *files, "--out", "all.csv")
    assert len(seen) == 40
    ensemble = treadle.load("run")
    probabilities = np.array([row for _, row in ensemble.predict(*files)])
    assert np.array_equal(label_sets("all.csv", "label"), probabilities >= ensemble.about["decision"]["thresholds"])
