"""SLEAP's files, against sleap-io."""

import json
import random
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from support.animals import (
    NODES,
    add_frame,
    add_prediction,
    picture,
    pose,
    project,
    save_project,
    sleap_io,
    write_clip,
)
from support.paths import SHARED_DATA
from support.scenes import needs_shared, save

from treadle.errors import DataError, SettingError
from treadle.recipes.files import files_under
from treadle.vision.decoding import read_bands, upright_size
from treadle.vision.poses import animal_boxes, pose_files, read_poses


def assert_as_sleap_io(path):
    poses = read_poses(path)
    labels = sleap_io().load_slp(str(path), open_videos=path.name.endswith(".pkg.slp"))
    assert (poses.joints, poses.limbs) == (labels.skeleton.node_names, labels.skeleton.edge_inds)
    assert set(map(frozenset, poses.mirror_pairs)) == set(map(frozenset, labels.skeleton.symmetry_names))
    for frame, expected in zip(poses.frames, labels.labeled_frames, strict=True):
        assert frame.number == expected.frame_idx
        assert [animal.track for animal in frame.animals] == [instance.track.name for instance in expected]
        np.testing.assert_array_equal([animal.points for animal in frame.animals], expected.numpy())
    return poses


def edit_table(path, name, column, row, value):
    with h5py.File(path, "a") as file:
        table = file[name][()]
        table[column][row] = value
        file[name][...] = table


def image_sequence(name="frames", clip=0):
    files = [f"data/{name}/{number}.png" for number in range(4)]
    for number, file in enumerate(files):
        save(file, picture(number, clip))
    return sleap_io().Video.from_filename(files)


@needs_shared
@pytest.mark.parametrize(("name", "missing"), [("two_flies", 258), ("three_flies", 580), ("ten_zfish", 0)])
def test_real_projects(name, missing):
    poses = assert_as_sleap_io(SHARED_DATA / "flies" / f"{name}.slp")
    assert sum(np.isnan(animal.points[:, 0]).sum() for frame in poses.frames for animal in frame.animals) == missing


@pytest.mark.parametrize(("version", "offset"), [(1.0, 0.5), (1.2, 0)])
def test_hidden_points_the_skeletons_order_and_the_old_half_pixel(version, offset):
    path = save_project(project(["clip.mov"]))
    edit_table(path, "points", "visible", 1, False)
    edit_table(path, "points", "x", 2, np.nan)
    with h5py.File(path, "a") as file:
        metadata = json.loads(file["metadata"].attrs["json"])
        metadata["nodes"].reverse()
        skeleton = metadata["skeletons"][0].get("nx_graph", metadata["skeletons"][0])
        for entry in skeleton["nodes"] + skeleton["links"]:
            entry.update({key: 3 - entry[key] for key in ("id", "source", "target") if key in entry})
        skeleton["links"].reverse()
        file["metadata"].attrs.update({"json": np.bytes_(json.dumps(metadata)), "format_id": version})
    poses = read_poses(path)
    assert (poses.joints, poses.limbs, poses.mirror_pairs) == (NODES, [(0, 1)], [("port", "starboard")])
    expected = pose(0, 0) - offset
    expected[1:3] = np.nan
    np.testing.assert_array_equal(poses.frames[0].animals[0].points, expected)


def test_peoples_instances_replace_predictions_and_predictions_are_no_labels():
    labels = project(["clip.mov"], count=1)
    frame = labels[0]
    frame[0].from_predicted = add_prediction(labels, frame, pose(30, 0))
    add_prediction(labels, frame, pose(40, 1), track=frame[1].track)
    add_prediction(labels, frame, pose(1, 1))  # labelled anew
    add_prediction(labels, frame, pose(50, 0))
    add_prediction(labels, add_frame(labels, 1), pose(1, 0))
    add_prediction(labels, add_frame(labels, 2, is_negative=True), pose(2, 0))
    add_frame(labels, 3)
    path = save_project(labels)

    labelled, empty = read_poses(path).frames
    np.testing.assert_array_equal([animal.points for animal in labelled.animals], [pose(0, 0), pose(0, 1)])
    np.testing.assert_array_equal([animal.points for animal in labelled.unconfirmed], [pose(50, 0)])
    assert (empty.number, empty.is_empty, empty.animals) == (2, True, [])
    assert [len(frame.animals) for frame in read_poses(path, predictions=True).frames] == [3, 1, 0]


@pytest.mark.parametrize(
    ("written", "here"),
    [
        ("C:\\Users\\me\\clip.mov", "data/clip.mov"),
        ("/gone/videos/clip.mov", "videos/clip.mov"),
        ("/gone/clip[1].mov", "data/deep/down/clip[1].mov"),
    ],
)
def test_a_video_that_has_moved_is_found(written, here):
    write_clip(here, 4)
    frame = assert_as_sleap_io(save_project(project([written]))).frames[2]
    assert np.array_equal(read_bands(frame.image), picture(2))


def test_videos_of_one_name_are_not_mixed_up():
    path = save_project(project(["/gone/day1/clip.mov", "/gone/day2/clip.mov"], count=1))
    write_clip("data/clip.mov", 1)
    with pytest.raises(DataError, match="may be either"):
        read_poses(path)
    write_clip("data/day1/clip.mov", 1)
    write_clip("data/day2/clip.mov", 1)
    assert [frame.video for frame in read_poses(path).frames] == ["day1/clip.mov", "day2/clip.mov"]


