"""The reid recipe: listing, retrieval metrics, re-ranking, the sampler and the command."""

import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import processes
from support.paths import SHARED_DATA
from support.scenes import needs_shared, train
from support.subjects import sightings
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle._builtin_recipes.reid import ranking
from treadle._builtin_recipes.reid.listing import list_sightings
from treadle._builtin_recipes.reid.network import Embedder, Objective, batch_hard_triplet
from treadle._builtin_recipes.reid.sampler import IdentityBatches
from treadle._builtin_recipes.reid.settings import ReidSettings
from treadle._builtin_recipes.reid.sighting import BOTH, GALLERY, QUERY
from treadle.errors import DataError


def brute_force(closeness, queries, gallery):
    rows = []
    for row, (identity, camera) in zip(closeness, queries, strict=True):
        order = sorted(range(len(gallery)), key=lambda index: -row[index])
        kept = [gallery[index][0] for index in order if tuple(gallery[index]) != (identity, camera)]
        if ranks := [rank for rank, other in enumerate(kept, 1) if other == identity]:
            precision = np.mean([hits / rank for hits, rank in enumerate(ranks, 1)])
            rows.append([ranks[0] <= 1, ranks[0] <= 5, ranks[0] <= 10, precision, len(ranks) / ranks[-1]])
    means = np.mean(rows, 0) if rows else [np.nan] * 5
    return dict(zip(["rank1", "rank5", "rank10", "map", "minp"], means, strict=True)) | {"queries": len(rows)}


def listed(data="data"):
    return [(sample.split, sample.role, sample.group, sample.camera) for sample in list_sightings(Path(data), print)]


@given(
    tags=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(1, 3)), min_size=1, max_size=40),
    seed=st.integers(0, 99),
    is_tied=st.booleans(),
)
def test_the_scores_are_those_of_sorting_every_gallery(tags, seed, is_tied):
    rng = np.random.default_rng(seed)
    tags = np.array(tags)
    vectors = np.eye(3)[rng.integers(0, 3, len(tags))] * 2.0 ** rng.integers(-2, 3, (len(tags), 1))
    vectors = vectors if is_tied else rng.normal(size=(len(tags), 5))
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    queries = tags[:, 2] & QUERY > 0
    gallery = tags[:, 2] & GALLERY > 0
    expected = brute_force(units[queries] @ units[gallery].T, tags[queries, :2].tolist(), tags[gallery, :2].tolist())
    assert ranking.retrieval_scores(torch.tensor(vectors), torch.tensor(tags)) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("count", [9, 120])
def test_reranking_is_the_papers_written_out_with_sets(count):
    rng = np.random.default_rng(0)
    items = torch.nn.functional.normalize(
        torch.tensor(rng.normal(size=(9, 6))[np.arange(count) % 9] + rng.normal(size=(count, 6)))
    )
    distance = (torch.cdist(items, items) ** 2).numpy()
    distance /= distance.max(1, keepdims=True)
    order = distance.argsort(1)
    codes = np.zeros((count, count))

    def mutual(item, k):
        return {other for other in order[item, : k + 1] if item in order[other, : k + 1]}

    for item in range(count):
        neighbours = mutual(item, 20)
        neighbours = list(
            neighbours.union(
                *(near for n in neighbours if len((near := mutual(n, 10)) & neighbours) > 2 / 3 * len(near))
            )
        )
        codes[item, neighbours] = np.exp(-distance[item, neighbours]) / np.exp(-distance[item, neighbours]).sum()
    codes = codes[order[:, :6]].mean(1)
    jaccard = 1 - np.minimum(codes[:, None], codes).sum(2) / np.maximum(codes[:, None], codes).sum(2)
    similarities = np.array(list(ranking.gallery_similarities(items[:4], items[4:], rerank=True)))
    assert 1 - similarities == pytest.approx((0.7 * jaccard + 0.3 * distance)[:4, 4:], abs=1e-6)


