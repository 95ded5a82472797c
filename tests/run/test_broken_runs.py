"""Run folders that are damaged or a stranger's, the limits of every reader, and what differs on other systems."""

import errno
import io
import json
import os
import shutil
import struct
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from support import paths, tiny
from support.photos import command, photo
from support.scenes import scenes, train
from support.subjects import table
from torch import nn

import treadle
from treadle._builtin_recipes.handpose import frame
from treadle._builtin_recipes.keypoints.alphapose import read_alphapose
from treadle._builtin_recipes.keypoints.json_labels import load_json
from treadle._builtin_recipes.segment.legend_files import legends_in
from treadle._builtin_recipes.timeseries.table import header_of
from treadle._checkpoint import store, tensorfile
from treadle._checkpoint.manifest import encode_manifest
from treadle._cli.arguments import open_to_resume, open_to_use
from treadle._commands.slim_config import for_pruning
from treadle._commands.stored import StoredRun
from treadle._commands.sweeping import Sweep
from treadle._engine.callback_state import CallbackState
from treadle._formats import tables
from treadle._logging.log_files import LogFiles
from treadle._run import files, lock, metadata
from treadle.errors import DataError, RunError, SettingError, TreadleWarning

STORED = paths.STORED / "classify"
COMMANDS = ["resume", "evaluate", "predict x.jpg", "export", "slim --flops 0.5", "replay 1", "report", "runs"]
ELSEWHERE = {"cache_dir": "outside", "mlflow": "theirs", "wandb": "theirs"}


@pytest.fixture
def outside():
    """A run's files beside the run, which the test must leave as they are."""

    def content():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    shutil.copytree(STORED, "run")
    folder = shutil.copytree(STORED, Path("outside").resolve())
    before = content()
    yield folder
    assert content() == before


def fit(folder="run", epochs=1, **options):
    picture = tiny.At(1, lambda run: run.add_picture("a", np.zeros((2, 2), np.uint8)))
    trainer = tiny.trainer(run_dir=folder, callbacks=[picture], **options)
    return trainer.fit(tiny.loader(), tiny.loader(), epochs=epochs)


def edit(path, change):
    change(content := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(content))


def on_run(line):
    name, *rest = line.split()
    return name, "run", *rest


def test_a_link_or_a_pipe_in_place_of_anything_that_a_run_writes_is_refused():
    fit()
    trainer = tiny.trainer()
    paths = sorted(Path("run").rglob("*"))
    assert {"lock", "report.html", "pictures", "weights", "manifest.json", "log.txt"} <= {path.name for path in paths}
    uses = [lambda: treadle.load("run", trainer.model), lambda: trainer.load("best"), lambda: fit(epochs=2)]
    for path in paths:
        moved = path.rename("outside").resolve()
        for make, message in ((lambda link, to=moved: link.symlink_to(to), "is a link"), (os.mkfifo, "is neither")):
            make(path)
            for use in uses if path.name in ("lock", "tensorboard") else uses[:2]:
                with pytest.raises(RunError, match=f"{path} {message}"):
                    use()
            path.unlink()
        moved.rename(path)


@pytest.mark.parametrize("name", ["profile.json", "wandb", "predictions/masks", "slimming/sparse", "scores.json"])
def test_so_is_one_where_it_might_write(refused, outside, name):
    Path("run", name).parent.mkdir(exist_ok=True)
    Path("run", name).symlink_to(outside)
    for line in COMMANDS:
        assert f"run/{name} is a link" in refused(*on_run(line))


def test_a_checkpoint_that_is_named_alone_leads_nowhere_either(outside):
    (weights := tiny.checkpoints("run")[0] / "model.safetensors").unlink()
    weights.symlink_to(tiny.checkpoints(outside)[0] / "model.safetensors")
    with pytest.raises(RunError, match=r"model\.safetensors is a link"):
        tiny.trainer().load(weights.parent)
    os.mkfifo("pipe.safetensors")
    with pytest.raises(RunError, match="not a file"):
        tiny.trainer().load("pipe.safetensors")


def test_a_folder_of_runs_leads_nowhere(refused, outside):
    Path("sweep").mkdir()
    Path("sweep/001").symlink_to(outside)
    Sweep.planned("classify", "digits", {}, ["lr=0.1"], None).save(Path("sweep"))
    for name in ("resume", "report", "runs"):
        assert "sweep/001 is a link" in refused(name, "sweep")


def test_a_copy_made_of_hard_links_leaves_its_source_alone():
    fit("outside")
    shutil.copytree("outside", "run", copy_function=os.link)
    before = {path: path.read_bytes() for path in Path("outside").rglob("*") if path.is_file()}
    fit(epochs=2)
    assert tiny.logged(key="step") == [1, 2, 3, 4, 5, 6]
    assert {path: path.read_bytes() for path in before} == before


