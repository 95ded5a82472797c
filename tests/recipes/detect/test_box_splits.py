"""The splits and the groups that data sets of boxes have."""

from pathlib import Path

import pytest
from support.box_labels import coco, images, listed, voc, voc_object, write, yolo

from treadle.errors import DataError

COPY = "_jpg.rf.0123456789abcdef0123456789abcde"


def by_stem(values):
    return {Path(name).stem: value for name, value in values.items()}


@pytest.mark.parametrize(
    "paths",
    [
        "train: one/images\nval: two/images",
        "train: ../one/images\nval: ../two/images",
        "path: /content/pets\ntrain: [one]\nval: C:\\Users\\me\\pets\\two\\images",
        "train: first.txt\nval: ./second.txt",
    ],
)
def test_the_paths_in_a_yaml_file_give_the_splits_even_if_they_are_stale(paths):
    yolo("data/one/images/a.png", "data/two/images/b.png")
    write("data/first.txt", "./one/images/a.png")
    write("data/second.txt", "/content/pets/two/images/b.png\n")
    write("data/pets.yaml", f"{paths}\nnames: [cat]")
    for data in ("data", "data/pets.yaml"):
        assert by_stem(listed(data).splits) == {"a": "train", "b": "val"}
    assert by_stem(listed(named_splits=False).splits) == {"a": None, "b": None}


@pytest.mark.parametrize("paths", ["train: images\nval: images", "train: train.txt\nval: val.txt"])
def test_a_val_split_that_is_the_training_split_is_none(paths):
    yolo("data/images/a.png", "data/images/b.png")
    if ".txt" in paths:
        write("data/train.txt", "images/a.png\nimages/b.png")
        write("data/val.txt", "images/a.png\nimages/b.png")
    write("data/data.yaml", f"{paths}\nnames: [cat]")
    assert set(listed().splits.values()) == {"train"}


def test_a_yaml_file_that_validates_on_the_test_folder_is_followed():
    yolo("data/train/images/a.png", "data/test/images/b.png")
    write("data/data.yaml", "train: train/images\nval: test/images\nnames: [cat]")
    assert by_stem(listed().splits) == {"a": "train", "b": "val"}


def test_a_yaml_file_may_lie_apart_from_its_data_and_other_folders_are_not_trained_on():
    yolo("pets/images/one/a.png", "pets/images/two/b.png", "pets/runs/predict/c.png")
    found = listed(write("configs/pets.yaml", "path: ../pets\ntrain: images/one\nval: images/two\nnames: [cat]"))
    assert (found.classes, found.splits) == (["cat"], {"images/one/a.png": "train", "images/two/b.png": "val"})
    assert "1 image(s) are in no folder that the YAML file names" in found.said


def test_vocs_lists_give_the_splits_and_an_image_in_two_is_only_scored():
    for name in "abcde":
        images(f"data/JPEGImages/{name}.png")
        voc(f"data/Annotations/{name}.xml", voc_object())
    lists = {"Main/train": "a\nb", "Main/val": "b\nc", "Main/trainval": "a\nb\nc", "Main/test": "d", "Layout/val": "a"}
    for name, text in (lists | {"Main/cat_val": "a -1"}).items():
        write(f"data/ImageSets/{name}.txt", text)
    found = listed()
    assert by_stem(found.splits) == {"a": "train", "b": "val", "c": "val", "d": "test"}
    assert "1 image(s) are in no list" in found.said
    assert "1 image(s) are in two splits" in found.said
    assert by_stem(listed("data/ImageSets/Main/test.txt").splits) == {"d": None}


def test_darknets_lists_have_paths_from_another_folder():
    yolo("data/obj_train_data/a.png", "data/obj_train_data/b.png")
    write("data/train.txt", "data/obj_train_data/a.png")
    write("data/valid.txt", "data/obj_train_data/b.png")
    assert by_stem(listed().splits) == {"a": "train", "b": "val"}


def test_the_names_of_files_give_splits_beside_a_file_with_all_images():
    images("data/a.png", "data/b.png")
    for name, members in {"all": ["a.png", "b.png"], "train": ["a.png"], "val": ["b.png"]}.items():
        coco(f"data/{name}.json", members)
    assert listed().splits == {"a.png": "train", "b.png": "val"}


@pytest.mark.parametrize(
    ("first", "second", "other"),
    [
        (f"IMG_2274_MOV-3{COPY}0", f"IMG_2274_MOV-17{COPY}1", f"IMG_2275_MOV-3{COPY}2"),
        (f"IMG_2423_jpeg{COPY}0", f"IMG_2423_jpeg{COPY}1", f"IMG_2424_jpeg{COPY}2"),
        ("clip_frame_0012", "clip_frame_0013", "reef_frame_0012"),
        ("cam1Frame7", "cam1Frame8", "cam2Frame7"),
        ("frame12_north", "frame13_north", "frame12_south"),
        ("a.mp4#t=0.5", "a.mp4#t=12", "b.mp4#t=0.5"),
        ("video3_0012", "video3_0044", "video4_0012"),
        (f"youtube-3{COPY}0", f"youtube-4{COPY}1", f"photo-3{COPY}2"),
        ("GOPR0123_45", "GOPR0123_46", "GOPR0124_45"),
    ],
)
def test_frames_of_a_video_and_copies_of_a_photo_are_one_group(first, second, other):
    yolo(*(f"data/{name}.png" for name in (first, second, other)))
    groups = by_stem(listed().groups)
    assert groups[first] == groups[second] != groups[other]
    assert None not in groups.values()  # the split heeds groups only if there are several
    assert set(listed(group_by="image").groups.values()) == {None}


