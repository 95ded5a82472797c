"""Reading, branching from and naming runs in a store, from the library and the command."""

import json
import sys
import traceback
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import tiny
from support.photos import class_folders
from support.stores import ROOT, URL, before_requests, on_machine, stored_index, stored_steps

import treadle
from treadle._remote.index import STATE_FOLDER
from treadle._remote.location import local_path
from treadle.errors import RunError, SettingError


def train(url=URL, epochs=2, from_checkpoint=None, **options):
    trainer = tiny.trainer(run_dir=url, **options)
    trainer.fit(tiny.loader(shuffle=True), tiny.loader(), epochs=epochs, from_checkpoint=from_checkpoint)
    return trainer


def tensors_read_by(function):
    reads = []
    before_requests(lambda operation, path: reads.append(path) if operation == "read" else None)
    function()
    before_requests(None)
    return {Path(path).relative_to(ROOT.absolute()).parts[0] for path in reads if path.endswith(".safetensors")}


@pytest.mark.slow
def test_readers_fetch_only_what_they_need(run):
    trained = train()
    on_machine("reader")
    assert not tensors_read_by(lambda: run("report", URL))
    assert not tensors_read_by(lambda: run("runs", "faulty://bucket"))
    model = tiny.linear()
    assert tensors_read_by(lambda: treadle.load(URL, model)) == {"weights"}
    assert tiny.same(model, trained.model)
    assert not tensors_read_by(lambda: treadle.load(URL, model))
    assert tensors_read_by(lambda: treadle.export_weights(URL, "last.safetensors", weights="last")) == {"checkpoints"}
    assert tiny.same(load_file("last.safetensors"), trained.model)
    assert Path("report.html").is_file()
    assert not list(Path("disks/reader").glob("*/views/*"))


def test_weights_load_by_the_names_that_the_store_lists():
    trained = train()
    Path("store/bucket/bare.safetensors").write_bytes(next(ROOT.glob("weights/step-0000000006*")).read_bytes())
    for path in (max(ROOT.glob("checkpoints/*")), max(ROOT.glob("weights/*")), Path("store/bucket/bare.safetensors")):
        reader = tiny.trainer()
        reader.load(f"faulty://{path.relative_to('store').as_posix()}")
        assert tiny.same(reader.model, trained.model)
    with pytest.raises(RunError, match=r"no checkpoint faulty://bucket/run/checkpoints/step-0000000001\..*0000000006"):
        reader.load(f"{URL}/checkpoints/step-0000000001")
    with pytest.raises(RunError, match="faulty://bucket/other is not a run: it does not exist"):
        treadle.load("faulty://bucket/other", tiny.linear())


@pytest.mark.slow
@pytest.mark.parametrize("branch", ["branch", "faulty://bucket/branch"])
def test_a_branch_ends_on_its_parents_bits_and_resumes_without_it(branch):
    train(epochs=3, pin_every=3, seed=7)
    expected = tiny.result(local_path(URL))
    on_machine("second")
    source = f"{URL}/checkpoints/step-0000000003"
    folder = train(branch, 3, source).run_dir
    for name in ("model.safetensors", "steps.jsonl", "history.csv"):
        assert tiny.result(folder)[name] == expected[name]
    assert tiny.record(folder)["parent"]["run"] == URL
    with pytest.raises(SettingError, match="was branched from step 3 of faulty://bucket/run, not from"):
        train(branch, 3, f"{URL}/checkpoints/step-0000000006")
    with pytest.raises(SettingError, match="in the folder that the branch would be saved in"):
        train(URL, 3, source)
    ROOT.rename("deleted")
    assert train(branch, 4, source).step == 12


@pytest.mark.slow
def test_a_checkpoint_in_a_store_can_be_pinned(run, refused):
    train()
    assert f"Pinned {URL}/checkpoints/step-0000000006" in run("pin", URL)
    for epochs in (3, 4, 5):
        train(epochs=epochs)
    assert stored_steps() == [6, 12, 15]
    on_machine("second")
    run("pin", URL, "--remove")
    on_machine("first")
    assert "no checkpoint to unpin" in refused("pin", URL, "--remove")
    train(epochs=6)
    assert stored_steps() == [15, 18]