def test_a_sequence_of_images_that_has_moved():
    save_project(project([image_sequence()]))
    shutil.move("data", "moved")
    frames = read_poses(Path("moved/labels.slp")).frames
    assert [(frame.video, frame.image) for frame in frames] == [
        ("frames", Path(f"moved/frames/{number}.png")) for number in range(4)
    ]


@pytest.mark.parametrize("encoding", ["as it is", "opencv", "imageio"])
def test_embedded_frames_keep_their_numbers_videos_and_colours(encoding):
    videos = [image_sequence("a"), image_sequence("b", 1)]
    if encoding != "as it is":
        for clip in range(2):
            with h5py.File(f"data/{clip}.h5", "w") as file:
                file["frames"] = [picture(number, clip) for number in range(4)]
        videos = [sleap_io().Video.from_filename(f"data/{clip}.h5") for clip in range(2)]
    labels = project(videos)
    del labels.labeled_frames[:2]
    path = save_project(labels, "package/x.pkg.slp", embed="user", plugin=None if encoding == "as it is" else encoding)
    shutil.rmtree("data")
    frames = assert_as_sleap_io(path).frames
    assert len({frame.video for frame in frames}) == 2
    for frame, clip in zip(frames, [0, 0, 1, 1, 1, 1], strict=True):
        assert upright_size(frame.image) == (96, 64)
        assert np.array_equal(read_bands(frame.image), picture(frame.number, clip))
    assert list(path.parent.iterdir()) == [path]


def test_a_package_that_left_out_a_video():
    path = save_project(project([image_sequence("a"), image_sequence("b", 1)]), "x.pkg.slp", embed="user")
    with h5py.File(path, "a") as file:
        videos, frames = file["videos_json"][1:], file["frames"][4:]
        del file["videos_json"], file["frames"]
        file["videos_json"], file["frames"] = videos, frames
    assert np.array_equal(read_bands(assert_as_sleap_io(path).frames[0].image), picture(0, 1))


def test_an_hdf5_video_with_its_bands_first():
    with h5py.File("clip.h5", "w") as file:
        file["box"] = [picture(number).T for number in range(4)]
    video = sleap_io().Video.from_filename("clip.h5", dataset="box", input_format="channels_first")
    frame = read_poses(save_project(project([video]), "labels.slp")).frames[3]
    assert np.array_equal(read_bands(frame.image), picture(3))


def replace_with_link(file, name):
    file[name] = h5py.ExternalLink("other.slp", name)


def replace_with_soft_link(file, name):
    file["outside"] = h5py.ExternalLink("other.slp", "/")
    file[name] = h5py.SoftLink(f"/outside/{name}")


def replace_with_raw_file(file, name):
    file.create_dataset(name, (4, 9), "i1", external=[("other.slp", 0, 36)])


def replace_with_huge(file, name):
    file.create_dataset(name, (4, 2**40), "i1", chunks=(1, 1024))


@pytest.mark.parametrize("name", ["points", "video0/video"])
@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (replace_with_link, "is a link"),
        (replace_with_soft_link, "is a link"),
        (replace_with_raw_file, "in another file"),
        (replace_with_huge, "would unpack"),
    ],
)
def test_other_files_and_huge_arrays_are_refused(name, replace, message):
    path = save_project(project([image_sequence()]), "x.pkg.slp", embed="user")
    shutil.copy(path, "other.slp")
    with h5py.File(path, "a") as file:
        del file[name]
        replace(file, name)
    with pytest.raises(DataError, match=message):
        read_bands(read_poses(path).frames[0].image)


def test_damaged_files_are_read_or_refused_by_name():
    original = save_project(project([image_sequence()]), "x.pkg.slp", embed="user")
    path = Path("damaged.slp")
    rng = random.Random(0)
    refused = 0
    for _ in range(60):
        shutil.copy(original, path)
        with h5py.File(path, "a") as file:
            name = rng.choice(["frames", "instances", "points", "videos_json", "tracks_json", "video0/video", "json"])
            if name == "json":
                content = bytearray(file["metadata"].attrs["json"])
                content[rng.randrange(len(content))] = rng.choice(b'9-x"[')
                file["metadata"].attrs["json"] = np.bytes_(bytes(content))
            else:
                values = np.array(file[name][()].tolist()) if file[name].dtype == object else file[name][()]
                for _ in range(3):
                    values.reshape(-1).view(np.uint8)[rng.randrange(values.nbytes)] = rng.randrange(256)
                del file[name]
                file[name] = values
        if rng.random() < 0.1:
            path.write_bytes(path.read_bytes()[: rng.randrange(9000)])
        message = None
        try:
            for frame in read_poses(path).frames:
                read_bands(frame.image)
        except DataError as error:
            message = str(error)
        assert message is None or "damaged.slp" in message
        refused += message is not None
    assert 10 < refused < 60


def test_of_a_project_only_the_latest_labels_count():
    names = ["a.v9.slp", "a.v010.slp", "b.slp", "models/m/labels_gt.val.slp", "models/m/training_config.json"]
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert pose_files(list(files_under(Path()))) == [Path("a.v010.slp"), Path("b.slp")]


def test_boxes_have_a_margin_and_a_least_side():
    line = np.array([[10, 50], [110, 50], [np.nan, np.nan]])
    point = np.array([[7, 7], [np.nan, np.nan], [np.nan, np.nan]])
    assert (animal_boxes([line, point]) - 0.5).tolist() == [[0, 37.5, 120, 62.5], [-5.5, -5.5, 19.5, 19.5]]
    assert (animal_boxes([line, point], 40) - 0.5).tolist() == [[0, 30, 120, 70], [-13, -13, 27, 27]]
    with pytest.raises(SettingError, match="box_size"):
        animal_boxes([point])