def test_the_users_own_links_are_left_alone():
    Path("scratch/wandb").mkdir(parents=True)
    for link in ("run", "scratch/data", "scratch/wandb/latest-run"):
        Path(link).symlink_to(Path("scratch").resolve())
    assert len(fit()) == 1


@pytest.mark.parametrize("key", ["files", "weights", "kept", "logs"])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_manifests_names_stay_within_the_run(outside, key, is_absolute):
    folder = tiny.checkpoints("run")[0]
    manifest = store.Checkpoint.verified(folder).manifest
    name = f"{outside if is_absolute else '../outside'}/steps.jsonl"
    manifest[key] |= {"best": name} if key == "kept" else {name: 0 if key == "logs" else "0"}
    (folder / "manifest.json").write_bytes(encode_manifest(manifest))
    if key == "logs":  # it is only asked for the sizes of the logs that a run has
        LogFiles(Path("run"), ["train"], store.Checkpoint.verified(folder).manifest["logs"], []).close()
        return
    with pytest.raises(RunError, match=f"manifest.json is damaged.*{key}.* should be a name that Treadle gives"):
        store.Checkpoint.verified(folder)


@pytest.mark.parametrize("model", ["hf-hub:a/b", "local-dir:outside", "../outside"])
def test_a_stored_model_is_one_of_timms_own(refused, outside, model):
    edit("run/run.json", lambda record: record["info"]["settings"].update(model=model))
    assert "not one of timm's" in refused("export", "run")


def test_stored_settings_name_no_other_place_or_service(run, refused, outside):
    edit("run/run.json", lambda record: record["info"]["settings"].update(ELSEWHERE, cache_mb=0))
    run("predict", "run", photo("a.jpg", (0, 0, 0)))
    assert treadle.load("run").predict("a.jpg")
    with pytest.warns(TreadleWarning, match="names cache_dir=outside mlflow=theirs wandb=theirs"):
        configs = open_to_resume(Path("run"), []).config, for_pruning(StoredRun.open(Path("run")), {})[0]
    assert {getattr(config.settings, key) for config in configs for key in ELSEWHERE} == {None}
    edit("run/run.json", lambda record: record["info"]["settings"].update(init_from="outside"))
    shutil.rmtree("run/checkpoints")
    assert "would start from init_from=outside" in refused("resume", "run")
    edit("run/run.json", lambda record: record["info"].update(recipe="reid", settings={"gallery": "outside"}))
    with pytest.warns(TreadleWarning, match="names gallery=outside"):
        assert open_to_use(Path("run"), []).config.settings.gallery is None


def test_stored_facts_name_no_path_and_a_class_stays_text_in_the_shares(run):
    scenes(6)
    run(*train("segment", "epochs=1"))
    facts = tiny.record()["info"]["facts"]
    facts |= {"suffix": "/../../../../outside.png", "classes": ["=1+1", *facts["classes"][1:]]}
    edit("run/run.json", lambda record: record["info"].update(facts=facts))
    run("predict", "run", photo("a.jpg", (0, 0, 0)))
    assert (Path("outside.png").exists(), Path("run/predictions/masks/a.png").exists()) == (False, True)
    assert Path("run/predictions/shares.csv").read_text().startswith("file,'=1+1,")


def test_a_checkpoint_sets_no_private_attribute_of_a_callback():
    callback = SimpleNamespace(_options={"project": "mine"})
    CallbackState("own", callback).load_state_dict({"values": {"_options": {"project": "theirs"}}, "in place": []})
    assert callback._options == {"project": "mine"}


def test_a_slimmed_run_does_not_narrow_a_head():
    def build(classes):
        return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, classes))

    options = {"run_dir": "run", "epochs": 1, "channels": 0.7, "loss": nn.CrossEntropyLoss(), "device": "cpu"}
    narrow = treadle.slim(build(3), tiny.sgd, tiny.loader(), tiny.loader(), **options)
    assert tiny.same(treadle.load("run", build(3)), narrow)
    with pytest.raises(SettingError, match=r"2\.bias is \(3,\) there and \(5,\) here"):
        treadle.load("run", build(5))


def test_a_stored_sweep_names_no_other_place_or_service():
    Sweep.planned("classify", "digits", ELSEWHERE | {"init_from": "outside"}, ["lr=0.1"], None).save(Path("sweep"))
    sweep = Sweep.find(Path("sweep"))
    with pytest.raises(SettingError, match="would start from init_from=outside"):
        sweep.configs({})
    with pytest.warns(TreadleWarning, match="names cache_dir=outside mlflow=theirs. "):
        settings = sweep.configs({"init_from": "outside", "wandb": "mine"})["001"].settings
    assert (settings.cache_dir, settings.mlflow, settings.wandb) == (None, None, "mine")


