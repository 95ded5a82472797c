"""`predict` survives a kill, and every output leaves the user's files alone and stays out of the data."""

import csv
import errno
import hashlib
import os
import resource
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support import paths, processes
from support.photos import QUICK, class_folders, command_in_child, photo
from support.subjects import hands

from treadle._builtin_recipes.classify.settings import ClassifySettings
from treadle._builtin_recipes.reid import outputs as reid_outputs
from treadle._cli.main import app
from treadle._commands import predicting
from treadle._commands.untrusted_settings import DEFAULT_DISK_CACHE_MB
from treadle._run import staging
from treadle._vision.files import files_under

STORED = paths.STORED / "format-1"
RECIPES = ["photos", "segment", "keypoints", "reid", "handpose", "timeseries"]
IN_PARTS_OF_8 = "batch_size=1"
NOISY = """
import torch
from treadle.recipes import Recipe

class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.rand(3), index % 2

class Noisy(Recipe):
    def read(self, data):
        return {"train": Noise(), "val": Noise()}

    def model(self):
        return torch.nn.Linear(3, 2)

    def scoring(self):
        return {"loss": torch.nn.CrossEntropyLoss()}

    def unlabelled(self, inputs):
        return Noise()
"""


def prepare(recipe, count=18):
    """A trained `run`, and samples in `new`."""
    shutil.copytree(STORED / recipe / "run", "run")
    if recipe == "timeseries":
        shutil.copytree(STORED / recipe / "data", "new")
    elif recipe == "handpose":
        hands(count, "new")
    else:
        for number in range(count):
            photo(f"new/{number}.png", (number * 12, 90, 200 - number * 9), number)


def predict(*more, out="out"):
    return ["predict", "run", "new", "--out", out, IN_PARTS_OF_8, *more]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def visible(folder):
    return {name: content for name, content in contents(folder).items() if not name.startswith(".")}


def table(path):
    return list(csv.reader(Path(path).read_text().splitlines()))


def signalled(function, call, number, *arguments):
    """Run the command, and send it a signal just before that call of one of the staging's functions."""
    original = getattr(staging, function)
    calls = []

    def counting(*args, **options):
        calls.append(args)
        if len(calls) == call:
            os.kill(os.getpid(), number)
        return original(*args, **options)

    setattr(staging, function, counting)
    command_in_child(*arguments)


def kill_in_second_part(*arguments):
    """Its rows are written, but not yet counted."""
    assert processes.call(signalled, "write_atomically", 2, signal.SIGKILL, *arguments) == -signal.SIGKILL


def on_a_rank(*arguments):
    app(list(arguments), standalone_mode=False)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_killed_prediction_resumes_to_the_same_bytes(run, recipe):
    prepare(recipe)
    run(*predict(out="whole"))
    kill_in_second_part(*predict())
    assert not visible("out")
    assert "Resuming after 8 of" in run(*predict("workers=1"))
    assert contents("out") == contents("whole")
    assert not list(Path("out").glob("*partial"))


@pytest.mark.slow
def test_an_own_recipe_draws_the_same_after_a_kill_and_is_kept_from_its_outputs(capfd):
    Path("noisy.py").write_text(NOISY)
    Path("new").mkdir()
    recipe_option = "--recipe", "noisy.py"
    assert processes.call(command_in_child, *recipe_option, "train", "noisy", "new", "--out", "new/run") == 2
    assert processes.call(command_in_child, *recipe_option, "train", "noisy", "new", "--out", "run", "epochs=1") == 0
    assert processes.call(command_in_child, *recipe_option, *predict(out="new/a.csv")) == 2
    kill_in_second_part(*recipe_option, *predict())
    for out in ("out", "whole"):
        assert processes.call(command_in_child, *recipe_option, *predict(out=out)) == 0
    assert contents("out") == contents("whole")
    assert len({row[1] for row in table("out/predictions.csv")[1:]}) == 20
    assert not contents("new")


@pytest.mark.slow
def test_two_processes_go_on_where_one_was_terminated(run):
    prepare("segment")
    run(*predict(out="whole"))
    assert processes.call(signalled, "write_atomically", 2, signal.SIGTERM, *predict()) == 128 + signal.SIGTERM
    first = next(Path("out").rglob("0.png")).stat().st_mtime_ns
    processes.results_on(2, on_a_rank, *predict())
    assert contents("out") == contents("whole")
    assert Path("out/masks/0.png").stat().st_mtime_ns == first


@pytest.mark.slow
@pytest.mark.parametrize("change", ["image", "inputs", "setting", "weights", "damage"])
def test_a_prediction_starts_anew_if_anything_differs(run, change):
    prepare("photos")
    kill_in_second_part(*predict())
    more = ["precision=bf16"] if change == "setting" else []
    if change in ("image", "inputs"):
        photo("new/0.png" if change == "image" else "new/00.png", (0, 0, 0))
    if change == "damage":
        next(Path("out").rglob("predictions.csv")).write_text("file")
    best_model = predicting.best_model

    def loading(*arguments):
        model, which = best_model(*arguments)
        if change == "weights":
            [*model.parameters()][-1].data[0] += 1
        return model, which

    with patch.object(predicting, "best_model", loading):
        assert "Resuming" not in run(*predict(*more))
        run(*predict(*more, out="whole"))
    assert contents("out") == contents("whole")