def test_the_triplet_loss_takes_the_hardest_pairs():
    vectors = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
    identities = torch.arange(12) % 3
    gaps = [
        max(vector.dist(other) for other in vectors[identities == identity])
        - min(vector.dist(other) for other in vectors[identities != identity])
        for vector, identity in zip(vectors, identities, strict=True)
    ]
    assert batch_hard_triplet(vectors, identities, 0.3) == pytest.approx(np.mean([max(g + 0.3, 0) for g in gaps]), 1e-5)


def _one_triplet_step(folder):
    """Each of three ranks gets one identity, so alone it would have no other to mine."""
    treadle.seed(0)
    settings = ReidSettings(model="small", cross_entropy=0, margin=5)
    model = Embedder(settings, 3, pretrained=False)
    data = TensorDataset(torch.randint(0, 255, (12, 16, 16, 3), dtype=torch.uint8), (torch.arange(12) // 4)[:, None])
    frozen = [treadle.callbacks.Freeze(batchnorm_only=True)]
    optimizer = torch.optim.SGD(model.parameters(), 1)
    trainer = treadle.Trainer(model, optimizer, objective=Objective(settings), callbacks=frozen, run_dir=folder)
    return trainer.fit(DataLoader(data, 12), epochs=1)[0]["train/loss"]


@pytest.mark.slow
def test_three_ranks_mine_the_whole_batch():
    loss = _one_triplet_step("one")
    assert processes.results_on(3, _one_triplet_step, "three") == [pytest.approx(loss)] * 3
    start, one, three = (
        load_file(f"{folder}/checkpoints/step-000000000{step}/model.safetensors")["backbone.stages.3.3.weight"]
        for folder, step in (("one", 0), ("one", 1), ("three", 1))
    )
    assert loss > 4
    assert (three - one).norm() < 0.01 * (one - start).norm()


def test_batches_hold_four_images_of_several_identities_and_cover_the_set():
    identities = np.repeat(np.arange(30), [1, 3, 4, 8, 9] * 6)
    treadle.seed(0)
    batches = list(sampler := IdentityBatches(identities.tolist(), 16, 4))
    assert len(batches) == len(sampler) == 12
    assert all(list(Counter(identities[batch]).values()) == [4] * 4 for batch in batches)
    assert len({index for batch in batches for index in batch}) > 0.9 * len(identities)


def test_market_drops_junk_and_keeps_distractors():
    for folder, identities in {
        "bounding_box_train": [2],
        "query": [7],
        "bounding_box_test": [0, 7],
        "gt_bbox": [7],
    }.items():
        sightings(identities, 1, f"data/Market/{folder}/{{identity:04d}}_c3s1_000151_01.jpg")
    sightings([1], 1, "data/Market/bounding_box_test/-1_c1s1_0.jpg")
    assert listed() == [
        ("test", GALLERY, "0", "3"),
        ("test", GALLERY, "7", "3"),
        ("train", BOTH, "2", "3"),
        ("test", QUERY, "7", "3"),
    ]
    assert [role for _, role, *_ in listed("data/Market/bounding_box_test")] == [GALLERY, BOTH]


def test_folders_name_identities_but_for_splits_and_cameras():
    for name in ("test/query/cam_a/Ann/20240101_C11.png", "test/gallery/cam_b/Bo/20240101_C11.png"):
        sightings([0], 1, f"data/{name}")
    assert listed() == [("test", GALLERY, "Bo", "cam_b"), ("test", QUERY, "Ann", "cam_a")]


def test_msmt_lists_and_tables():
    for part, folder in (("train", "train"), ("query", "test"), ("gallery", "test")):
        name = f"0000/0000_{len(part):03d}_0{len(part)}_0303morning_{part}.jpg"
        sightings([0], 1, f"data/{folder}/{name}")
        Path(f"data/list_{part}.txt").write_text(f"{name} 0\r\n")
    assert listed() == [("test", GALLERY, "test 0", "7"), ("test", QUERY, "test 0", "5"), ("train", BOTH, "0", "5")]
    sightings([1], 3, "other/{number}.png")
    Path("other/a.csv").write_text("File;PID;Cam;Split\n0.png;07;1;Train\n1.png;8,0;;query\n2.png;8;2;test\n")
    assert listed("other") == [("train", BOTH, "7", "1"), ("test", QUERY, "8", None), ("test", GALLERY, "8", "2")]
    Path("other/a.csv").write_text("file,pid\n0.png,1\n0.png,2\n")
    with pytest.raises(DataError, match=r"line 3: 0\.png is also on line 2"):
        listed("other")


@pytest.mark.slow
@needs_shared
def test_the_dogs_load():
    samples = listed(SHARED_DATA / "dogs")
    assert Counter(sample[:2] for sample in samples) == {
        ("train", 3): 921,
        ("val", 3): 111,
        ("test", 1): 104,
        ("test", 2): 521,
    }
    assert ("test", QUERY, "0", "2") in samples


@pytest.mark.slow
def test_it_learns_and_its_scores_are_those_of_its_predicted_embeddings(run):
    sightings(range(14), name="data/train/{identity}_c{camera}_{number}.png")
    sightings(range(3), 1, "data/val/{identity}_c9_0.png")
    queries = sightings(range(20, 33), 1, "data/query/{identity}_c1_q.png")
    gallery = sightings(range(21, 40), 3, "data/gallery/{identity}_c{camera}_{number}.png")
    assert "joins train" in run(*train("reid", "epochs=10"))
    scores = json.loads(run("evaluate", "run", "--json"))
    run("predict", "run", *queries, "gallery=data/gallery", "matches=2", "--out", "new")
    vectors = np.load("new/embeddings.npy")
    tags = [file.name.split("_")[:2] for file in [*queries, *gallery]]
    expected = brute_force(vectors[:13] @ vectors[13:].T, tags[:13], tags[13:])
    assert {name: scores[name] for name in ranking.METRIC_NAMES} | {"queries": scores["samples"]} == pytest.approx(
        expected
    )
    assert (scores["samples"], scores["map"] > 0.8) == (12, True)
    rows = list(csv.DictReader(Path("new/matches.csv").read_text().splitlines()))
    assert (len(rows), Path(rows[2]["query"]).name[:2], Path(rows[2]["match"]).name[:2]) == (26, "21", "21")
    assert json.loads(run("evaluate", "run", "--json", "rerank=true"))["map"] > 0.6


@pytest.mark.slow
def test_without_queries_each_image_is_one_and_either_loss_runs_alone(run, refused):
    sightings()
    for number, alone in enumerate(["triplet=0", "cross_entropy=0"]):
        run(*train("reid", alone, "erase=0.5", out=f"run{number}"))
    assert json.loads(run("evaluate", "run0", "--json"))["samples"] == 8
    assert "cannot both be 0" in refused(*train("reid", "triplet=0", "cross_entropy=0"))
    assert "need triplet=0" in refused(*train("reid", "micro_batch=4"))
    assert "times per_identity" in refused(*train("reid", "batch_size=10"))


def test_the_reference_network_keeps_its_last_map_large():
    model = Embedder(ReidSettings(model="resnet10t", last_stride=1, stages=1), 5, pretrained=False).eval()
    assert model.backbone(torch.zeros(1, 3, 64, 32))[-1].shape == (1, 512, 4, 2)
    assert [name for name, _ in model.head().named_parameters()] == ["0.scale", "1.weight"]


def test_check_refuses_what_training_would(refused):
    sightings()
    assert "per_identity" in refused("check", "reid", "data", "model=small", "batch_size=6")


def test_intervals_rank_the_gallery_no_second_time(monkeypatch):
    metric = ranking.Retrieval(rerank=False)
    tags = torch.tensor([(n // 2, n, 3) for n in range(8)])
    metric.update(torch.eye(8), tags)
    metric.compute()
    monkeypatch.setattr(ranking, "gallery_similarities", None)
    assert metric.weighting()[1](np.ones((1, 8)))["map"].shape == (1, 1)