def test_git_is_not_run_within_a_run(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=b"abc\n"))
    assert metadata._git_commit() == "abc"
    Path("run.json").touch()
    assert metadata._git_commit() is None


def test_a_picture_is_read_only_as_a_jpeg_within_the_limit(capsys):
    fit()
    Image.new("L", (8, 8)).save(jpeg := io.BytesIO(), "JPEG")
    vast = jpeg.getvalue().replace(b"\x08\x00\x08\x00\x08\x01", b"\x08\x20\x00\x20\x00\x01")
    for start, cause in ((b"%!PS-Adobe-3.0 EPSF-3.0\n", "not a JPEG"), (vast, "it is over the limit of 50,000,000")):
        next(Path("run/pictures/a").iterdir()).write_bytes(start.ljust(2_000_000))
        assert f".jpg cannot be shown: {cause}" in report_warnings(capsys)


def report_warnings(capsys):
    code, _, text = command(capsys, "report", "run")
    assert code == 0
    return text


def test_damage_is_named_by_its_file_and_place(refused, capsys):
    fit()
    Path("run/hardest.json").write_text('{"val": [{"name": "a", "loss": "high"}]}')
    assert 'hardest.json is damaged, or was not written by Treadle: val/0/loss is "high"' in report_warnings(capsys)
    edit("run/run.json", lambda record: record["attempts"][0].update(threads=10**6))
    assert "attempts/0/threads is 1000000, but should be less than or equal to 4096" in refused("runs", "run")
    Path("run/run.json").write_text('{\n"format": }')
    assert "run.json is damaged at line 2, column 11" in refused("report", "run")