@pytest.mark.slow
def test_old_and_new_files_never_lie_side_by_side(run):
    prepare("segment", 3)
    run(*predict())
    shutil.rmtree("new")
    for name in ("0", "sub/5"):
        photo(f"new/{name}.png", (250, 9, 9))
    Path("out/masks/notes.txt").write_text("mine")
    run(*predict(out="whole"))
    whole = visible("whole") | {"masks/notes.txt": b"mine"}
    assert processes.call(signalled, "rename", 4, signal.SIGKILL, *predict()) == -signal.SIGKILL
    assert "masks/0.png" in visible("out")
    assert visible("out").items() < whole.items()
    assert "Resuming" in run(*predict())
    assert visible("out") == whole


@pytest.mark.slow
def test_a_second_prediction_to_the_same_place_is_refused(refused):
    prepare("photos")
    process = processes.start(signalled, "write_atomically", 2, signal.SIGSTOP, *predict())
    processes.wait_until(lambda: any(Path("out").rglob("progress.json")))
    try:
        assert "Another command is writing" in refused(*predict())
    finally:
        process.kill()
    assert any(Path("out").rglob("progress.json"))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_file_that_the_user_made_or_edited_is_never_replaced(run, refused, recipe):
    prepare(recipe, 2)
    run(*predict())
    for name, content in visible("out").items():
        Path("out", name).write_bytes(content + b"\n")
        before = contents("out")
        assert "Treadle did not" in refused(*predict())
        assert contents("out") == before
        Path("out", name).write_bytes(content)
    run(*predict())
    next(Path("out").glob(".*.treadle")).unlink()
    assert "Treadle did not" in refused(*predict())


def test_a_strangers_record_deletes_nothing_outside_its_folder(run):
    prepare("photos", 1)
    Path("out").mkdir()
    user_file = Path("mine.txt")
    user_file.write_text("mine")
    lines = [f'{hashlib.sha256(b"mine").hexdigest()} "{name}"\n' for name in ("../mine.txt", user_file.absolute())]
    Path("out/.predictions.treadle").write_text("".join(lines))
    run(*predict())
    assert user_file.exists()


@pytest.mark.slow
def test_an_edited_picture_or_page_is_the_users(run, refused):
    shutil.copytree(STORED / "photos", ".", dirs_exist_ok=True)
    for arguments in (["check", "classify", "digits", "--out", "a.png"], ["report", "run", "--out", "a.html"]):
        run(*arguments)
        run(*arguments)
        with Path(arguments[-1]).open("ab") as file:
            file.write(b"my note")
        assert "was changed since" in refused(*arguments)


