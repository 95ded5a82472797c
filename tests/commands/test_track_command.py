"""`treadle track`: its files, as their own tools read them; resuming; and what it refuses."""

import csv
import json
import shutil
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sleap_io
import torch
from PIL import Image
from support import paths, processes
from support.photos import command, command_in_child
from support.scenes import save, train
from support.shapes import coco_shapes, shapes
from support.videos import cut_short, killed, noisy, with_display_matrix, write_lossless, write_video

from treadle._commands import tracking, tracking_outputs, video_model
from treadle._commands.stored import StoredRun
from treadle._commands.video_model import VideoModel
from treadle._run import staging
from treadle._tracking import deeplabcut, sleap
from treadle.vision.video import Video

pytestmark = pytest.mark.slow

KEYPOINTS = paths.STORED / "format-1/keypoints/run"
REID = paths.STORED / "format-1/reid/run"
ANY_BOX = ["confidence=0.01", "batch_size=2"]
"""The barely trained detector then finds something in each frame, and a stretch has few frames."""


@pytest.fixture(scope="module")
def detect(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detect")
    coco_shapes(folder=folder / "data")
    settings = ["model=small", "width=16", "epochs=12", "validate_every=12", "lr=0.01", "image_size=64", "batch_size=2"]
    assert processes.call(command_in_child, "train", "detect", folder / "data", "--out", folder / "run", *settings) == 0
    return folder / "run"


def two_subjects():
    """In 6 frames, one stands at the left. The other is at the right from frame 1. Frames 3 and 5 are empty."""
    write_lossless("clip.mp4", 6)
    rows = [f"{frame + 1},1,4,8,20,30,0.9,-1,-1,-1" for frame in (0, 1, 2, 4)]
    rows += [f"{frame + 1},2,40,10,16,20,0.75,-1,-1,-1" for frame in (1, 2, 4)]
    Path("boxes.txt").write_text("\n".join(rows))
    return "track", "boxes.txt", "clip.mp4", "--subjects", 2, "--out", "out"


def table(path="out/clip-tracks.csv"):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).iterdir()}


def deeplabcut_table():
    return pd.read_csv("out/clip-deeplabcut.csv", header=[0, 1, 2, 3], index_col=0)


def test_the_table_and_the_mot_file_have_each_subject_in_each_frame(run):
    run(*two_subjects())
    assert Path("out/clip-tracks.csv").read_text().splitlines()[:4] == [
        "frame,seconds,track,class,confidence,xmin,ymin,xmax,ymax",
        "0,0.0,1,,0.9,4.0,8.0,24.0,38.0",
        "1,0.04,1,,0.9,4.0,8.0,24.0,38.0",
        "1,0.04,2,,0.75,40.0,10.0,56.0,30.0",
    ]
    assert sorted(np.loadtxt("out/clip-mot.txt", delimiter=",").tolist()) == sorted(
        np.loadtxt("boxes.txt", delimiter=",").tolist()
    )


def test_without_poses_the_centre_is_the_one_point(run):
    run(*two_subjects())
    expected = np.full((6, 2, 1, 3), np.nan)
    expected[[0, 1, 2, 4], 0] = 13.5, 22.5, 0.9
    expected[[1, 2, 4], 1] = 47.5, 19.5, 0.75
    frame = deeplabcut_table()
    assert frame.columns.names == ["scorer", "individuals", "bodyparts", "coords"]
    assert frame.columns[3] == ("treadle", "track_2", "centre", "x")
    np.testing.assert_array_equal(frame, expected.reshape(6, -1))
    labels = sleap_io.load_slp("out/clip-tracks.slp", open_videos=False)
    assert [track.name for track in labels.tracks] == ["track_1", "track_2"]
    assert Path(labels.video.filename).samefile("clip.mp4")
    np.testing.assert_allclose(labels.numpy(return_confidence=True)[:5], expected[:5], rtol=1e-6)


