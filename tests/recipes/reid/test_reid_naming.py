"""`reid` names photos by a gallery, and calls strangers unknown by a threshold from held-out identities."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import paths
from support.scenes import train
from support.subjects import sightings, table
from torch.nn.functional import normalize

import treadle
from treadle._builtin_recipes.reid.gallery import read_gallery
from treadle._builtin_recipes.reid.naming import without_new_photos
from treadle._builtin_recipes.reid.settings import ReidSettings
from treadle._builtin_recipes.reid.thresholds import Thresholds, choose_thresholds
from treadle.errors import DataError


def embedded(num_identities, per_identity, seed):
    """Return unit vectors around a centre for each identity, and their tags."""
    generator = torch.Generator().manual_seed(seed)
    identities = torch.arange(num_identities).repeat_interleave(per_identity)
    centres = torch.randn(num_identities, 48, generator=generator)
    vectors = normalize(centres[identities] + torch.randn(len(identities), 48, generator=generator))
    return vectors, torch.stack([identities, -1 - torch.arange(len(identities)), torch.full_like(identities, 3)], 1)


def rates(num_identities, per_identity, thresholds):
    """Return for each threshold the sum of the rates of right names and of strangers caught, by counting them."""
    vectors, tags = embedded(num_identities, per_identity + 8, seed=1)
    is_gallery = torch.arange(len(vectors)) % (per_identity + 8) < per_identity
    gallery = vectors[is_gallery]
    own, nearest = (vectors[~is_gallery] @ gallery.T).max(1)
    is_right = tags[is_gallery][nearest, 0] == tags[~is_gallery, 0]
    strangers = (embedded(800, 1, seed=2)[0] @ gallery.T).amax(1)
    return [float((is_right & (own >= t)).float().mean() + (strangers < t).float().mean()) for t in thresholds]


def gallery_of(source, **settings):
    gallery = read_gallery(source, ReidSettings(**settings), print, lambda *_: None)
    return {file.name: gallery.identities.get(file.resolve()) for file in gallery.files}


def named(run, *arguments):
    run("predict", "run", *arguments, "--out", "out")
    return list(csv.DictReader(Path("out/identities.csv").read_text().splitlines()))


@pytest.mark.parametrize(("num_identities", "per_identity"), [(30, 1), (30, 4), (500, 1), (500, 4)])
def test_the_threshold_from_20_identities_is_nearly_the_best_for_any_gallery(num_identities, per_identity):
    threshold = choose_thresholds(*embedded(20, 8, seed=0)).for_gallery(num_identities, per_identity)
    chosen, *others = rates(num_identities, per_identity, [threshold, *np.linspace(0, 1, 101)])
    assert chosen > max(others) - 0.05


def test_the_threshold_for_a_small_gallery_would_name_the_strangers_of_a_large_one():
    thresholds = choose_thresholds(*embedded(20, 8, seed=0))
    small, fitting = rates(500, 4, [thresholds.for_gallery(20, 4), thresholds.for_gallery(500, 4)])
    assert fitting > small + 0.2


def test_images_on_one_camera_do_not_raise_the_threshold():
    vectors, tags = embedded(20, 4, seed=0)
    twice = choose_thresholds(vectors.repeat(2, 1), tags.repeat(2, 1))
    assert twice.for_gallery(20, 1) == pytest.approx(choose_thresholds(vectors, tags).for_gallery(20, 1), abs=0.02)


def test_there_is_no_threshold_without_strangers_matches_or_finite_embeddings():
    vectors, tags = embedded(5, 4, seed=0)
    assert choose_thresholds(*embedded(1, 4, seed=0)) is None
    assert choose_thresholds(*embedded(5, 1, seed=0)) is None
    assert choose_thresholds(vectors * torch.nan, tags) is None
    assert Thresholds.parse(choose_thresholds(vectors, tags).model_dump() | {"similarities": [[0.5]]}) is None


def test_the_mean_of_thresholds_has_the_gallery_sizes_that_all_have():
    sizes = {"gallery_identities": [1, 2], "held_out_identities": 4}
    short = Thresholds(images_per_identity=[1], similarities=[[0.2, 0.4]], **sizes)
    long = Thresholds(images_per_identity=[1, 2], similarities=[[0.4, 0.8], [0.9, 0.9]], **sizes)
    assert Thresholds.mean_of([long, short]) == Thresholds(images_per_identity=[1], similarities=[[0.3, 0.6]], **sizes)


def test_a_gallery_is_folders_names_a_table_or_a_photo_for_each():
    for name in ("herd/Bella/a", "herd/unknown/b", "herd/c", "market/7_c1_a", "plain/Rex", "plain/Ada"):
        sightings([0], 1, f"{name}.png")
    assert gallery_of("herd") == {"a.png": "Bella", "b.png": None, "c.png": None}
    assert gallery_of("herd", spelling="exact")["b.png"] == "unknown"
    assert gallery_of("market") == {"7_c1_a.png": "7"}
    assert gallery_of("plain") == {"Ada.png": "Ada", "Rex.png": "Rex"}
    table([["Rex.png", "Max"]], "file,animal_id", "plain/dogs.csv")
    assert gallery_of("plain/dogs.csv") == {"Rex.png": "Max"}
    assert gallery_of("plain") == {"Ada.png": None, "Rex.png": "Max"}
    table([["Rex.png", "unknown"]], "file,animal_id", "plain/dogs.csv")
    with pytest.raises(DataError, match="lists no image with an identity"):
        gallery_of("plain/dogs.csv")


def test_new_photos_within_the_gallerys_folder_do_not_name_each_other():
    identities = {0: "new", 1: "new", 2: "Bella", 3: "Bella"}
    assert without_new_photos(identities, {0, 1, 2}) == {2: "Bella", 3: "Bella"}
    assert without_new_photos(identities, {0, 1, 2, 3}) == identities


@pytest.mark.slow
def test_predict_names_photos_by_the_stored_threshold_which_the_test_split_does_not_shape(run):
    sightings(range(14), name="data/train/{identity}/{number}.png")
    shutil.copytree("data", "other")
    sightings(range(20, 24), 2, "data/test/{identity}/{number}.png")
    sightings(range(24, 30), 2, "other/test/{identity}/{number}.png")
    assert "held-out identities" in run(*train("reid", "epochs=1"))
    run(*train("reid", "epochs=1", data="other", out="run2"))
    assert Path("run/calibration.json").read_text() == Path("run2/calibration.json").read_text()

    sightings(range(20, 24), 2, "herd/dog {identity}/{number}.png")
    sightings(range(22, 27), 1, "new/{identity}.png", first=5)
    rows = named(run, "new", "gallery=herd")
    vectors = np.load("out/embeddings.npy")
    similarities = vectors[:5] @ vectors[5:].T
    about = treadle.load("run").about
    threshold = Thresholds.parse(about["thresholds"]).for_gallery(4, 2)
    assert {float(row["threshold"]) for row in rows} == {threshold}
    assert [row["known"] == "true" for row in rows] == (similarities.max(1) >= threshold).tolist()

    median = float(np.median(similarities.max(1))) - 1e-5
    expected = [f"dog {20 + row.argmax() // 2}" if row.max() >= median else "unknown" for row in similarities]
    assert [row["identity"] for row in named(run, "new", "gallery=herd", f"threshold={median}")] == expected
    assert [
        row["identity"] for row in named(run, "new", "gallery=herd", f"threshold={median}", "rerank=true")
    ] == expected
    assert all(row["query"] != row["match"] for row in named(run, "herd", "gallery=herd"))

    Path("herd/dog 20").rename("herd/Unknown")
    rows = named(run, "new", "gallery=herd", "spelling=exact", "threshold=1")
    assert {(row["identity"], row["known"]) for row in rows} == {("(unknown)", "false")}

    stored = json.loads(Path("run/calibration.json").read_text())
    Path("run/calibration.json").write_text(json.dumps(stored | {"weights": "others"}))
    assert {row["identity"] + row["threshold"] for row in named(run, "new", "gallery=herd")} == {""}
    assert "threshold" not in treadle.load("run").about
    Path("run/calibration.json").unlink()
    run("resume", "run")
    assert json.loads(Path("run/calibration.json").read_text()) == stored


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no longer bit for bit")
def test_a_run_of_format_1_names_photos_once_it_is_given_a_threshold_or_resumed(run):
    shutil.copytree(paths.STORED / "format-1/reid", ".", dirs_exist_ok=True)
    sightings(range(3), 2, "herd/{identity}/{number}.png")
    rows = named(run, "herd", "gallery=herd")
    assert {(row["identity"], row["known"]) for row in rows} == {("", "")}
    assert [row["identity"] for row in named(run, "herd", "gallery=herd", "threshold=-1")] == [
        row["nearest"] for row in rows
    ]
    run("resume", "run", "device=cpu")
    assert all(row["threshold"] and row["identity"] for row in named(run, "herd", "gallery=herd"))