@pytest.mark.parametrize(
    "pattern", ["BloodImage_0000{}", "IMG_242{}", "00{}", "wireframe_{}", "video_{}", "2024_05_0{}"]
)
def test_numbered_photos_are_no_group(pattern):
    yolo(*(f"data/{pattern.format(number)}.png" for number in range(3)))
    assert set(listed().groups.values()) == {None}


def test_cocos_videos_and_a_table_beside_the_labels_give_groups():
    images(*(f"data/{name}.png" for name in "abc"))
    entries = [{"file_name": f"{name}.png", "video_id": video} for name, video in zip("abc", (0, 0, 1), strict=True)]
    coco("data/a.json", entries, videos=[{"id": 0, "name": "dawn"}, {"id": 1, "name": "dusk"}])
    assert list(listed().groups.values()) == ["dawn", "dawn", "dusk"]
    write("data/sites.csv", "file,site\na.png,north\nc.png,south")
    assert list(listed().groups.values()) == ["north", "north", "south"]


def test_folders_are_groups_unless_they_are_kinds_of_image_or_the_splits_cut_across_them():
    yolo("sites/north/images/a.png", "sites/south/images/b.png")
    assert list(listed("sites").groups.values()) == ["north", "south"]
    yolo("kinds/cats/a.png", "kinds/negatives/b.png")
    assert set(listed("kinds", classes=("cat",)).groups.values()) == {None}
    yolo("cut/train/day/a.png", "cut/train/night/b.png", "cut/val/day/c.png")
    assert set(listed("cut").groups.values()) == {None}


def test_the_only_video_is_held_out_in_stretches():
    yolo(*(f"data/frame_{number}.png" for number in range(20)))
    assert list(listed().groups.values()) == [f"stretch {number // 2 + 1}" for number in range(20)]


def test_a_stray_photo_beside_a_video_is_not_all_that_can_be_held_out():
    yolo("data/photo.png", *(f"data/frame_{number}.png" for number in range(20)))
    assert list(listed().groups.values()) == [*(f"stretch {number // 2 + 1}" for number in range(20)), "photo.png"]


def test_the_only_video_is_refused_if_its_own_splits_alternate():
    yolo(*(f"data/{'train' if number % 4 else 'valid'}/frame_{number}.png" for number in range(20)))
    with pytest.raises(DataError, match=r"5 of the 5 scored frames.*named_splits=false.*shared_groups=true"):
        listed()
    assert len(set(listed(named_splits=False).groups.values())) == 10
    assert "from one video" in listed(shared_groups=True).said
    assert len(listed(folds=2).scenes) == 20  # val joins the folds


def test_the_only_video_may_come_in_stretches_and_its_training_part_is_still_held_out_in_stretches():
    yolo(*(f"data/{'train' if number < 20 else 'test'}/frame_{number}.png" for number in range(24)))
    groups = by_stem(listed().groups)
    assert [groups[f"frame_{number}"] for number in range(20)] == [f"stretch {n // 2 + 1}" for n in range(20)]
    assert groups["frame_20"] == "test stretch 1"


def test_splits_whose_frame_numbers_start_anew_are_other_videos():
    yolo(*(f"data/{split}/frame_{number}.png" for split in ("train", "valid") for number in range(4)))
    found = listed()
    assert (len(found.scenes), found.said) == (8, "")


def test_training_frames_of_a_scored_video_are_left_out_and_counted():
    yolo(*(f"data/train/{name}.png" for name in ("a_frame1", "b_frame1", "c_frame1", "c_frame2", "d")))
    yolo("data/valid/a_frame2.png", "data/test/b_frame2.png")
    found = listed()
    assert [name for name, split in by_stem(found.splits).items() if split == "train"] == ["c_frame1", "c_frame2", "d"]
    assert "2 of the 5 training images" in found.said
    assert len(listed(shared_groups=True).scenes) == len(listed(named_splits=False).scenes) == 7
    assert "a_frame1" in by_stem(listed(folds=2).splits)  # val joins the folds


def test_splits_that_share_most_videos_are_refused_with_both_remedies():
    yolo("data/train/a_frame1.png", "data/train/b_frame1.png", "data/valid/a_frame2.png", "data/valid/b_frame2.png")
    with pytest.raises(DataError, match=r"named_splits=false.*shared_groups=true"):
        listed()
    assert (
        len(listed(known={"classes": ["0"], "class_ids": [0], "format": "YOLO"}).scenes) == 2
    )  # a stored run can score it