def test_each_subject_gets_the_pose_of_its_box_in_all_formats(run, monkeypatch):
    monkeypatch.setattr(sleap, "_FRAMES_IN_BLOCK", 3)
    run(*two_subjects(), "--keypoints", KEYPOINTS)
    stored = StoredRun.open(KEYPOINTS)
    joints = stored.facts["joints"]
    video = Video(Path("clip.mp4"))
    (pose,) = VideoModel(stored, stored.config).predict_boxes(video, [(next(video.frames(4)), (40, 10, 56, 30))])
    from_table = [[float(table()[-1][f"{joint}_{axis}"]) for axis in "xy"] for joint in joints]
    np.testing.assert_allclose(from_table, pose[:, :2], atol=0.01)
    np.testing.assert_array_equal(deeplabcut_table().loc[4, ("treadle", "track_2", joints[1])][:2], from_table[1])
    labels = sleap_io.load_slp("out/clip-tracks.slp", open_videos=False)
    assert labels.skeleton.node_names == joints
    assert labels.skeleton.edge_inds == list(map(tuple, stored.facts["limbs"]))
    assert (labels[-1].frame_idx, labels[-1][1].track.name) == (4, "track_2")
    np.testing.assert_array_equal(labels[-1][1].numpy(), from_table)


def test_the_video_shows_each_box_in_its_tracks_colour(run):
    run(*two_subjects(), "--video")
    frames = [frame.pixels.astype(int) for frame in Video(Path("out/clip-tracks.mp4")).frames()]
    assert len(frames) == 6
    changes = abs(frames[2] - frames[3]).sum(2)  # the picture is 7.5 times as large
    assert changes[283:288, 100].max() > 40 > changes[295:, 100].max()
    assert abs(frames[2][52, 31] - frames[2][67, 301]).sum() > 150  # the tags


def test_appearance_keeps_the_ids_of_subjects_that_change_places_unseen(run):
    frames = np.zeros((30, 48, 64, 3), np.uint8)
    frames[:, :, :32] = 230, 40, 40
    frames[:, :, 32:] = 40, 60, 220
    frames[20:] = frames[0, :, ::-1]
    write_lossless("clip.mp4", frames)
    rows = [f"{frame},-1,{left},4,20,30" for frame in (*range(1, 13), 30) for left in (10, 34)]
    Path("boxes.txt").write_text("\n".join(rows))
    for more, is_on_left in (([], True), (["--reid", REID], False)):
        run("track", "boxes.txt", "clip.mp4", "--subjects", 2, "--out", "out", *more)
        assert (float(table()[-2]["xmin"]) < 22) == is_on_left


def test_a_file_of_detections_needs_no_video_and_is_scored(capsys):
    two_subjects()
    outcome = command(capsys, "track", "boxes.txt", "--truth", "boxes.txt", "--json")
    scores = json.loads(outcome.out)
    assert (scores["frames"], scores["tracks"], scores["missed"], scores["mota"]) == (5, 2, 1, 6 / 7)
    assert "hota" in outcome.err
    assert table("tracks/boxes-tracks.csv")[0]["seconds"] == ""


def test_a_sleap_truth_scores_its_own_frames_and_their_poses(run, monkeypatch):
    joints = StoredRun.open(KEYPOINTS).facts["joints"]
    pose = torch.zeros(len(joints), 3)
    pose[1, :2] = torch.tensor([15, 24])
    monkeypatch.setattr(VideoModel, "predict_boxes", lambda self, video, boxes: [pose] * len(boxes))
    skeleton = sleap_io.Skeleton(["top", "bottom", joints[1]])
    instance = sleap_io.Instance.from_numpy(np.array([[6.0, 10], [21, 35], [12, 20]]), skeleton, sleap_io.Track("a"))
    frames = [
        sleap_io.LabeledFrame(sleap_io.Video(name, open_backend=False), number, [instance])
        for name, number in (("other.mp4", 3), ("clip.mp4", 0))
    ]
    sleap_io.Labels(frames).save("truth.slp")
    scores = json.loads(run(*two_subjects(), "--keypoints", KEYPOINTS, "--truth", "truth.slp", "--json"))
    assert (scores["mota"], scores["error_px"]) == (1, 5)


