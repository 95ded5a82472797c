"""Train, validation and test splits in all recipes: groups and duplicates stay together, leaks are named."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import tiny
from support.photos import QUICK
from support.scenes import JOINTS, save, train

from treadle._builtin_recipes.classify.settings import ClassifySettings
from treadle._recipes.core.splitting import SplitItem, SplitTerms, find_copies, holdout, split_items, split_with_copies
from treadle._vision import duplicates, neighbours
from treadle.errors import DataError


def picture(seed, side=32):
    """Smooth blotches, which a small network can learn by heart."""
    blotches = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return cv2.resize(blotches, (side, side), interpolation=cv2.INTER_CUBIC)


def next_shot(image, seed=0):
    """A little moved, brighter and noisy."""
    moved = cv2.warpAffine(
        image, np.float32([[1, 0, 0.6], [0, 1, -0.4]]), image.shape[1::-1], borderMode=cv2.BORDER_REFLECT
    )
    return np.random.default_rng(seed).normal(moved * 1.04, 3).clip(0, 255).astype(np.uint8)


def with_copies(seed):
    return [picture(seed), picture(seed), next_shot(picture(seed), seed)]


def labelled(root="data", count=20, first=0):
    return [save(f"{root}/{'ab'[n % 2]}/{n}.png", picture(first + n)) for n in range(count)]


def classify(*more, data="data", out="run"):
    overridden = {argument.partition("=")[0] for argument in more}
    return [
        "train",
        "classify",
        data,
        "--out",
        out,
        *(a for a in QUICK if a.partition("=")[0] not in overridden),
        *more,
    ]


def facts(folder="run"):
    return tiny.record(folder)["info"]["facts"]


def final(folder="run"):
    return json.loads(Path(folder, "scores.json").read_text())


def scored(run, *arguments):
    return json.loads(run("evaluate", "run", *arguments, "--json"))["samples"]


CHANGES = {
    "jpeg": lambda image: cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 50])[1], 1),
    "resized": lambda image: cv2.resize(image, (45, 45), interpolation=cv2.INTER_AREA),
    "cropped": lambda image: image[2:, 1:],
    "burst": next_shot,
    "mirrored": lambda image: image[:, ::-1],
    "turned": np.rot90,
    "grey": lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None].repeat(3, 2),
}


def near_pairs(images):
    return duplicates.near_copy_images(list(map(duplicates.appearance_of, images))).pairs


def copies_among(images):
    def find_near(indices):
        return duplicates.near_copy_images([duplicates.appearance_of(images[index]) for index in indices])

    return find_copies([image.tobytes() for image in images], find_near, "near")


def on_white(seed):
    """A small subject, somewhere on a plain background."""
    image = np.full((96, 96, 3), 235, np.uint8)
    x, y = np.random.default_rng([seed, 1]).integers(5, 66, 2)
    image[y : y + 24, x : x + 24] = picture(seed, 24)
    return image


def shaken(image, rng, pixels):
    moved = np.roll(image, rng.integers(-pixels, pixels + 1, 2), (0, 1))
    return rng.normal(moved, 2).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_near_copies_are_found_and_nothing_else(change):
    images = [picture(seed, 64) for seed in range(60)]
    images += [change(image) for image in images[:20]]
    assert near_pairs(images) == [(n, 60 + n) for n in range(20)]


def test_parts_on_one_background_are_no_copies_but_one_saved_anew_is():
    rng = np.random.default_rng(0)
    images = []
    for number in range(80):
        image = rng.normal(picture(0, 96), 2).clip(0, 255).astype(np.uint8)
        if number % 2:
            cv2.circle(image, (8 + number, 8 + number * 37 % 80), 4, (0, 0, 0), -1)
        images.append(image)
    images.append(cv2.imdecode(cv2.imencode(".jpg", images[41], [cv2.IMWRITE_JPEG_QUALITY, 95])[1], 1))
    assert near_pairs(images) == [(41, 80)]


@pytest.mark.slow
@pytest.mark.parametrize(("subjects", "shots"), [(4, 8), (16, 25), (10, 60)])
def test_a_burst_of_any_length_is_one_set_of_copies(subjects, shots):
    rng = np.random.default_rng(0)
    scenes = [picture(seed, 96) for seed in range(subjects)]
    images = [shaken(scene, rng, 1) for scene in scenes for _ in range(shots)]
    assert copies_among(images).firsts == [index - index % shots for index in range(len(images))]


def test_a_long_burst_of_vectors_is_one_set_of_copies():
    rng = np.random.default_rng(0)
    vectors = rng.normal(rng.normal(size=(10, 100)).repeat(40, 0), 0.02)
    copies = find_copies(range(400), lambda indices: neighbours.near_copies(vectors, 0.02), "near")
    assert copies.firsts == [index - index % 40 for index in range(400)]


@pytest.mark.parametrize("change", ["jpeg", "resized", "mirrored", "turned", "grey"])
def test_copies_of_a_small_subject_on_a_plain_background_are_found(change):
    images = [on_white(seed) for seed in range(40)]
    assert copies_among(images + [CHANGES[change](image) for image in images]).firsts == [*range(40)] * 2


def test_one_shape_in_two_colours_is_no_copy():
    shapes = [picture(seed)[..., :1] // 2 for seed in range(20)]
    images = [shape + np.uint8(colour) for shape in shapes for colour in ([100, 0, 0], [0, 50, 0])]
    assert near_pairs(images) == []


@pytest.mark.slow
def test_parts_under_an_inspection_camera_are_all_kept_and_a_finding_names_the_doubt(run):
    rng = np.random.default_rng(0)
    for number in range(200):
        image = shaken(picture(1, 96), rng, 4)
        if number % 2:
            x, y = rng.integers(5, 85, 2)
            image[y : y + 6, x : x + 6] = 0
        save(f"data/{'train' if number < 160 else 'test'}/{'ab'[number % 2]}/{number}.png", image)
    out = run("check", "classify", "data", "model=small", "image_size=64")
    assert "144 train, 16 val (held out from train), 40 test" in out
    assert "56 val or test images look much like many training ones" in out


def test_a_chain_that_is_parted_is_a_finding():
    chain = neighbours.NearCopies([(n, n + 1) for n in range(99)])
    copies = find_copies(range(100), lambda indices: chain, "near")
    items = [SplitItem(str(n)) for n in range(100)]
    split = split_with_copies(items, copies, ClassifySettings(), SplitTerms())
    assert "10 val or test samples look much like many training ones" in split.findings[0]


def test_one_large_group_is_not_held_out_in_place_of_a_tenth():
    clusters = {"large": ["a", "b"] * 42} | {f"small {n}": ["a", "b"] * 2 for n in range(9)}
    for seed in range(20):
        assert sum(len(clusters[name]) for name in holdout.by_class(clusters, 0.1, seed)) in (12, 16)
    assert holdout.by_class({"large": ["a"] * 50, "smaller": ["a"] * 40}, 0.1, 0) == ["smaller"]


@pytest.mark.parametrize(
    ("sizes", "num_held"), [([300, 198, 1, 1], 200), ([498, 1, 1], 2), ([240, 240, *[1] * 20], 20)], ids=str
)
def test_a_large_group_joins_a_few_stray_samples_unless_it_is_most_of_the_data(sizes, num_held):
    clusters = {str(number): size for number, size in enumerate(sizes)}
    for seed in range(5):
        held = holdout.by_size(clusters, 50, seed, fewest=1, most=len(sizes) - 1)
        assert sum(map(clusters.get, held)) == num_held


def test_a_set_too_large_to_compare_in_full_still_has_its_copies_found(monkeypatch):
    monkeypatch.setattr(neighbours, "_PART_SIZE", 200)
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(1500, 160))
    pairs = neighbours.near_copies(np.concatenate([vectors, vectors[:100] + rng.normal(0, 0.1, (100, 160))]), 0.2).pairs
    assert set(pairs) <= {(n, 1500 + n) for n in range(100)}
    assert len(pairs) >= 98


@given(st.data())
def test_no_copy_and_no_group_is_on_both_sides(data):
    count = data.draw(st.integers(8, 40))
    has_classes = data.draw(st.booleans())
    has_test = data.draw(st.booleans())
    copies = [data.draw(st.sampled_from([n, n, n, n // 2])) for n in range(count)]
    items = [
        SplitItem(str(n), "test" if has_test and n < 4 else None, f"g{n // 2}", n // 2 % 2 if has_classes else None)
        for n in range(count)
    ]
    try:
        split = split_items(items, copies, ClassifySettings(seed=count, val_share=0.3), SplitTerms())
    except DataError as error:
        assert re.search("too few|All the training", str(error))
        return
    placed = [(item, copy, side) for item, copy, side in zip(items, copies, split.splits, strict=True) if side]
    assert {"train", "val"} <= set(split.splits)
    assert max(Counter(copy for copy, _ in {(copy, side) for _, copy, side in placed}).values()) == 1
    is_parted = max(Counter(group for group, _ in {(item.group, side) for item, _, side in placed}).values()) > 1
    assert is_parted <= any("too few groups" in finding for finding in split.findings)
    assert has_test or len(placed) == count


def noise_for_classify():
    for seed in range(60):
        for copy, image in enumerate(with_copies(seed)):
            save(f"data/{'ab'[seed % 2]}/{seed}-{copy}.png", image)
    return classify(
        "epochs=14", "validate_every=14", "crop=1", "flip=false", "colour=0", "val_share=0.3", "batch_size=16"
    )


def noise_for_segment():
    for seed in range(40):
        for copy, image in enumerate(with_copies(seed)):
            save(f"data/images/{seed}-{copy}.png", image)
            save(f"data/masks/{seed}-{copy}.png", np.full((32, 32), seed % 2, np.uint8))
    plain = "flip=false", "colour=0", "zoom=1"
    return train("segment", "epochs=20", "validate_every=20", "val_share=0.3", *plain)


def noise_for_keypoints():
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "keypoints": JOINTS}]}
    for seed in range(24):
        points = np.column_stack([np.random.default_rng([seed, 1]).uniform(3, 29, (4, 2)), [2] * 4]).ravel().tolist()
        for copy, image in enumerate(with_copies(seed)):
            number = 3 * seed + copy
            save(f"data/images/{seed}-{copy}.png", image)
            content["images"].append({"id": number, "file_name": f"{seed}-{copy}.png"})
            content["annotations"].append(
                {"id": number, "image_id": number, "category_id": 1, "keypoints": points, "bbox": [0, 0, 32, 32]}
            )
    Path("data/labels.json").write_text(json.dumps(content))
    plain = "flip=false", "colour=0", "zoom=1", "rotate=0", "shift=0", "box_scale=1"
    return train("keypoints", "epochs=25", "validate_every=25", "val_share=0.3", "batch_size=8", "lr=0.01", *plain)


def noise_for_reid():
    for seed in range(72):
        for copy, image in enumerate(with_copies(seed)):
            save(f"data/{seed // 3}/{seed}-{copy}.png", image)
    return train("reid", "epochs=1", "val_share=0.5")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "score", "chance"),
    [
        (noise_for_classify, "accuracy", (0.2, 0.78)),
        (noise_for_segment, "accuracy", (0.2, 0.78)),
        (noise_for_keypoints, "error_px", (9, 20)),
        (noise_for_reid, "rank1", (0, 0.25)),
    ],
)
def test_data_without_signal_scores_at_chance_though_every_sample_has_copies(run, make, score, chance):
    arguments = make()
    run(*arguments)
    assert chance[0] <= final()["scores"][score] <= chance[1]
    assert json.loads(run("evaluate", "run", "--json"))[score] == pytest.approx(final()["scores"][score])
    if make is not noise_for_reid:
        held = Counter(Path(name).name.partition("-")[0] for name in facts()["held_out"])
        assert set(held.values()) == {3}
        assert final()["scores"]["interval_groups"] == len(held)
    shutil.rmtree("run")
    run(*arguments, "copies=ignore")
    assert not chance[0] <= final()["scores"][score] <= chance[1], "the test could not have seen a leak"


def test_a_training_copy_of_a_test_image_is_left_out_and_counted_beside_the_score(run, refused):
    labelled("data/train", 30)
    labelled("data/test", 6, first=100)
    save("data/train/a/<b>copy.png", picture(100))
    save("data/train/b/burst.jpg", next_shot(picture(101)))
    out = run(*classify())
    assert "26 train, 4 val (held out from train), 6 test" in out
    finding = "2 train images are copies or near copies of val or test images, and are left out"
    assert finding in out.partition("About these scores")[2]
    assert finding in final()["findings"][0]
    assert "give copies=exact" in final()["findings"][0]
    labelled("other", 6, first=200)
    assert finding not in run("evaluate", "run", "other")
    assert finding in Path("run/report.html").read_text()
    assert "<b>copy" not in Path("run/report.html").read_text()
    assert finding in run("evaluate", "run")
    assert "optimistic" not in out
    assert scored(run, "--split", "train") == 26
    shutil.rmtree("data/train")
    shutil.copytree("data/test", "data/train")
    assert "All the training images are copies" in refused(*classify(out="other"))


def patients(split_of, patient_of):
    rows = [f"{path},{path.parent.name},{split_of(n)},{patient_of(n)}" for n, path in enumerate(labelled(count=40))]
    Path("t.csv").write_text("\n".join(["path,label,split,patient", *rows]))


def test_a_patient_in_train_and_test_is_refused_unless_allowed(run, refused):
    patients(lambda n: "train" if n < 32 else "test", lambda n: f"p{n % 10}")
    for name in ("check", "train"):
        assert re.search(
            "8 of the groups in test are also in train: p2, .*shared_groups=true",
            refused(name, "classify", "t.csv", *QUICK),
        )
    assert "also in train" in run(*classify("shared_groups=true", data="t.csv")).partition("About these scores")[2]


def test_an_identity_in_train_and_test_is_refused(refused):
    for seed in range(36):
        save(f"data/{'train' if seed < 24 else 'test'}/{seed // 3 % 9}/{seed}.png", picture(seed))
    assert "of the identities in test are also in train" in refused(*train("reid"))


def test_too_few_groups_and_a_score_on_val_are_said_beside_it(run):
    patients(lambda n: "train", lambda n: f"p{n % 2}")  # each has one class, so neither can be held out
    beside = run(*classify(data="t.csv")).partition("About these scores")[2]
    assert "too few groups (p0, p1)" in beside
    assert "The val split chose the weights, so its scores are optimistic" in beside
    assert "val accuracy (optimistic)" in Path("run/report.html").read_text()
    assert "(optimistic)" in run("runs", "run")
    assert "was trained on the train split" in run("evaluate", "run", "--split", "train")


def saved_anew(paths, folder, suffix=".png", **options):
    for path in paths:
        with Image.open(path) as image:
            save(Path(folder, *path.parts[1:]).with_suffix(suffix), image.copy(), **options)


@pytest.mark.slow
def test_evaluate_never_scores_a_training_image(run, refused):
    paths = labelled(count=40)
    run(*classify("val_share=0.2"))
    saved_anew(paths, "lossless", compress_level=1)
    saved_anew(paths, "lossy", ".jpg", quality=70)
    for number, path in enumerate(paths):
        save(f"renamed/{path.parent.name}/x{number}.png", picture(number, 48))
    labelled("new", 40, first=100)
    assert [scored(run, data) for data in ("lossless", "lossy", "renamed", "new")] == [8, 8, 8, 40]
    assert "32 of the images to score were trained on" in run("evaluate", "run", "lossy")
    assert scored(run, "lossy", "copies=ignore") == 40
    saved_anew(paths, "data", format="JPEG")
    assert scored(run) == 8
    for name in facts()["held_out"]:
        Path("lossy", name).with_suffix(".jpg").unlink()
    assert "Every image to score in lossy was trained on" in refused("evaluate", "run", "lossy")


@pytest.mark.slow
@pytest.mark.parametrize("draw", [lambda seed: picture(seed, 96), on_white], ids=["photo", "plain"])
def test_evaluate_knows_changed_copies_of_training_and_validation_images(run, draw):
    for seed in range(40):
        save(f"data/{'ab'[seed % 2]}/{seed}.png", draw(seed))
        for name in ("jpeg", "mirrored", "turned", "grey"):
            save(f"{name}/{'ab'[seed % 2]}/x{seed}.png", np.ascontiguousarray(CHANGES[name](draw(seed))))
    run(*classify("epochs=1", "image_size=32"))
    for name in ("jpeg", "mirrored", "turned", "grey"):
        out = run("evaluate", "run", name)
        assert "36 of the images to score were trained on" in out
        assert "4 of the images chose the weights, so the score is optimistic" in out


@pytest.mark.slow
def test_evaluate_finds_the_held_out_images_after_they_were_resized_and_renumbered(run):
    paths = labelled(count=40)
    run(*classify("epochs=1", "val_share=0.25"))
    before = json.loads(run("evaluate", "run", "--json"))
    for number, path in enumerate(paths):
        save(path, picture((number + 2) % 40, 48))
    after = json.loads(run("evaluate", "run", "--json"))
    assert after["samples"] == 10
    assert after["loss"] == pytest.approx(before["loss"], abs=0.002)
    assert "found by their looks" in run("evaluate", "run")


@pytest.mark.slow
def test_init_from_keeps_the_split_of_images_saved_anew_and_passes_on_what_was_trained_on(run):
    labelled(count=40)
    run(*classify("epochs=1", out="first"))
    for seed in range(40):
        save(f"renamed/{'ab'[seed % 2]}/x{seed}.jpg", picture(seed), quality=90)
    run(*classify("epochs=1", "init_from=first", "seed=5", data="renamed", out="second"))
    held = [{Path(name).stem.lstrip("x") for name in facts(folder)["held_out"]} for folder in ("first", "second")]
    assert held[0] == held[1]
    labelled("new", first=100)
    run(*classify("epochs=1", "init_from=second", data="new"))
    shutil.rmtree("first")
    shutil.rmtree("second")
    assert scored(run, "data") == 4


@pytest.mark.slow
def test_a_resume_takes_images_saved_anew_and_refuses_one_that_was_replaced(run, refused):
    paths = labelled(count=40)
    run(*classify())
    saved_anew(paths, "data", compress_level=1)
    run("resume", "run", "epochs=3", "extend=keep")
    save(paths[7], picture(99))
    assert re.search(
        r"7\.png has another image.*skip_bad=true", refused("resume", "run", "epochs=4", "extend=keep"), re.DOTALL
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["classify", "segment", "reid"])
@pytest.mark.parametrize("mishap", [lambda path: path.write_text("junk"), Path.unlink], ids=["damaged", "deleted"])
def test_files_that_go_bad_are_skipped_on_request_and_recorded(run, refused, recipe, mishap):
    if recipe == "segment":
        for seed in range(12):
            save(f"data/images/{seed}.png", picture(seed, 32 + 8 * seed))
            save(f"data/masks/{seed}.png", (picture(seed, 32 + 8 * seed)[..., 0] > 128).astype(np.uint8))
    else:
        for seed in range(48):
            save(f"data/{seed % 8}/{seed}.png", picture(seed))
    run(*(classify("val_share=0.3") if recipe == "classify" else train(recipe, "val_share=0.3")))
    held = [Path("data", name) for name in facts()["held_out"]]
    trained = [path for path in sorted(Path("data").rglob("*.png")) if path not in held and "masks" not in path.parts]
    mishap(held[0])
    mishap(trained[-1])
    more = "resume", "run", "epochs=3", "extend=keep"
    assert "skip_bad=true" in refused(*more)
    assert "2 images went bad or missing during the run" in run(*more, "skip_bad=true").partition("About these")[2]
    assert tiny.record("run")["status"] == "finished"
    assert any("went bad" in finding for finding in facts()["findings"])
    run("resume", "run", "epochs=4", "extend=keep")


@pytest.mark.slow
def test_reid_goes_on_when_a_whole_identity_is_gone(run):
    for seed in range(48):
        save(f"data/{seed % 8}/{seed}.png", picture(seed))
    run(*train("reid", "val_share=0.3"))
    shutil.rmtree(Path("data", facts()["identities"][2]))
    assert "6 images went bad or missing" in run("resume", "run", "epochs=3", "extend=keep", "skip_bad=true")


@pytest.mark.slow
def test_a_sweep_over_seeds_has_one_split(run):
    labelled()
    sweep = "sweep", "classify", "data", "--out", "sweep", "--over", "seed=1,2", *QUICK
    assert "held out different" not in run(*sweep)
    assert facts("sweep/001")["held_out"] == facts("sweep/002")["held_out"]
    assert tiny.logged("sweep/001", "loss") != tiny.logged("sweep/002", "loss")
    assert "done before" in run(*sweep)


def deeplabcut_video(name, seeds):
    rows = [["scorer", *["me"] * 4], ["bodyparts", "nose", "nose", "tail", "tail"], ["coords", *"xyxy"]]
    for seed in seeds:
        save(f"data/labeled-data/{name}/img{seed}.png", picture(seed))
        rows.append([f"labeled-data/{name}/img{seed}.png", 8, 9 + seed % 3, 22, 20])
    Path(f"data/labeled-data/{name}/CollectedData_me.csv").write_text(
        "\n".join(",".join(map(str, row)) for row in rows)
    )


@pytest.mark.slow
def test_a_continued_project_trains_on_new_frames_and_keeps_its_start_if_that_is_best(run):
    deeplabcut_video("first", range(30))
    run(*train("keypoints", "epochs=6", out="before"))
    deeplabcut_video("second", range(30, 42))
    run(*train("keypoints", "init_from=before", "seed=5", "lr=0.5", "epochs=1"))
    assert facts()["held_out"] == facts("before")["held_out"]
    assert final()["scores"]["error_px"] == pytest.approx(final("before")["scores"]["error_px"])
    assert "epoch 0" in final()["weights"]
