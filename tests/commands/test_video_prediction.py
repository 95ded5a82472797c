"""`treadle predict` on videos: as on the same pixels in PNGs, resumable, and clear about what it does not take."""

import csv
import json
import shutil
import signal
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import paths, processes
from support.photos import QUICK, class_folders, photo
from support.shapes import coco_shapes, shapes
from support.videos import cut_short, killed, noisy, numbered, write_lossless, write_video

from treadle._builtin_recipes.classify.recipe import Classify
from treadle._cli.main import app
from treadle._commands import video_model
from treadle._commands.stored import StoredRun
from treadle._commands.video_inputs import output_names
from treadle._commands.video_model import VideoModel
from treadle._run import staging
from treadle.vision import ImageDecoder
from treadle.vision.video import Video, VideoPredictor

pytestmark = pytest.mark.slow

STORED = paths.STORED / "format-1"


def prepare(recipe, count=6):
    """A trained `run`, a lossless `clip.mp4`, and its frames as PNGs in `new`."""
    shutil.copytree(STORED / recipe / "run", "run")
    write_frames([numbered(number) for number in range(count)])


def write_frames(frames):
    write_lossless("clip.mp4", frames)
    Path("new").mkdir()
    for number, pixels in enumerate(frames):
        Image.fromarray(pixels).save(f"new/{number:06d}.png")


def table(path):
    return list(csv.reader(Path(path).read_text().splitlines()))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def predict_both(run, *more, out="images"):
    """Return the video's table without its first columns, which must have the video, the frame and the time."""
    run("predict", "run", "new", "--out", out, *more)
    run("predict", "run", "clip.mp4", "--out", "out", *more)
    rows = table("out/predictions.csv")
    assert [row[:3] for row in rows] == [
        ["video", "frame", "seconds"],
        *(["clip.mp4", str(number), str(number / 25)] for number in range(6)),
    ]
    return [row[3:] for row in rows]


@pytest.mark.parametrize("recipe", ["photos", "slim"])
def test_classify_gives_a_frame_what_it_gives_its_png(run, recipe):
    prepare(recipe)
    rows = predict_both(run)
    assert rows == [row[1:] for row in table("images/predictions.csv")]
    assert len(set(map(tuple, rows))) > 2


def test_an_ensemble_gives_a_frame_what_it_gives_its_png(run):
    class_folders("data")
    run("train", "classify", "data", "--out", "run", *QUICK, "folds=2")
    write_frames([numbered(number) for number in range(6)])
    assert predict_both(run) == [row[1:] for row in table("images/predictions.csv")]


def test_segment_gives_a_frame_the_mask_and_the_shares_of_its_png(run):
    prepare("segment")
    assert predict_both(run) == [row[1:] for row in table("images/shares.csv")]
    with tarfile.open("out/predictions-clip-masks.tar") as archive:
        masks = {member.name: archive.extractfile(member).read() for member in archive}
    assert masks == {path.name: path.read_bytes() for path in Path("images/masks").glob("*.png")}


def test_keypoints_writes_deeplabcut_s_table_for_a_video(run):
    prepare("keypoints")
    rows = predict_both(run, out="images.csv")
    assert Path("out/predictions-clip-deeplabcut.csv").read_bytes() == Path("images.csv").read_bytes()
    assert rows[1:] == [row[1:] for row in table("images.csv")[3:]]


def test_reid_gives_a_frame_the_embedding_and_the_identity_of_its_png(run):
    prepare("reid")
    predict_both(run)
    assert np.array_equal(np.load("out/predictions-clip-embeddings.npy"), np.load("images/embeddings.npy"))
    Path("gallery").mkdir()
    for name, number in {"ann": 0, "bob": 5}.items():
        Image.fromarray(numbered(number)).save(f"gallery/{name}.png")
    rows = predict_both(run, "gallery=gallery", "threshold=0.5")
    assert (rows[1][0], rows[6][0]) == ("ann", "bob")
    for row, expected in zip(rows[1:], table("images/identities.csv")[1:], strict=True):
        assert row[:2] + row[3:] == expected[1:3] + expected[4:]
        assert float(row[2]) == pytest.approx(float(expected[3]), abs=1e-5)


@pytest.mark.parametrize("more", [[], ["folds=2"]])
def test_detect_gives_a_frame_the_boxes_and_the_counts_of_its_png(run, more):
    coco_shapes()
    settings = "model=small", "image_size=64", "width=8", "scale=1", "epochs=4", "batch_size=2", "lr=0.01"
    run("train", "detect", "data", "--out", "run", *settings, *more)
    write_frames([shapes(seed)[0].astype(np.uint8) for seed in range(3)])
    run("predict", "run", "new", "--out", "images", "confidence=0.01")
    run("predict", "run", "clip.mp4", "--out", "out", "--video", "confidence=0.01")
    expected = table("images/predictions.csv")
    rows = table("out/predictions.csv")
    assert [row[3:] for row in rows] == [row[1:] for row in expected]
    assert [int(row[1]) for row in rows[1:]] == [int(Path(row[0]).stem) for row in expected[1:]] != []
    counts = table("out/predictions-clip-counts.csv")
    assert [row[2:] for row in counts] == [row[1:] for row in table("images/predictions-counts.csv")]
    assert len(list(Video(Path("out/predictions-clip.mp4")).frames())) == 3