def test_a_run_s_detections_are_those_that_predict_gives(run, detect):
    write_lossless("clip.mp4", [shapes(0, share=1)[0]])
    run("predict", detect, "clip.mp4", "--out", "boxes", *ANY_BOX)
    predicted = table("boxes/predictions.csv")
    name = predicted[0]["class"]
    run("track", detect, "clip.mp4", "--out", "out", "--class", name, *ANY_BOX)
    expected = [row for row in predicted if row["class"] == name]
    for row, expected_row in zip(table(), expected, strict=True):
        assert row["class"] == name
        for column in ("confidence", "xmin", "ymin", "xmax", "ymax"):
            assert float(row[column]) == pytest.approx(float(expected_row[column]), abs=0.011)


def test_reported_fault_10_a_video_s_files_do_not_depend_on_the_other_videos(run, detect):
    write_lossless("clip.mp4", 3)
    write_video("other.mkv", noisy(4))
    run("track", detect, "clip.mp4", "--out", "alone", "--subjects", 3, *ANY_BOX)
    run("track", detect, "other.mkv", "clip.mp4", "--out", "out", "--subjects", 3, *ANY_BOX)
    assert contents("alone").items() < contents("out").items()
    assert table()[0]["track"] == table("out/other-tracks.csv")[0]["track"] == "1"


