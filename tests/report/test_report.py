"""Real reports, opened in headless Chromium; and the list of runs."""

import base64
import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import processes, tiny
from support.photos import COLOURS, QUICK, class_folders
from support.recipes import WRITE_DATA, WRITE_LARGER_DATA
from support.scenes import train

import treadle
from treadle import callbacks, metrics
from treadle._report.curves import Envelope, StepCurves

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
HOSTILE = ["<script>document.title=1", "<img src=x onerror=alert(1)><!--", "=1+1 & \"q\" 'é'"]


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@contextmanager
def opened(browser, path, **options):
    """Afterwards, it must have raised no error and asked for nothing but itself."""
    page = browser.new_page(**options)
    faults = []
    address = Path(path).resolve().as_uri()
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("request", lambda request: request.url.startswith((address, "data:")) or faults.append(request.url))
    page.goto(address)
    yield page
    page.close()
    assert not faults


def card(page, title):
    return page.locator(".card").filter(has=page.get_by_role("heading", name=title, exact=True))


def hover(chart, across, down=0.5):
    drawing = chart.locator("svg")
    box = drawing.bounding_box()
    drawing.hover(position={"x": 46 + across * (box["width"] - 54), "y": down * box["height"]})
    return chart.get_by_role("tooltip").inner_text()


def content(path):
    return json.loads(Path(path).read_text().partition('id="data">')[2].partition("</script>")[0])