class Brightness(VideoPredictor):
    def dataset(self, frames):
        decode = ImageDecoder({"bands": 3, "ranges": None})
        return [torch.from_numpy(decode(frame)[0, ::8, 0].copy()) for frame in frames]

    def columns(self):
        return ["bar"]

    def rows(self, prediction):
        return prediction.nonzero().tolist()


def test_a_recipe_s_own_predictor_may_give_any_number_of_rows(run, refused, monkeypatch):
    prepare("photos", 4)
    monkeypatch.setattr(Classify, "VideoPredictor", None)
    assert "has a VideoPredictor" in refused("predict", "run", "clip.mp4")
    monkeypatch.setattr(Classify, "VideoPredictor", Brightness)
    monkeypatch.setattr(Classify, "prediction_forward", lambda self, dataset: lambda model, batch: batch)
    run("predict", "run", "clip.mp4", "--out", "bars.csv")
    assert [(row[1], row[3]) for row in table("bars.csv")[1:]] == [("1", "0"), ("2", "1"), ("3", "0"), ("3", "1")]
    monkeypatch.setattr(Classify, "prediction_forward", lambda self, dataset: lambda model, batch: {"bars": batch})
    assert "one item for each frame" in refused("predict", "run", "clip.mp4", "--out", "bars.csv")


def open_model():
    stored = StoredRun.open(Path("run"))
    return VideoModel(stored, stored.config)


def test_a_box_within_a_frame_gives_the_pose_of_that_box_in_its_png(run):
    prepare("keypoints")
    Path("new/boxes.json").write_text(json.dumps([{"image_id": 3, "bbox": [8, 4, 30, 40], "score": 1}]))
    run("predict", "run", "new/boxes.json", "--out", "poses.json")
    video = Video(Path("clip.mp4"))
    (pose,) = open_model().predict_boxes(video, [(next(video.frames(3)), (8, 4, 38, 44))])
    expected = np.reshape(json.loads(Path("poses.json").read_text())[0]["keypoints"], (-1, 3))
    assert np.allclose(pose[:, :2], expected[:, :2], atol=1e-2)


def test_a_box_within_a_frame_gives_the_embedding_of_that_crop(run):
    prepare("reid")
    Image.fromarray(numbered(3)[4:44, 8:38]).save("crop.png")
    run("predict", "run", "crop.png", "--out", "out")
    video = Video(Path("clip.mp4"))
    embeddings = open_model().predict_boxes(video, [(next(video.frames(3)), (8, 4, 38, 44))])
    assert torch.equal(torch.stack(embeddings), torch.from_numpy(np.load("out/embeddings.npy")))


def test_stretches_fit_in_memory_and_are_the_same_after_a_resume(monkeypatch):
    video = Video(write_video("long.mp4", 250))
    monkeypatch.setattr(video_model, "_MAX_BYTES_IN_STRETCH", 40 * 64 * 48 * 3)
    stretches = [[frame.index for frame in frames] for frames in video_model.stretches(video, 8, 0, 2)]
    assert [index for stretch in stretches for index in stretch] == list(range(0, 250, 2))
    assert max(map(len, stretches)) <= 40
    resumed = video_model.stretches(video, 8, stretches[1][-1] + 1, 2)
    assert [[frame.index for frame in frames] for frames in resumed] == stretches[2:]


def two_clips(out):
    """Each is saved in stretches of 2, 2 and 2 frames, and once more at its end."""
    return "predict", "run", "clip.mp4", "other.mkv", "--video", "batch_size=2", "--out", out


@pytest.mark.parametrize(
    ("recipe", "function", "calls"),
    [
        ("photos", "write_atomically", [1, 2, 2]),
        ("segment", "write_atomically", [5]),
        ("keypoints", "write_atomically", [7]),
        ("reid", "write_atomically", [5, 4]),
        ("reid", "rename", [3]),
    ],
)
def test_a_killed_prediction_of_videos_resumes_to_the_same_bytes(run, recipe, function, calls):
    prepare(recipe)
    write_video("other.mkv", noisy(6))
    run(*two_clips("whole"))
    for call in calls:
        assert processes.call(killed, staging.__name__, function, call, *two_clips("out")) == -signal.SIGKILL
    assert "Resuming after" in run(*two_clips("out"))
    assert contents("out") == contents("whole")
    assert [frame.seconds for frame in Video(Path("out/predictions-other.mp4")).frames()] == [n / 25 for n in range(6)]