def hollow(path, size, start=b""):
    """A large file that takes no room on the disk."""
    Path(path).write_bytes(start)
    os.truncate(path, size)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", 100_000_001, "run.json is over the limit of 100,000,000 bytes"),
        ("sweep.json", 100_000_001, "sweep.json is over the limit of 100,000,000 bytes"),
        ("run.json", b"[" * 65 + b"]" * 65, "run.json is nested deeper than the limit of 64 levels"),
        ("run.json", b"[" * 100_000, "run.json is nested deeper than the limit of 64 levels"),
        ("steps.jsonl", 10**10, "steps.jsonl has a line that is over the limit of 10,000,000 bytes"),
        ("history.csv", 10**10, "history.csv has a line that is over the limit of 10,000,000 bytes"),
        ("pictures/" + "a/" * 65 + "b", b"", "nested deeper than the limit of 64 levels"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_runs_file_past_its_limit_is_refused(refused, outside, name, content, message):
    (path := Path("run", name)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, int):
        hollow(path, content)
    else:
        path.write_bytes(content)
    assert message in refused("resume" if name == "sweep.json" else "report", "run")


def test_a_sweep_has_at_most_a_thousand_runs(refused):
    for more, message in ((["seed=0..1000"], "grid of 1,001"), (["seed=0..9", "--random", "1001"], "1 to 1000")):
        assert message in refused("sweep", "classify", "digits", "--out", "a", "--over", *more)
    trial = {"recipe": "classify", "data": "digits", "settings": {}}
    Path("sweep.json").write_text(json.dumps({"keys": [], "trials": [trial] * 1001}))
    assert "it has 1,001 runs" in refused("resume", ".")


def nested(levels):
    return {"a": nested(levels - 1)} if levels else torch.ones(1)


def test_what_could_not_be_read_again_is_not_written(monkeypatch):
    path = Path("a.safetensors")
    circle = []
    tensorfile.write(path, nested(64))
    assert repr(tensorfile.read(path)) == repr(nested(64))
    circle.append(circle)
    for state in (nested(65), circle):
        with pytest.raises(SettingError, match="holds itself, or is nested over 64 levels"):
            tensorfile.write(path, state)
    with pytest.raises(RunError, match=r"run\.json is nested deeper"):
        fit(info=nested(64))
    monkeypatch.setattr(metadata, "MAX_FILE_BYTES", 100)
    with pytest.raises(RunError, match=r"run\.json would be over the limit"):
        fit()


def test_state_of_any_size_fits_the_header_that_safetensors_reads(monkeypatch):
    hollow("a.safetensors", 2 * tensorfile._MAX_HEADER_BYTES, struct.pack("<Q", tensorfile._MAX_HEADER_BYTES + 1))
    with pytest.raises(SafetensorError, match="too large"):
        safe_open("a.safetensors", "pt")
    monkeypatch.setattr(tensorfile, "_MAX_TREE_BYTES", 100)
    monkeypatch.setattr(tensorfile, "_MAX_HEADER_BYTES", 500)
    tensorfile.write(path := Path("a.safetensors"), state := {"history": list(range(1000)), "w": torch.ones(1)})
    assert repr(tensorfile.read(path)) == repr(state)
    with pytest.raises(SettingError, match="Stack the small ones"):
        tensorfile.write(path, list(torch.ones(50)))


def test_data_past_a_readers_limit_is_refused(refused):
    Path("line.csv").write_text("a\n" + "a," * 5_000_001)
    Path("cell.csv").write_text("a" * 131_073)
    Path("deep.json").write_text("[" * 100_000)
    Path("a.bin").write_bytes(struct.pack("<6i", 8193, 1, 0, 0, 1, 1) + bytes(4))
    hollow("zeros.csv", 10**10)
    os.mkfifo("pipe.csv")
    with h5py.File("a.h5", "w") as file:
        for key in ("imgname", "bndbox", "part"):
            file.create_dataset(key, (2**31 + 1,), "u1")
    for read, name, message in [
        (tables.read_rows, "line.csv", "line 2: it is over the limit of 10,000,000 characters"),
        (tables.read_rows, "cell.csv", r"line 1: field larger than field limit \(131072\)"),
        (tables.read_rows, "zeros.csv", "is not a text file"),
        (tables.read_rows, "pipe.csv", "not a file"),
        (header_of, table([range(10_001)], ",".join(f"c{n}" for n in range(10_001))), "over 10,000 columns"),
        (load_json, "deep.json", "nested too deeply"),
        (lambda path: read_alphapose(path, Path), "a.h5", "over 2 GB"),
        (frame._read_msra, "a.bin", ""),
    ]:
        with pytest.raises(DataError, match=f"{name}.*{message}"):
            read(Path(name))
    Path("classes.txt").write_text("a\nb\n".ljust(1_000_000))
    assert not list(legends_in(Path(), print))
    for text, message in [
        (" " * 100_001, "over 100,000 bytes"),
        ("a:\n" + "- " * 16, "line 2: the limits are 16 levels"),
        ("a: &a [1]\nb: [*a, *a]", "line 2: the limits are 16 levels, and aliases of single values only"),
    ]:
        Path("a.yaml").write_text(text)
        assert message in refused("train", "a.yaml", "data")


@pytest.mark.parametrize("name", ["my runs/été [1] *", *(["\udce9t\udce9"] if sys.platform == "linux" else [])])
def test_a_folder_may_have_any_name(run, name):
    fit(name)
    assert len(fit(name, epochs=2)) == 2
    treadle.load(name, tiny.linear())
    run("report", name)
    assert "finished" in run("runs", name, "--csv")


def test_no_name_in_a_run_is_one_that_windows_refuses():
    fit(ema=0.5, monitor=["val/loss", "val_ema/loss"])
    assert not [path for path in Path("run").rglob("*") if set(path.name) & set('<>:"\\|?*') or path.name[-1] in ". "]


def test_a_run_goes_through_with_what_windows_offers(monkeypatch):
    def replace(source, target, real=Path.replace):
        tries[source] += 1
        if tries[source] % 2:
            raise PermissionError(errno.EACCES, "It is being used by another process")
        return real(source, target)

    def open_no_folder(path, *args, real=os.open, **kwargs):
        if Path(path).is_dir() and not kwargs:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *args, **kwargs)

    def sync_only_what_is_writable(descriptor):
        os.write(descriptor, b"")

    fit("whole", epochs=2)
    tries = Counter()
    locks = []
    monkeypatch.setitem(sys.modules, "fcntl", None)
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(LK_NBLCK=2, locking=lambda *args: locks.append(args)))
    for module in (files, lock):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(files, "_RENAME_RETRY_SECONDS", [0])
    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(os, "open", open_no_folder)
    monkeypatch.setattr(os, "fsync", sync_only_what_is_writable)
    fit(epochs=2)
    assert (len(locks), tiny.result("run")) == (1, tiny.result("whole"))


def test_a_history_that_a_spreadsheet_holds_open_catches_up(monkeypatch):
    def open_unless_held(path, *args, real=Path.open, **kwargs):
        if path.name == "history.csv" and args == ("ab",) and held and held.pop():
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *args, **kwargs)

    fit("whole", epochs=3)
    held = [True]
    monkeypatch.setattr(Path, "open", open_unless_held)
    with pytest.warns(TreadleWarning, match="history.csv cannot be written"):
        fit(epochs=3)
    assert tiny.result("run") == tiny.result("whole")


def test_a_console_that_is_not_utf8_gets_every_list_as_plain_text(run, monkeypatch):
    fit("runs/é中", info={"note": "\x1b[2J\ud800"})
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
        for form in ([], ["--csv"], ["--json"]):
            run("runs", *form)
    text = console.buffer.getvalue().decode("cp1252")
    assert (text.count("finished"), text.count("é\\u4e2d"), "\x1b" in text) == (3, 3, False)