@pytest.mark.slow
def test_a_report_shows_the_run_with_hostile_names_as_text_on_any_screen(run, browser):
    class_folders("data", colours=dict(zip(HOSTILE, [(30, 40, 220), (30, 200, 40), (220, 30, 40)], strict=True)))
    run("train", "classify", "data", "--out", "<b>run", *QUICK)
    shutil.copy("<b>run/report.html", "alone.html")
    row = list(csv.DictReader(Path("<b>run/history.csv").read_text().splitlines()))[-1]
    with opened(browser, "alone.html") as page:
        assert (page.title(), page.locator("h1").inner_text(), page.inner_text(".status")) == (
            *["<b>run"] * 2,
            "finished",
        )
        tip = hover(card(page, "loss").first, 1)
        assert tip.startswith("epoch 2")
        assert f"val: {float(row['val/loss']):.5g}" in tip
        assert card(page, "learning rate").locator("path").get_attribute("d").count("L") == 7
        for title in ("By class: val", "confusion: val", "train"):
            assert all(name in card(page, title).text_content() for name in HOSTILE)
        assert page.locator("main :is(script, img[onerror])").count() == 0
        assert min(page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")) > 100
        for split in ("train", "val"):
            gallery = card(page, f"Truth and prediction: {split}")
            for name, truth in zip(
                *(gallery.locator(part).all_inner_texts() for part in ("b", "div:first-child > dd")), strict=True
            ):
                assert truth in HOSTILE
                assert name.startswith(truth)
        assert card(page, "learning rate").locator(".legend").inner_text() == "head, backbone"
        for text in (
            "95%: ",
            "parameters",
            "FLOPs",
            "latency",
            "Most likely to help",
            "label_smoothing",
            torch.__version__,
        ):
            assert text in page.inner_text("main")
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    with opened(browser, "alone.html", color_scheme="dark", viewport={"width": 360, "height": 700}) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


@pytest.mark.slow
@pytest.mark.parametrize("recipe", WRITE_DATA)
def test_each_recipes_report_has_its_pictures_intervals_and_hardest_samples(run, browser, recipe):
    WRITE_LARGER_DATA[recipe]()
    run(*train(recipe, "val_share=0.3"))
    with opened(browser, "run/report.html") as page:
        assert page.locator("svg path").count() > 4
        assert page.locator("img").count() >= 1
        assert "95%: " in page.inner_text(".tiles")
        named = card(page, "train").locator("td").first.inner_text()
        example = card(page, "Truth and prediction: train").locator(".example").first
        assert example.locator("b").inner_text() == named
        assert example.locator("img").count() == {"detect": 1, "segment": 3, "reid": 1, "timeseries": 0}.get(recipe, 2)
        drawings = page.locator(".card:has(.chart svg .line), .card:has(> img)")
        splits = drawings.evaluate_all("""cards => cards.map(card =>
            card.querySelector(".split")?.textContent ?? card.querySelector("h3").textContent.split(": ")[1])""")
        assert len(splits) > 4
        assert set(splits) <= {"train", "val", "train, val", "test"}
        assert page.get_by_role("heading", name="By joint").count() == (recipe in ("keypoints", "handpose"))
    assert named in "".join(run("replay", "run", step) for step in range(1, 5))
    assert Path("run/step-1.jpg").exists() == (recipe != "timeseries")


@pytest.mark.slow
def test_an_open_page_follows_a_kill_an_error_and_a_resume(run, browser):
    assert processes.call(tiny.noisy_run, "run", at=tiny.At(6, signal.SIGKILL)) == -signal.SIGKILL
    with opened(browser, "run/report.html") as page:
        assert page.inner_text(".status") == "running"
        page.clock.set_system_time(time.time() + 1000)
        page.wait_for_selector(".status.silent")
        run("report", "run")
        page.wait_for_selector(".status.killed")
        assert "best val/loss" in page.inner_text(".tiles")
        with pytest.raises(tiny.Crashed):
            tiny.noisy_run("run", at=tiny.At(9))
        assert (content("run/report.html")["status"], content("run/report.html")["reason"]) == ("failed", "Crashed: ")
        tiny.noisy_run("run")
        page.wait_for_selector(".status.finished")
        assert hover(card(page, "loss").first, 1).startswith("epoch 3")


def test_a_live_run_writes_its_report_and_a_signal_leaves_it_current(monkeypatch):
    monkeypatch.setattr("treadle._report.live._MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("treadle._report.live._MAX_INTERVAL_SECONDS", 0)
    seen = []
    look = tiny.At(4, lambda _: seen.append(content("run/report.html")))
    with pytest.raises(SystemExit):
        tiny.trainer(callbacks=[look, tiny.At(7, signal.SIGTERM)]).fit(tiny.loader(), epochs=9)
    assert (seen[0]["status"], seen[0]["facts"][0]) == ("running", "step 3 of 27")
    last = content("run/report.html")
    assert (last["status"], last["reason"], last["facts"][0]) == ("interrupted", "SIGTERM", "step 7 of 27")


@pytest.mark.slow
def test_a_million_steps_stay_small_and_keep_their_spikes(run, browser):
    tiny.trainer().fit(tiny.loader(), epochs=1)
    losses = np.random.default_rng(0).uniform(1, 2, 1_000_000).round(4)
    losses[[123_456, 777_776]] = 91.5, 0.001
    Path("run/steps.jsonl").write_text(
        "".join(f'{{"step":{n},"loss":{v}}}\n' for n, v in enumerate(losses.tolist(), 1))
    )
    curves = StepCurves(Path("run"))
    curves.read()
    curves.write_cache()
    run("report", "run")
    assert Path("run/report.html").stat().st_size < 500_000
    with opened(browser, "run/report.html") as page:
        assert hover(card(page, "loss").last, 0.1235, 0.05).splitlines() == ["step 123,457", "loss: 91.5"]
    assert (777_777, 0.001) in curves.envelope.extremes("loss")
    with Path("run/steps.jsonl").open("r+b") as file:  # as a resume cuts it
        file.truncate(sum(len(file.readline()) for _ in range(100_000)))
    cut = StepCurves(Path("run")).read()
    held = [bucket.statistics["loss"] for bucket in cut.buckets]
    assert (cut.width, sum(histogram.count for histogram in held), max(histogram.highest for histogram in held)) == (
        1024,
        100_000,
        losses[:100_000].max(),
    )
    assert sum(histogram.total for histogram in held) == pytest.approx(losses[:100_000].sum())


def three_runs():
    for name, learning_rate in (("runs/a", 0.1), ("runs/deep/=b", 0.01), ("runs/c", 0.001)):
        options = {"metrics": {"confusion": metrics.ConfusionMatrix([*"xyz"])}, "callbacks": [callbacks.Sparsity()]}
        trainer = tiny.trainer(
            tiny.network(),
            lambda m, learning_rate=learning_rate: torch.optim.SGD(m.parameters(), learning_rate),
            run_dir=name,
            **options,
        )
        history = trainer.fit(tiny.loader(), tiny.loader(), epochs=3)
    return history


@pytest.mark.slow
def test_runs_are_laid_over_each_other_with_the_settings_that_differ(run, refused, browser):
    three_runs()
    run("report", "runs", "--out", "all.html", "--curves", "charts")
    with opened(browser, "all.html") as page:
        assert card(page, "val/loss").locator("path").count() == 3
        assert page.locator("table").nth(1).locator("th").all_inner_texts() == ["run", "optimizer lr"]
        card(page, "val/loss").get_by_role("button", name="deep/=b").click()
        assert [line.partition(":")[0] for line in sorted(hover(card(page, "val/loss"), 0).splitlines())] == [
            "a",
            "c",
            "epoch 1",
        ]
    with opened(browser, "runs/a/report.html") as page:
        assert card(page, "confusion: val, epoch 3").locator("tbody th").all_inner_texts() == [*"xyz"]
        assert hover(page.locator(".card").filter(has=page.locator("select")), 0.999).split()[1] == "from"
    assert Image.open("charts/val-loss-by-epoch.png").width > 600
    Path("mine.html").write_text("<p>mine")
    assert "no report of Treadle's" in refused("report", "runs", "--out", "mine.html")
    assert "holds no runs" in refused("report", "charts")


@pytest.mark.parametrize(("extension", "start"), [("svg", b"<?xml"), ("pdf", b"%PDF-")])
def test_charts_are_saved_as_vectors(run, extension, start):
    tiny.trainer().fit(tiny.loader(), epochs=1)
    Path("run/steps.jsonl").unlink()  # a chart takes a tenth of a second
    assert "1 chart(s)" in run("report", "run", "--curves", "a b é", "--format", extension)
    content = Path(f"a b é/loss-by-epoch.{extension}").read_bytes()
    assert content.startswith(start)
    assert b"/Subtype /Image" not in content and b"<image" not in content


@pytest.mark.slow
def test_runs_are_listed_without_torch(run):
    best = min(three_runs(), key=lambda row: row["val/loss"])
    processes.call(tiny.noisy_run, "runs/killed", at=tiny.At(6, signal.SIGKILL))
    Path("runs/broken").mkdir()
    Path("runs/broken/run.json").write_text("{")
    script = (
        "import sys; from treadle._cli.main import app; app(standalone_mode=False); assert 'torch' not in sys.modules"
    )
    ended = subprocess.run([sys.executable, "-c", script, "runs", "--json"], capture_output=True, text=True, check=True)
    listed = {row["run"]: row for row in json.loads(ended.stdout)}
    assert "broken" in ended.stderr
    assert [row["status"] for row in listed.values()] == ["finished"] * 3 + ["killed"]
    assert (listed["c"]["best/val/loss"], listed["c"]["best_epoch/val/loss"]) == (best["val/loss"], best["epoch"])
    assert (listed["c"]["settings/optimizer lr"], listed["c"]["parameters"], listed["c"]["host"]) == (
        0.001,
        83,
        os.uname()[1],
    )
    assert listed["killed"]["best_epoch/val/loss"] == 1
    assert "'=b" in [row["run"] for row in csv.DictReader(run("runs", "runs/deep", "--csv").splitlines())]
    assert "best val/loss" in run("runs")


def base_and_branch(parent_name="base"):
    """Two runs, of which the second is made out to be a branch from step 6 that skipped step 8."""
    for name in (parent_name, "branch"):
        tiny.trainer(run_dir=f"runs/{name}").fit(tiny.loader(), tiny.loader(), epochs=4)
    lines = tiny.logged("runs/branch")
    lines[7] = {"step": 8, "lr": 0.1, "skipped": 1}
    for line in lines[2::3]:
        line |= dict.fromkeys([*HOSTILE, "a/b", "lr/mine", "__proto__"], line["step"] / 2)
    Path("runs/branch/steps.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    added = {
        "parent": {"run": f"../{parent_name}", "checkpoint": "step-0000000006", "step": 6},
        "skipped_steps": [{"step": 8, "problem": "the loss is nan", "suspects": HOSTILE[:1], "samples": ["a", "b"]}],
    }
    Path("runs/branch/run.json").write_text(json.dumps(tiny.record("runs/branch") | added))


@pytest.mark.slow
def test_a_branchs_report_has_its_parent_its_own_values_and_its_skipped_steps(run, browser):
    base_and_branch("<i>base")
    run("report", "runs", "--out", "all.html")
    shutil.rmtree("runs/<i>base")
    run("report", "runs/branch")
    with opened(browser, "runs/branch/report.html") as page:
        assert "branch of ../<i>base at step 6" in page.inner_text("main > header")
        assert "samples/s" in page.inner_text(".tiles")
        loss = card(page, "loss").last
        assert loss.locator(".fork text").text_content() == "<i>base"
        assert (loss.locator(".inherited circle").count(), loss.locator("circle").count()) == (6, 11)
        assert hover(loss, 0).endswith("(from <i>base)")
        assert "from" not in hover(loss, 1)
        for name in [*HOSTILE, "a/b", "lr/mine", "__proto__"]:
            assert hover(card(page, name), 1).splitlines() == ["step 12", f"{name}: 6"]
        cells = page.locator("section", has_text="Skipped steps").locator("td").all_inner_texts()
        assert cells == ["8", "the loss is nan", HOSTILE[0], "a, b"]
        assert page.locator("main :is(script, img, i:not([style]))").count() == 0
    with opened(browser, "all.html") as page:
        assert "<i>base at 6" in page.locator("table").first.inner_text()
        assert card(page, "val/loss").locator(".joint").count() == 1


def test_the_list_of_runs_names_a_parent_also_when_it_is_gone(run):
    base_and_branch()
    assert " base at 6 " in run("runs")
    shutil.rmtree("runs/base")
    assert " ../base at 6 " in run("runs")
    (listed,) = json.loads(run("runs", "--json"))
    assert (listed["parent"], listed["parent_step"]) == ("../base", 6)
    assert listed["samples_per_s"] == tiny.record("runs/branch")["attempts"][0]["speed"]["samples_per_s"]


@pytest.mark.parametrize("damage", [5, [5, {"step": "x", "samples": 5}], {"run": 5, "checkpoint": "", "step": -1}])
def test_a_damaged_parent_or_list_of_skipped_steps_is_named(refused, damage):
    tiny.trainer().fit(tiny.loader(), epochs=1)
    Path("run/run.json").write_text(json.dumps(tiny.record() | {"parent": damage, "skipped_steps": damage}))
    assert "run.json is damaged, or was not written by Treadle: parent" in refused("report", "run")


def test_a_learning_rate_for_each_layer_leaves_room_for_other_values():
    envelope = Envelope()
    envelope.add(1, {f"lr/{group}": 0.1 for group in range(1, 200)})
    envelope.add(100, {"mine": 2.0})
    assert envelope.extremes("mine") == [(100, 2.0)]


def blocks_of(path, section_title):
    section = next(section for section in content(path)["sections"] if section["title"] == section_title)
    return {block["title"]: block for block in section["blocks"]}


def test_parameter_groups_have_their_names_and_charts_their_splits():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    groups = [
        {"params": [model[0].weight], "name": "body"},
        {"params": [model[0].bias], "name": "body"},
        {"params": [model[1].weight], "name": HOSTILE[0], "lr": 0.2},
        {"params": [model[1].bias], "lr": 0.3},
    ]
    loader = torch.utils.data.DataLoader([(torch.ones(2), 1)] * 4, 2)
    optimizer = torch.optim.SGD(groups, lr=0.1)
    treadle.Trainer(model, optimizer, loss=torch.nn.CrossEntropyLoss(), run_dir="run").fit(loader, loader, epochs=2)
    steps = blocks_of("run/report.html", "Each step")
    rates = {line["name"]: line["y"][0] for line in steps["learning rate"]["series"]}
    assert rates == {"body": 0.1, HOSTILE[0]: 0.2, "group 3": 0.3}
    assert {block["split"] for block in steps.values()} == {"train"}
    assert blocks_of("run/report.html", "Curves")["loss"]["split"] == "train, val"


@pytest.mark.slow
def test_a_wrong_label_is_pictured_first_and_a_damaged_gallery_is_left_out(run):
    class_folders("data/train", count=16)
    class_folders("data/val", count=3, first=100)
    Path("data/val/red/0.jpg").rename("data/val/blue/wrong.jpg")
    run("train", "classify", "data", "--out", "run", "model=small", "image_size=16", "epochs=4", "batch_size=8")
    first = blocks_of("run/report.html", "Hardest samples")["Truth and prediction: val"]["examples"][0]
    assert (first["name"], first["truth"], first["prediction"].split()[0]) == ("val/blue/wrong.jpg", "blue", "red")
    picture = Image.open(io.BytesIO(base64.b64decode(first["pictures"][0][1])))
    assert np.mean(picture, (0, 1)) == pytest.approx(COLOURS["red"], abs=10)

    stored = Path("run/hardest-examples.json")
    stored.write_text(stored.read_text().replace("/9j/", "<b>"))
    run("report", "run")
    assert list(blocks_of("run/report.html", "Hardest samples")) == ["train", "val"]
