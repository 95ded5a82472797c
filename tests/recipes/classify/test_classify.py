"""The classify recipe, through the `treadle` command."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.metrics import accuracy_score, f1_score
from support import processes, tiny
from support.photos import COLOURS, QUICK, class_folders, command_in_child, photo
from support.scenes import save

import treadle
from treadle._builtin_recipes.classify.listing import list_samples
from treadle._builtin_recipes.classify.recipe import Classify
from treadle._builtin_recipes.classify.settings import ClassifySettings
from treadle._commands import config
from treadle.errors import DataError


def train(*more, data="data", out="run"):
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


def read_sets(data, *more):
    overrides = config.split_arguments(QUICK)[1] | config.split_arguments(more)[1]
    settings = config.for_training("classify", data, overrides).settings
    return Classify(settings, None, print).read(Path(data))


def read_csv(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_digits_reach_98_percent_on_the_held_out_split(run):
    out = run("train", "classify", "digits")
    (folder,) = Path("runs").iterdir()
    scores = json.loads(run("evaluate", folder, "--json"))
    assert scores["accuracy"] >= 0.98
    assert scores["samples"] == 355
    for text in (f"treadle resume {folder}", "best weights (epoch", "untrained", "always 3"):
        assert text in out


@pytest.mark.slow
def test_evaluate_and_predict_agree_with_scikit_learn(run):
    class_folders("data/train")
    files = class_folders("data/Test", 4, {"green": COLOURS["green"], "red": (130, 110, 40)}, first=10)
    files += [photo("data/Test/red/odd.png", COLOURS["blue"])]
    run(*train("epochs=8"))
    scores = json.loads(run("evaluate", "run", "--json"))
    run("predict", "run", *files, "--out", "new/labels.csv")
    rows = read_csv("new/labels.csv")
    truth = [file.parent.name for file in files]
    guesses = [row["label"] for row in rows]
    assert [row["file"] for row in rows] == list(map(str, files))
    assert (guesses[:4], guesses[-1]) == (["green"] * 4, "blue")
    assert scores["accuracy"] == accuracy_score(truth, guesses)
    assert scores["f1"] == pytest.approx(f1_score(truth, guesses, average="macro"))
    assert sum(float(rows[0][f"p_{name}"]) for name in COLOURS) == pytest.approx(1, abs=1e-4)
    assert Image.open("new/labels-sheet.jpg").width > 500
    assert json.loads(run("evaluate", "run", "data/Test", "--json")) == scores
    assert [json.loads(run("evaluate", "run", "--split", name, "--json"))["samples"] for name in ("train", "val")] == [
        27,
        3,
    ]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return tmp_path_factory.mktemp("unbroken") / "whole"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_the_command_resumes_on_the_same_bytes(run, number, whole):
    class_folders("data")
    photo("data/red/cut.jpg", COLOURS["red"]).write_bytes(b"\xff\xd8")
    settings = ("epochs=25", "checkpoint_every=3", "skip_bad=true", "ema=0.9")
    if not whole.exists():
        run(*train(*settings, out=whole))
    process = processes.start(command_in_child, *train(*settings, "workers=2"))
    processes.wait_until(lambda: any(path.name > "step-0000000005" for path in tiny.checkpoints("run")))
    os.killpg(process.pid, number)
    assert processes.finish(process) == (-number if number == signal.SIGKILL else 128 + number)
    photo("data/red/cut.jpg", COLOURS["red"])
    shutil.move("data", "moved")
    out = run("resume", "run", "data=moved", "workers=0", "cache_mb=0")
    assert "Resuming run" in out
    assert "1 unusable, skipped" in out
    assert tiny.result("run") == tiny.result(whole)
    assert Path("run/scores.json").read_text() == (whole / "scores.json").read_text()


@pytest.mark.slow
def test_changed_settings_are_refused_or_recorded(run, refused):
    class_folders("data")
    run(*train())
    assert "NOTHING TO TRAIN" in run(*train())
    assert "batch_size=8, not batch_size=4" in refused("resume", "run", "batch_size=4")
    assert "treadle resume run lr=0.5" in refused(*train("lr=0.5"))
    assert "extend=stretch" in refused("resume", "run", "epochs=3")
    assert "cannot be changed here" in refused("evaluate", "run", "image_size=32")
    run("resume", "run", "epochs=3", "extend=stretch", "lr=0.5")
    assert {"lr: 0.002 -> 0.5", "length: 2 epochs -> 3 epochs (schedule: stretch)"} <= {
        c["change"] for c in tiny.record()["changes"]
    }
    assert "NOTHING TO TRAIN" in run("resume", "run")
    photo("data/red/new.jpg", COLOURS["red"])
    assert "27 samples" in refused("resume", "run")


@pytest.mark.slow
def test_init_from_takes_a_run_with_other_classes_or_a_bare_networks_file(run):
    class_folders("data")
    class_folders("two", colours={"a": (0, 0, 0), "b": (255, 255, 255)})
    run(*train())
    assert "no weights that fit network.classifier.weight" in run(
        *train("init_from=run", "freeze=1", data="two", out="next")
    )
    first, second = (load_file(max(Path(folder, "weights").iterdir())) for folder in ("run", "next"))
    assert torch.equal(first["network.features.0.weight"], second["network.features.0.weight"])
    save_file(bare := timm.create_model("test_resnet").state_dict(), "bare.safetensors")
    run(*train("model=test_resnet", "image_size=32", "init_from=bare.safetensors", out="bare"))
    trained = load_file(tiny.checkpoints("bare")[-1] / "model.safetensors")
    assert torch.equal(trained["network.conv1.0.weight"], bare["conv1.0.weight"])
    assert torch.equal(trained["network.layer4.0.bn1.running_var"], bare["layer4.0.bn1.running_var"])
    assert not torch.equal(trained["network.layer4.0.conv1.weight"], bare["layer4.0.conv1.weight"])


@pytest.mark.slow
def test_only_the_first_start_needs_pretrained_weights(run, refused, monkeypatch):
    def create(name, pretrained, **options):
        if pretrained and not is_online:
            raise ConnectionError("no route")
        return create_model(name, **options)

    create_model = timm.create_model
    is_online = False
    monkeypatch.setattr(timm, "create_model", create)
    class_folders("data")
    assert "pretrained=false" in refused(*train("model=test_resnet"))
    is_online = True
    run(*train("model=test_resnet"))
    is_online = False
    run("resume", "run", "epochs=3", "extend=keep")
    run("evaluate", "run")
    run("predict", "run", "data/red")
    assert len(read_csv("run/predictions/predictions.csv")) == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["optimizer=sgd", "schedule=milestones", "milestones=1", "init=kaiming"],
        ["optimizer=rmsprop", "schedule=plateau", "patience=2", "monitor=f1", "init=xavier"],
        ["optimizer=adam", "schedule=one_cycle", "clip=1", "micro_batch=4", "precision=bf16"],
        ["schedule=polynomial", "freeze=0.5", "freeze_bn=true", "freeze_epochs=1"],
        ["model=resnet18", "pretrained=false", "batch_size=13", "schedule=constant"],  # one sample is left over
    ],
)
def test_the_common_settings_train(run, settings):
    class_folders("data")
    run(*train(*settings))
    first, last = (load_file(path / "model.safetensors") for path in tiny.checkpoints("run"))
    assert (tiny.record()["status"], tiny.same(first, last)) == ("finished", False)


@pytest.mark.slow
def test_litter_is_never_a_class_and_odd_names_stay_text(run):
    class_folders("data", colours={"<script>": (0, 0, 0), "=1+1": (255, 255, 255), "[bold]é": (255, 0, 0)})
    for name in (
        "Thumbs.db",
        ".DS_Store",
        "README.md",
        "=1+1/._1.jpg",
        "=1+1/Thumbs.db",
        "=1+1/notes.txt",
        "docs/README",
    ):
        Path("data", name).parent.mkdir(exist_ok=True)
        Path("data", name).write_text("text")
    for name in ("__MACOSX/a/1.jpg", ".ipynb_checkpoints/1.jpg", "=1+1/.ipynb_checkpoints/1.jpg"):
        photo(f"data/{name}", (0, 0, 0))
    assert "3 classes (<script>, =1+1, [bold]é). Images: 27 train, 3 val" in run(*train("epochs=8"))
    run("predict", "run", photo("=x.jpg", (255, 255, 255)), "--out", "out")
    assert list(read_csv("out/predictions.csv")[0].items())[:2] == [("file", "'=x.jpg"), ("label", "'=1+1")]
    for table in ("out/predictions.csv", "run/history.csv"):
        assert not any(name.startswith("=") for name in read_csv(table)[0])


def test_bad_input_exits_with_2_and_names_its_cause(refused):
    assert "data does not exist" in refused(*train())
    class_folders("data/train", colours={"red": (255, 0, 0)})
    assert "two classes or more" in refused(*train())
    files = class_folders("data/train")
    stray = photo("data/test/pink/1.jpg", (255, 0, 255))
    assert f"{stray} is labelled 'pink'" in refused(*train())
    stray.unlink()
    assert "Did you mean 'resnet18'" in refused(*train("model=resnet_18"))
    assert "not one of timm's" in refused(*train("model=hf-hub:a/b"))
    files[3].write_bytes(files[3].read_bytes()[: files[3].stat().st_size * 2 // 3])
    assert f"{files[3]} cannot be read" in refused(*train())
    assert not Path("run").exists()
    assert "it does not exist" in refused("resume", "run")
    tiny.trainer().fit(tiny.loader(), epochs=1)
    assert "made by a script" in refused("evaluate", "run")


def test_a_number_in_exponent_form_is_a_number_in_a_file_and_as_an_argument():
    Path("a.yaml").write_bytes(b"\xef\xbb\xbfrecipe: classify\r\nlr: 1e-3\r\nflip: no\r\nweight_decay: 0.5\r\n")
    settings = config.for_training("a.yaml", "data", config.split_arguments(["weight_decay=1e-3"])[1]).settings
    assert (settings.lr, settings.weight_decay, settings.flip) == (0.001, 0.001, False)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("lr: 1\nlr: 2", [], 'a.yaml, line 3: "lr" is set twice'),
        ("epohcs: 1", [], "a.yaml, line 2: There is no setting 'epohcs'. Did you mean 'epochs'?"),
        ("", ["batchsize=1"], "Did you mean 'batch_size'?"),
        ("", ["lr=1", "lr=2"], "lr is given twice"),
        ("lr: .nan", [], "line 2: lr=nan: Input should be a finite number"),
        ("", ["epochs=true"], "true and false do not fit"),
        ("", ["optimizer=lion"], "'adamw', 'adam', 'sgd' or 'rmsprop'"),
        ("lr: [1", [], "a.yaml, line"),
        ("lr: !!python/name:os.getcwd", [], "a.yaml, line 2"),
        ("", ["epochs", "3"], "written key=value"),
    ],
)
def test_bad_settings_fail_at_once(refused, text, arguments, message):
    Path("a.yaml").write_text(f"recipe: classify\n{text}")
    assert message in refused("train", "a.yaml", "data", *arguments)


@pytest.mark.slow
def test_help_lists_every_setting_without_importing_torch():
    outcome = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "treadle", "train", "--help"], capture_output=True, text=True
    )
    assert all(f"  {key}=" in outcome.stdout for key in ClassifySettings.model_fields)
    assert "lr=0.005" in outcome.stdout
    assert not {line.rpartition("|")[2].strip() for line in outcome.stderr.splitlines()} & {"torch", "numpy"}


TABLE = "path,label\nimg/1.png,café\nimg/2.png,dog\n"


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode("utf-8-sig"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.replace(",", ";").replace("\n", "\r\r\n").encode("cp1252"),
        TABLE.replace("/", "\\").replace(",", " , ").encode(),
        TABLE.partition("\n")[2].encode(),
        TABLE.replace("path,label", "Bild,Klasse").encode(),
        'My pets, 2026\n\n,Class,File Name,\n0,café,img/1.png,\n,,,\n1,"dog",img/2.png,\n'.encode(),
    ],
)
@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
def test_tables_as_people_save_them(content):
    files = [photo(f"data/img/{n}.png", (0, 0, 0)) for n in (1, 2)]
    Path("data/labels.csv").write_bytes(content)
    for source in ("data/labels.csv", "data"):
        assert [(s.image, s.label) for s in list_samples(Path(source), [])] == list(
            zip(files, ["café", "dog"], strict=True)
        )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("img/9.png,dog", "line 4: there is no file 'img/9.png'"),
        ("img/3.png,", "line 4: img/3.png has no label"),
        ("img/1.png,dog", "line 4: img/1.png is also on line 2"),
    ],
)
def test_a_bad_row_is_named_by_its_line(line, message):
    for n in (1, 2, 3):
        photo(f"img/{n}.png", (0, 0, 0))
    Path("labels.csv").write_text(TABLE + line, "utf-8")
    with pytest.raises(DataError, match=message):
        list_samples(Path("labels.csv"), [])


def test_a_split_column_is_never_taken_for_the_labels():
    Path("labels.csv").write_text(f"path,split\n{photo('1.png', (0, 0, 0))},train")
    with pytest.raises(DataError, match="needs columns called path and label"):
        list_samples(Path("labels.csv"), [])


def test_the_validation_split_is_seeded_and_keeps_groups_apart():
    rows = [f"{file},{file.parent.name},p{n // 2}" for n, file in enumerate(class_folders("data", 20))]
    Path("labels.csv").write_text("\n".join(["path,label,patient", *rows]))
    splits = []
    for seed in (0, 0, 1):
        sets = read_sets("labels.csv", "val_share=0.2", f"seed={seed}")
        splits.append([*sets["train"].samples, *sets["val"].samples])
    assert splits[0] == splits[1] != splits[2]
    assert sorted(s.label for s in splits[0] if s.split == "val") == sorted([*COLOURS] * 4)
    assert len({(s.group, s.split) for s in splits[0]}) == 30


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_class_may_be_called_train_or_be_spelt_in_an_old_encoding(run):
    class_folders("data", colours={"train": (0, 0, 0), os.fsdecode(b"caf\xe9"): (255, 255, 255)})
    assert "2 classes (café, train)" in run(*train())


@pytest.mark.parametrize("nothing", ["NA", "NaN", "#N/A"])
def test_a_mark_for_no_label_is_no_class(nothing):
    Path("labels.csv").write_text(f"path,label\n{photo('1.png', (0, 0, 0))},{nothing}")
    with pytest.raises(DataError, match=r"line 2: 1\.png has no label"):
        list_samples(Path("labels.csv"), [])


def test_folders_of_splits_are_never_taken_for_classes():
    for split in ("train", "test"):
        photo(f"data/{split}/1.png", (0, 0, 0))
    with pytest.raises(DataError, match="no folder per class"):
        list_samples(Path("data"), [])
    Path("data/train.csv").write_text("id,label\n1.png,cat")
    assert [(sample.image, sample.label) for sample in list_samples(Path("data"), [])] == [
        (Path("data/train/1.png"), "cat")
    ]
    Path("data/sample_submission.csv").write_text("id,label\n1.png,dog")
    with pytest.raises(DataError, match="Name the table"):
        list_samples(Path("data"), [])


def test_predict_replaces_its_own_table_and_no_other(run, refused):
    class_folders("data", 3)
    run(*train("epochs=1"))
    Path("labels.csv").write_text("file,label\n")
    assert "would overwrite" in refused("predict", "run", "data", "--out", "labels.csv")
    assert run("predict", "run", "data", "--out", "a.csv") == run("predict", "run", "data", "--out", "a.csv")


@pytest.mark.slow
def test_the_profiler_and_a_tracker_are_settings(run, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('track.db').resolve()}")
    class_folders("data", 12)
    run("train", "classify", "data", "--out", "run", *QUICK, "profile=true", "mlflow=pets")
    assert json.loads(Path("run/profile.json").read_text())["traceEvents"]
    client = mlflow.MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("pets").experiment_id])
    assert [point.step for point in client.get_metric_history(tracked.info.run_id, "val/loss")] == [4, 8]


def frames_with_defects(folder, count, first=0, width=120):
    """Every other frame has a dark spot at one end."""
    for number in range(first, first + count):
        rng = np.random.default_rng(number)
        pixels = rng.integers(100, 200, (40, width, 3), np.uint8)
        top, left = rng.integers(28), rng.choice([0, width - 12])
        if number % 2:
            pixels[top : top + 12, left : left + 12] = 0
        save(f"{folder}/{('good', 'defect')[number % 2]}/{number}.png", pixels)


@pytest.mark.slow
def test_defects_at_the_ends_of_the_frame_are_found(run):
    frames_with_defects("data/train", 40)
    frames_with_defects("data/test", 20, first=40)
    run(*train("image_size=32", "epochs=10", "copies=exact"))
    assert json.loads(run("evaluate", "run", "--json"))["accuracy"] >= 0.95
    assert treadle.load("run").about["preprocessing"]["size"] == [32, 32]


@pytest.mark.parametrize(("framing", "is_seen"), [("whole", True), ("centre", False)])
def test_the_ends_are_cut_off_only_on_request(framing, is_seen):
    frames_with_defects("data", 20)
    for dataset in read_sets("data", f"framing={framing}", "crop=1", "colour=0", "copies=exact").values():
        treadle.seed(0)
        darkest = [dataset[index][0].min() for index, label in enumerate(dataset.labels) if label == 0]
        assert np.mean(np.array(darkest) < 60) == 1 if is_seen else np.mean(np.array(darkest) < 60) < 0.5


def test_long_frames_get_an_input_of_their_shape():
    frames_with_defects("data", 8, width=640)
    assert read_sets("data", "image_size=128", "copies=exact")["val"][0][0].shape == (32, 512, 3)
    assert read_sets("data", "image_size=128", "copies=exact", "aspect=1")["val"][0][0].shape == (128, 128, 3)


def test_a_resume_may_change_the_decay_of_the_ema_but_not_what_is_monitored(run, refused):
    class_folders("data", 4)
    command = "train", "classify", "data", *QUICK, "--out", "run"
    run(*command, "ema=0.5")
    assert "treadle resume run ema=0.9" in refused(*command, "ema=0.9")
    assert "ema=0.5, not ema=none. Set it back, or branch from it" in refused("resume", "run", "ema=none")
    assert "Changed ema: 0.5 -> 0.9" in run("resume", "run", "ema=0.9", "epochs=3", "extend=keep")


@pytest.mark.slow
def test_slim_goes_on_without_a_replaced_image_when_it_is_given_skip_bad(run, refused):
    images = class_folders("data", 6)
    run("train", "classify", "data", *QUICK, "--out", "run")
    photo(images[0], (9, 9, 9))
    slim = "slim", "run", "--channels", "0.5", "--sparse-epochs", "0"
    assert "skip_bad=true" in refused(*slim)
    assert "went bad or missing" in run(*slim, "skip_bad=true")