def test_reported_fault_8_memory_does_not_grow_with_the_video(run, detect, monkeypatch):
    boxes = torch.tensor([[4, 8, 24, 38, 0, 0.9], [40, 10, 56, 30, 0, 0.9]])
    monkeypatch.setattr(VideoModel, "predict", lambda self, video, frames: [boxes] * len(frames))
    monkeypatch.setattr(video_model, "_MAX_FRAMES_IN_STRETCH", 20)
    monkeypatch.setattr(sleap, "_FRAMES_IN_BLOCK", 20)
    follow = tracking.Follower.follow
    peaks = []

    def measured(*arguments):
        tracemalloc.start()
        follow(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    monkeypatch.setattr(tracking.Follower, "follow", measured)
    run("track", detect, *(write_video(f"{count}.mp4", count) for count in (1, 60, 600)), "--out", "out")
    assert len(table("out/600-tracks.csv")) == 1200
    assert peaks[2] < peaks[1] + 200_000


def test_reported_fault_8_a_killed_command_resumes_to_the_same_bytes(run, detect):
    write_lossless("clip.mp4", 6)
    write_video("other.mkv", 3)
    arguments = ["track", detect, "other.mkv", "clip.mp4", "--subjects", 3, "--video", *ANY_BOX]
    arguments += ["--keypoints", KEYPOINTS, "--reid", REID]
    run(*arguments, "--out", "unbroken")
    kills = [
        (staging.__name__, "write_atomically", 2),  # rows are appended, and not yet counted
        (tracking_outputs.__name__, "sync_file", 1),  # while the last files are made
        (staging.__name__, "rename", 4),  # while they are moved
        (staging.__name__, "write_atomically", 3),  # within the second video
    ]
    for kill in kills:
        assert processes.call(killed, *kill, *arguments, "--out", "out") == -signal.SIGKILL
    said = run(*arguments, "--out", "out")
    assert "other is already tracked" in said
    assert "Resuming clip after 4 frames" in said
    assert contents("out") == contents("unbroken")


def test_a_change_tracks_anew_and_replaces_all_of_the_old_files(run):
    arguments = two_subjects()
    run(*arguments, "--video")
    assert "already" not in run(*arguments, "confidence=0.8")
    assert {row["track"] for row in table()} == {"1"}
    assert not Path("out/clip-tracks.mp4").exists()
    Path("out/clip-mot.txt").unlink()
    assert "already" not in run(*arguments, "confidence=0.8")
    assert "already" in run(*arguments, "confidence=0.8")


def test_a_file_of_the_user_s_is_not_overwritten(run, refused):
    arguments = two_subjects()
    run(*arguments)
    Path("out/clip-tracks.slp").write_text("proofread")
    assert "would overwrite out/clip-tracks.slp" in refused(*arguments)
    assert Path("out/clip-tracks.slp").read_text() == "proofread"


def test_a_video_without_subjects_gives_files_that_open(run, detect):
    shutil.copytree(detect, "run")
    write_lossless("clip.mp4", 2)
    run("track", "run", "clip.mp4", "confidence=1", "--keypoints", KEYPOINTS, "--reid", REID, "--video")
    Path("run/tracks").rename("out")
    assert table() == []
    assert len(sleap_io.load_slp("out/clip-tracks.slp", open_videos=False)) == 0


def test_too_many_tracks_get_no_deeplabcut_table(run, monkeypatch):
    monkeypatch.setattr(deeplabcut, "MAX_TRACKS", 1)
    assert "no DeepLabCut table" in run(*two_subjects())
    assert not Path("out/clip-deeplabcut.csv").exists()


def test_a_damaged_video_is_tracked_as_far_as_it_decodes_and_fails_the_command(run, capsys):
    two_subjects()
    cut_short(write_video("clip.mkv", noisy(40)), 0.6)
    arguments = "track", "boxes.txt", "clip.mkv", "--out", "out", "--json"
    for _ in range(2):
        outcome = command(capsys, *arguments)
        assert (outcome.code, "clip.mkv: It " in outcome.err) == (2, True)
        assert 5 < len(deeplabcut_table()) == json.loads(outcome.out)["frames"] < 40
    with pytest.warns(match="for all frames that decode"):
        run(*arguments, "skip_bad=true")


def test_another_video_of_the_same_name_does_not_replace_the_tracks(run, refused, detect):
    for day in ("monday", "tuesday"):
        write_lossless(f"{day}/clip.mp4", 2)
    Path("monday/thumbnail.jpg").touch()
    run("track", detect, "monday", "--out", "out", *ANY_BOX)
    before = contents("out")
    assert "has the tracks of" in refused("track", detect, "tuesday", "--out", "out", *ANY_BOX)
    assert contents("out") == before
    run("track", detect, "monday", "tuesday", "--out", "out", *ANY_BOX)
    assert Path(json.loads(Path("out/tuesday-clip-tracks.json").read_text())["source"]).samefile("tuesday/clip.mp4")
    Path("monday").rename("moved")
    run("track", detect, "moved", "--out", "out", *ANY_BOX)


def test_a_phone_s_video_is_tracked_upright_and_at_its_true_times(run, detect):
    frames = [shapes(0, share=1)[0].astype(np.uint8)] * 3
    write_lossless("clip.mp4", frames)
    with_display_matrix(write_lossless("phone.mov", np.rot90(frames, axes=(1, 2)), times=[0, 33, 900]), 0, 1, -1, 0)
    run("track", detect, "clip.mp4", "phone.mov", "--out", "out", "--subjects", 1, *ANY_BOX)
    assert Path("out/phone-mot.txt").read_text() == Path("out/clip-mot.txt").read_text()
    assert [row["seconds"] for row in table("out/phone-tracks.csv")] == ["0.0", "0.033", "0.9"]


def frame_folder(folder, numbers=range(8, 14)):
    return [save(f"{folder}/t{number}.png", shapes(0, share=1)[0] + np.uint8(number)) for number in numbers]


def test_a_folder_of_frames_gives_the_tracks_of_a_video_of_them(run, detect):
    files = frame_folder("frames/clip")
    write_lossless("clip.mp4", [np.asarray(Image.open(file)) for file in files])
    more = ["--subjects", 2, "--keypoints", KEYPOINTS, "--reid", REID, "--video", *ANY_BOX]
    run("track", detect, "clip.mp4", "--out", "video", *more)
    run("track", detect, "frames/clip", "--fps", 25, "--out", "out", *more)
    assert len(table()) == 12
    assert table() == table("video/clip-tracks.csv")
    labels = sleap_io.load_slp("out/clip-tracks.slp")
    assert labels.video.filename == [str(file.absolute()) for file in files]
    np.testing.assert_array_equal(labels[2].image, Image.open(files[2]))


def test_a_killed_folder_of_frames_resumes_unless_a_frame_or_the_rate_changes(run, refused, detect):
    frame_folder("clip")
    arguments = ["track", detect, "clip", "--subjects", 2, *ANY_BOX, "--fps", 2, "--out"]
    run(*arguments, "unbroken")
    assert processes.call(killed, staging.__name__, "write_atomically", 3, *arguments, "out") == -signal.SIGKILL
    assert "Resuming clip after" in run(*arguments, "out")
    assert contents("out") == contents("unbroken")
    assert "already" in run(*arguments, "out")
    frame_folder("clip", [10])
    assert "already" not in run(*arguments, "out")
    assert "already" not in run(*arguments, "out", "--fps", 4)
    frame_folder("other/clip")
    assert "has the tracks of" in refused("track", detect, "other", "--fps", 2, "--out", "out")


def test_mot_sequences_have_their_own_names_and_rates(run, detect):
    for name, rate in (("MOT17-02", 10), ("MOT17-04", 4)):
        frame_folder(f"train/{name}/img1", [1, 2])
        Path("train", name, "seqinfo.ini").write_bytes(b"[Sequence]\r\nframeRate=%d\r\nseqLength=2\r\n" % rate)
    run("track", detect, "train", "--subjects", 1, "--out", "out", *ANY_BOX)
    assert [table(f"out/MOT17-0{number}-tracks.csv")[1]["seconds"] for number in (2, 4)] == ["0.1", "0.25"]


def test_a_microscope_s_16_bit_time_lapse_is_read_as_predict_reads_it(run, refused, detect):
    coco_shapes(6)
    for file in [*Path("data/images").iterdir(), *frame_folder("clip")]:
        save(file, np.asarray(Image.open(file))[..., 0].astype(np.uint16) * 8)
    run(*train("detect", "epochs=12", "validate_every=12", "width=16", "lr=0.01", "batch_size=2"))
    run("predict", "run", "clip/t8.png", "--out", "boxes", *ANY_BOX)
    run("track", "run", "clip", "--fps", 0.01, "--subjects", 1, "--video", "--out", "out", *ANY_BOX)
    assert table()[0]["confidence"] == table("boxes/predictions.csv")[0]["confidence"]
    assert table()[-1]["seconds"] == "500.0"
    *_, last = Video(Path("out/clip-tracks.mp4")).frames()
    assert last.seconds == pytest.approx(0.5)
    assert np.percentile(last.pixels, 95) > 150
    assert "of the type uint16" in refused("track", detect, "clip", "--fps", 1)


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("t9_mask.png", (96, 64), "t9_mask.png follows t9.png"),
        ("t9.jpg", (96, 64), "not one sequence"),
        ("t14.png", (64, 64), "is 64 x 64, and t8.png is 96 x 64"),
        ("t16.png", (96, 64), "missing after t13.png"),
    ],
)
def test_a_folder_that_is_no_whole_sequence_fails(refused, name, size, cause):
    two_subjects()
    frame_folder("clip")
    save(f"clip/{name}", shapes(0, size)[0])
    assert cause in refused("track", "boxes.txt", "clip", "--fps", 1)