@pytest.mark.slow
def test_no_output_becomes_data(run):
    class_folders("data", 4)
    before = list(files_under(Path("data")))
    run("train", "classify", "data", "--out", "data/runs/a", *QUICK)
    run("check", "classify", "data", "--out", "data/red/sheet.jpg", *QUICK)
    run("report", "data/runs/a", "--curves", "data/charts")
    for out in ("data/predicted", "data/blue/labels.csv", "data"):
        assert "12 prediction(s)" in run("predict", "data/runs/a", "data", "--out", out)
    assert list(files_under(Path("data"))) == before
    assert "Found 3 classes" in run("check", "classify", "data", *QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_predictions_among_the_data_leave_its_score_alone(run, recipe):
    prepare(recipe, 2)
    shutil.copytree(STORED / recipe / "data", "data")
    before = run("evaluate", "run", "data", "--json")
    for out in ("data/predicted", "data/test", *([] if recipe == "segment" else ["data"])):
        run(*predict(out=out))
    assert run("evaluate", "run", "data", "--json") == before


def test_a_run_is_not_saved_among_its_data(refused):
    class_folders("pictures", 2)
    shutil.copytree(STORED / "photos/run", "trained")
    before = contents("pictures")
    for out in ("pictures", "pictures/red", "pictures/red/..", "."):
        assert "a folder of its own" in refused("train", "classify", "pictures", "--out", out)
    assert "is the data" in refused("sweep", "classify", "pictures", "--over", "lr=1,2", "--out", "pictures")
    assert "is the data" in refused("slim", "trained", "data=pictures", "--flops", "0.5", "--out", "pictures")
    assert contents("pictures") == before


def test_deeplabcuts_table_starts_each_row_with_a_frame_number(run):
    prepare("keypoints")
    run(*predict(out="a.csv"))
    assert [row[0] for row in table("a.csv")] == ["scorer", "bodyparts", "coords", *map(str, range(18))]
    assert table("a-frames.csv") == [["frame", "file"], *([str(n), str(Path(f"new/{n}.png"))] for n in range(18))]


def test_matches_found_in_pieces_are_those_of_the_whole_matrix(run, monkeypatch):
    monkeypatch.setattr(reid_outputs, "_EMBEDDINGS_AT_ONCE", 5)
    prepare("reid")
    run(*predict("matches=3"))
    embeddings = np.load("out/embeddings.npy")
    similarities = embeddings @ embeddings.T - 9 * np.eye(18)
    written_similarities = [float(row[3]) for row in table("out/matches.csv")[1:]]
    assert written_similarities == pytest.approx(-np.sort(-similarities)[:, :3].ravel(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has no say outside itself")
def test_pixels_meant_for_one_folder_go_to_no_other(run, refused):
    class_folders("data", 4)
    start = "train", "classify", "data", "--out", "run", *QUICK[:2], "cache_mb=0"
    run(*start, "epochs=1", "cache_dir=secure")
    assert "Give cache_dir=" in refused("resume", "run", "cache_disk_mb=9")
    run("replay", "run", "1")
    run("slim", "run", "--flops", "0.9")
    run(*start, "epochs=2", "extend=keep")
    run("resume", "run", "epochs=3", "extend=keep")
    run(*start, "epochs=4", "extend=keep")
    run("resume", "run", "epochs=5", "extend=keep", "cache_dir=again")
    assert {path.parts[0] for path in Path().rglob("*.pixels")} == {"secure", "again"}
    assert ClassifySettings().cache_disk_mb == DEFAULT_DISK_CACHE_MB


def with_small_files(*arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    command_in_child(*arguments)


@pytest.mark.slow
def test_a_failed_write_keeps_the_old_output_and_the_work_done(run):
    prepare("photos")
    run(*predict())
    before = visible("out")
    photo("new/more.png", (0, 0, 0))
    assert processes.call(with_small_files, *predict()) == 2
    assert visible("out") == before
    assert "Resuming" in run(*predict())


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "a.csv")


@pytest.mark.parametrize(
    ("failing", "cause"),
    [
        (lambda: torch.empty(2**58), "Out of memory"),
        (lambda: np.empty(2**58), "Out of memory"),
        (no_space, "a.csv: No space left"),
    ],
)
def test_a_failure_of_the_machine_is_one_line(refused, monkeypatch, failing, cause):
    prepare("photos", 1)
    monkeypatch.setattr(torch.nn.Conv2d, "forward", lambda *_: failing())
    (line,) = refused(*predict()).splitlines()
    assert cause in line


def with_dying_workers(number, *arguments):
    predicting._Part.__getitem__ = lambda *_: os.kill(os.getpid(), number)
    os.dup2(os.open("errors.txt", os.O_WRONLY | os.O_CREAT), 2)
    command_in_child(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "lack of memory"), (signal.SIGBUS, "shared memory")])
def test_a_worker_that_the_system_ends_is_one_line(number, cause):
    prepare("photos")
    assert processes.call(with_dying_workers, number, *predict("workers=1")) == 2
    errors = Path("errors.txt").read_text()
    assert "Traceback" not in errors
    assert cause in errors.splitlines()[-1]


def test_a_path_that_cannot_be_used_is_one_line(refused):
    prepare("photos", 1)
    for out in ("new/0.png/a.csv", "x" * 300):
        assert len(refused(*predict(out=out)).splitlines()) == 1


def test_a_run_beside_its_table_hides_only_its_own_files(run):
    images = class_folders("study/site/images", 4)
    rows = "".join(f"{path.relative_to('study/site')},{path.parent.name}\n" for path in images)
    Path("study/site/labels.csv").write_text(f"path,label\n{rows}")
    run("train", "classify", "study/site/labels.csv", "--out", "study/site", *QUICK)
    run("predict", "study/site", "study")
    assert len(table("study/site/predictions/predictions.csv")) == 1 + len(images)
    among_its_pictures = photo("study/site/pictures/predictions/mine.png", (1, 2, 3))
    assert set(files_under(Path("study"))) == {*images, among_its_pictures, Path("study/site/labels.csv")}


def test_corrected_and_copied_masks_are_the_users(run):
    prepare("segment", 3)
    run(*predict(out="tile"))
    assert not list(files_under(Path("tile")))
    shutil.copytree("tile/masks", "copy/masks")
    assert len(list(files_under(Path("copy")))) == 3
    corrected = photo("tile/masks/1.png", (1, 1, 1))
    assert list(files_under(Path("tile"))) == [corrected]


def test_a_shell_pattern_does_not_feed_predict_its_own_sheet(run):
    prepare("photos", 0)
    class_folders("new", 2)
    for _ in range(2):
        out = run("predict", "run", *Path("new/red").glob("*.jpg"), "--out", "new/red/p.csv")
    assert "p-sheet.jpg" in out.partition("Left out 1 file(s)")[2]
    assert len(table("new/red/p.csv")) == 1 + 2