def on_a_rank(*arguments):
    app(list(arguments), standalone_mode=False)


def test_two_processes_write_what_one_does_and_a_changed_video_starts_anew(run):
    prepare("photos")
    write_video("other.mkv", 6)
    assert processes.call(killed, staging.__name__, "write_atomically", 7, *two_clips("out")) == -signal.SIGKILL
    write_lossless("clip.mp4", noisy(6))
    processes.results_on(2, on_a_rank, *two_clips("out"))
    run(*two_clips("whole"))
    assert contents("out") == contents("whole")


def test_reported_fault_6_predict_keeps_the_frames_of_a_cut_off_video_and_says_so(run, refused):
    prepare("photos", 1)
    cut_short(write_video("cut.mkv", noisy(40), options={"bf": "0"}), 0.6)
    count = len(list(Video(Path("cut.mkv")).frames()))
    assert f"cut.mkv: It ends after {count} frames" in refused("predict", "run", "cut.mkv", "clip.mp4")
    assert [row[1] for row in table("run/predictions/predictions.csv")[1:]] == [*map(str, range(count)), "0"]
    _, cut, whole = table("run/predictions/predictions-videos.csv")
    assert (cut[5], "header says 1.60 s" in cut[6]) == (str(count), True)
    assert whole == ["clip.mp4", "clip", "64", "48", "25.0", "1", ""]
    with pytest.warns(match="cut.mkv: It ends after"):
        run("predict", "run", "cut.mkv", "skip_bad=true")


def test_every_nth_frame_of_a_folder_of_videos_with_outputs_among_them(run, refused):
    prepare("photos", 1)
    for name in ("a", "b"):
        write_video(f"clips/{name}/cam.mp4", 7)
    arguments = "predict", "run", "clips", "clips/a/cam.mp4", "--every", 3, "--video", "--out", "clips/found.csv"
    for _ in range(2):
        run(*arguments)
        rows = [row[:3] for row in table("clips/found.csv")[1:]]
        assert rows == [[f"clips/{name}/cam.mp4", str(n), str(n / 25)] for name in "ab" for n in (0, 3, 6)]
    assert [frame.seconds for frame in Video(Path("clips/found-b-cam.mp4")).frames()] == [0, 0.12, 0.24]
    write_video("clips/found-b-cam.mp4")
    before = contents("clips")
    assert "Treadle did not write" in refused(*arguments)
    assert contents("clips") == before


def test_videos_get_distinct_names():
    assert output_names([Path("x/a.mp4"), Path("x/b.mp4")]) == ["a", "b"]
    assert output_names([Path("x/a.mp4"), Path("x/A.avi")]) == ["1-a", "2-A"]


def test_a_folder_of_images_stands_for_its_images_and_a_mix_is_refused(run, refused):
    prepare("photos", 2)
    shutil.copy("clip.mp4", "new")
    assert "Left out 1 video(s)" in run("predict", "run", "new", "--out", "out")
    assert [row[0] for row in table("out/predictions.csv")] == ["file", "new/000000.png", "new/000001.png"]
    assert "in two commands" in refused("predict", "run", "new", "clip.mp4")
    assert "clip.mp4 is named like a video" in run("predict", "run", "new", "clip.mp4", "skip_bad=true")
    assert "are for videos" in refused("predict", "run", "new", "--video")
    assert "images are needed here" in refused("predict", "run", "clip.mp4", "--least-sure", 1)
    assert "must be a .csv file" in refused("predict", "run", "clip.mp4", "--out", "clip.mp4")


def test_a_bad_video_is_refused_before_any_is_predicted_or_else_skipped(run, refused):
    prepare("photos", 2)
    photo("still.png", (9, 9, 9))
    Path("still.png").rename("bad.mp4")
    assert "bad.mp4 is not a video" in refused("predict", "run", "clip.mp4", "bad.mp4", "--out", "out")
    assert not Path("out").exists()
    assert "1 video(s) cannot be used" in run("predict", "run", "bad.mp4", "clip.mp4", "--out", "out", "skip_bad=true")
    assert len(table("out/predictions.csv")) == 3


def test_handpose_refuses_a_video(refused):
    prepare("handpose", 1)
    assert "needs files of depths" in refused("predict", "run", "clip.mp4")


def test_a_run_on_16_bit_images_refuses_a_video(run, refused):
    for number in range(12):
        Path(f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(number).integers(0, 4000, (32, 32), np.uint16)
        Image.fromarray(values).save(f"data/{number % 2}/{number}.png")
    run("train", "classify", "data", "--out", "run", *QUICK)
    assert "trained on images of uint16" in refused("predict", "run", write_video("clip.mp4"))