def test_channels_are_no_frames_and_times_of_day_are(run, refused):
    two_subjects()
    for number in range(6):
        save(f"channels/t{number // 2}_c{number % 2}.png", shapes(0)[0])
        save(f"clip/cam1_2024-05-01_1{number // 2}-{number % 2 * 3}0-00.png", shapes(0)[0])
    assert "t1_c0.png follows t0_c1.png" in refused("track", "boxes.txt", "channels", "--fps", 1)
    assert "such as --fps 25" in refused("track", "boxes.txt", "clip")
    assert "6 frame(s)" in run("track", "boxes.txt", "clip", "--fps", 1)


@pytest.mark.parametrize("labelled", [range(1, 11), range(11, 21), range(1, 21, 2), [*range(1, 6), *range(16, 21)]])
def test_a_truth_of_some_frames_is_refused_until_the_others_are_explained(run, refused, labelled):
    for name, frames in (("boxes.txt", range(1, 21)), ("truth.txt", labelled)):
        Path(name).write_text("".join(f"{frame},1,4,8,20,30,1\n" for frame in frames))
    arguments = ["track", "boxes.txt", "--truth", "truth.txt", "--json"]
    assert "10 tracked box(es) lie in other frames" in " ".join(refused(*arguments).split())
    for unlabelled, expected in (("skip", (0, 1)), ("empty", (10, 0))):
        scores = json.loads(run(*arguments, "--unlabelled", unlabelled))
        assert (scores["false"], scores["mota"]) == expected