@pytest.mark.slow
def test_the_commands_take_a_url(run):
    class_folders(Path("data"))
    settings = ["model=small", "epochs=1", "workers=0", "image_size=16", "device=cpu", "schedule=constant"]
    run("train", "classify", "data", "--out", "local", *settings)
    printed = run("train", "classify", "data", "--out", URL, *settings)
    assert f"Report: {URL}/report.html" in printed
    assert "disks" not in printed
    assert (ROOT / "scores.json").read_text() == Path("local/scores.json").read_text()
    on_machine("second")
    for folder in ("local", URL):
        run("resume", folder, "epochs=2", "extend=keep")
    assert tiny.result(local_path(URL)) == tiny.result("local")
    on_machine("third")
    assert run("evaluate", URL, "--json") == run("evaluate", "local", "--json")
    for folder in ("local", URL):
        run("predict", folder, "data")
    assert Path("predictions/predictions.csv").read_text() == Path("local/predictions/predictions.csv").read_text()
    assert [row["status"] for row in json.loads(run("runs", "faulty://bucket", "local", "--json"))] == ["finished"] * 2
    assert treadle.load(URL, weights="last").about["recipe"] == "classify"
    run("replay", URL, "1")
    for key, more in (("from_checkpoint", ["epochs=3", "extend=keep"]), ("init_from", [*settings, "seed=5"])):
        for source, out in (("local", f"local-{key}"), (URL, f"{URL}-{key}")):
            run("train", "classify", "data", "--out", out, f"{key}={source}", *more)
        assert tiny.logged(local_path(f"{URL}-{key}")) == tiny.logged(f"local-{key}")
        assert tiny.record(local_path(f"{URL}-{key}"))["info"]["facts"] == tiny.record(f"local-{key}")["info"]["facts"]
    assert not list(Path().glob("*:"))


@pytest.mark.parametrize(
    "arguments",
    [
        "train classify memory://b/data",
        "train classify digits cache_dir=memory://b/cache",
        "train memory://b/config.yaml",
        "check classify digits --out memory://b/sheet.jpg",
        "sweep classify digits --over lr=1,2 --out memory://b/sweep",
        "predict run photos --out memory://b/predictions",
        "predict run memory://b/photos",
        "export run --out memory://b/model.onnx",
        "slim run --flops 0.5 --out memory://b/slim",
        "report run --out memory://b/report.html",
        "report run --curves memory://b/curves",
    ],
)
def test_a_url_is_refused_where_only_a_path_will_do(arguments, refused):
    assert "must be a local path, not a memory:// URL" in refused(*arguments.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "url",
    ["memory://me:hunter2@b/run", "memory://me:a/hunter2@b/run", "memory://hunter2@b/run", "memory://b/r?s=hunter2"],
)
def test_a_url_with_a_credential_is_refused_without_being_repeated(url, refused):
    with pytest.raises(SettingError, match="a password or a query") as refusal:
        tiny.trainer(run_dir=url)
    messages = [
        str(refusal.value),
        refused("train", "classify", "digits", "--out", url),
        refused("train", "classify", "digits", f"init_from={url}"),
        refused("sweep", "classify", "digits", "--out", "sweep", "--over", f"init_from={url},other"),
        refused("evaluate", url),
        refused("runs", url),
    ]
    assert not any("hunter2" in message for message in messages)
    assert not list(Path().iterdir())


def test_a_stores_error_is_shown_without_its_secrets(monkeypatch):
    def fail(operation, path):
        raise OSError(text)

    text = "GET https://me:hunter1@host/key?X-Amz-Signature=hunter2 with hunter3, Credential=hunter4, was denied"
    monkeypatch.setenv("STORE_SECRET", "hunter3")
    trainer = tiny.trainer(run_dir=URL, checkpoint_every=1)
    for _ in trainer.fit_steps(tiny.loader(), steps=10**6):
        before_requests(fail)
        if "was denied" in (trainer.run_dir / "log.txt").read_text():
            before_requests(None)
            break
    before_requests(fail)
    with pytest.raises(RunError, match=r"https://host/key.*was denied") as failure:
        train()
    assert "hunter" not in "".join(traceback.format_exception(failure.value))
    assert not [path for path in local_path(URL).rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]


@pytest.mark.parametrize(("scheme", "package", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs")])
def test_a_missing_package_is_named(scheme, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    with pytest.raises(SettingError, match=rf"pip install 'treadle\[{extra}\]'"):
        train(f"{scheme}://bucket/run")


def test_a_missing_bucket_is_named():
    def fail(operation, path):
        raise FileNotFoundError(path)

    before_requests(fail)
    with pytest.raises(RunError, match="Does its bucket exist"):
        train()


def test_a_url_survives_being_made_a_path():
    assert local_path(Path("memory://bucket/run/")) == local_path("memory://bucket/run")
    assert local_path(Path(f"file://{Path.cwd()}/run")) == local_path("file://run")


@pytest.mark.parametrize("name", ["../../../../escaped", "{root}/escaped", "a/../../escaped", "a\\..\\escaped", "lock"])
def test_a_name_in_an_index_cannot_lead_out_of_the_folder(name):
    train(epochs=1)
    content = stored_index().model_dump()
    content["files"][name.format(root=Path.cwd())] = content["files"]["run.json"]
    next((ROOT / STATE_FOLDER).glob("*.index")).write_text(json.dumps(content))
    on_machine("second")
    with pytest.raises(RunError, match="index of faulty://bucket/run is damaged"):
        train()
    assert not list(Path().rglob("*escaped"))


def test_a_new_run_leaves_the_users_objects_alone():
    ROOT.mkdir(parents=True)
    (ROOT / "history.csv").write_text("mine")
    with pytest.raises(RunError, match=r"files under names that one needs: history\.csv"):
        train()
    (ROOT / "weights").mkdir()
    (ROOT / "history.csv").rename(ROOT / "weights/mine.csv")
    train()
    assert (ROOT / "weights/mine.csv").read_text() == "mine"