def test_a_track_that_just_outlasts_the_truth_is_false(run):
    for name, num_frames in (("boxes.txt", 101), ("truth.txt", 100)):
        Path(name).write_text("".join(f"{frame + 1},1,4,8,20,30,1\n" for frame in range(num_frames)))
    assert json.loads(run("track", "boxes.txt", "--truth", "truth.txt", "--json"))["false"] == 1


def test_the_truth_of_a_longer_video_gives_no_score(refused):
    Path("truth.txt").write_text("1,1,4,8,20,30,1\n9,1,4,8,20,30,1")
    assert "has 9 frames, and clip.mp4 only 6" in refused(*two_subjects(), "--truth", "truth.txt")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([REID, "clip.mp4"], "is a reid run, and RUN must be a detect run"),
        (["boxes.txt", "clip.mp4", "--keypoints", REID], "--keypoints must be a keypoints run"),
        (["boxes.txt", "clip.mp4", "--reid", KEYPOINTS], "--reid must be a reid run"),
        (["clip.mp4"], "The run comes first"),
        (["boxes.txt", "--video"], "Name the video"),
        (["boxes.txt", "gone.mp4"], "gone.mp4 does not exist"),
        (["boxes.txt", "boxes.txt"], "is not a video"),
        (["boxes.txt", "clip.mp4", "short.mp4"], "of one video"),
        (["boxes.txt", "short.mp4"], "goes up to frame 5, and short.mp4 has 2"),
        (["boxes.txt", "--truth", "boxes.txt", "--truth", "boxes.txt"], "a --truth for each"),
        (["boxes.txt", "--truth", "gone.txt"], "gone.txt"),
        (["boxes.txt", "--unlabelled", "skip"], "needs a --truth"),
        (["boxes.txt", "--class", "cat"], "no class"),
        (["boxes.txt", "confidence=0.95"], "The highest is 0.9"),
        (["boxes.txt", "clip.mp4", "--fps", "5"], "has its own times"),
        (["boxes.txt", "--fps", "nan"], "Invalid value for '--fps'"),
        (["boxes.txt", "epochs=3"], "takes confidence"),
        (["boxes.txt", "devices=2"], "one process"),
        (["boxes.txt", "--out", "tracks.csv"], "must be a folder"),
    ],
)
def test_bad_input_is_refused_with_its_cause(refused, arguments, cause):
    two_subjects()
    write_lossless("short.mp4", 2)
    assert cause in refused("track", *arguments)
    assert not list(Path("tracks").glob("[!.]*"))
