"""What every recipe must do: be checked, killed, pictured and spread over processes."""

import json
import multiprocessing
import os
import pickle
import shutil
import signal
from contextlib import redirect_stdout
from io import BytesIO, StringIO
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from support import processes, tiny
from support.photos import class_folders, command, command_in_child
from support.recipes import EXTRA_SETTINGS, WRITE_DATA
from support.scenes import LEGEND, coco, save, scene, scenes, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import default_collate

import treadle
from treadle import _recipes
from treadle._cli.main import app
from treadle._recipes.core.previews import Pictures
from treadle.errors import SettingError

TRAINED_ON = {"segment": 13, "keypoints": 13, "reid": 32, "handpose": 16, "detect": 12, "timeseries": 26}
recipes = pytest.mark.parametrize("recipe", WRITE_DATA)


def pictures(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).glob("pictures/*/*")}


def printed(*arguments):
    with redirect_stdout(StringIO()) as out:
        app(list(arguments), standalone_mode=False)
    return out.getvalue()


def printed_by_each(*commands):
    outputs = []
    for arguments in commands:
        outputs.append(printed(*arguments))
        torch.distributed.barrier()
    return outputs


def die_after_the_second_picture(*arguments):
    draw = Pictures.on_eval

    def draw_and_die(self, trainer, scores):
        draw(self, trainer, scores)
        if len({path.name for path in Path("run").glob("pictures/*/step-*.jpg")}) == 2:
            os.killpg(0, signal.SIGKILL)

    Pictures.on_eval = draw_and_die
    command_in_child(*arguments)


@pytest.mark.slow
@recipes
def test_a_killed_run_ends_on_the_same_bytes_and_pictures_with_any_cache(run, recipe):
    WRITE_DATA[recipe]()
    settings = ("epochs=6", "checkpoint_every=5", "validate_every=2", *EXTRA_SETTINGS[recipe])
    run(*train(recipe, *settings, out="whole"))
    has_cache = recipe != "timeseries"
    on_disk = ["cache_mb=0", "cache_dir=.cache"] if has_cache else []
    no_disk = ["cache_disk_mb=0", "cache_dir=none"] if has_cache else []
    killed = train(recipe, *settings, "workers=2", *on_disk)
    assert processes.call(die_after_the_second_picture, *killed) == -signal.SIGKILL
    assert any(Path(".cache").rglob("*.pixels")) == has_cache
    shutil.move("data", "moved")
    assert "Resuming run" in run("resume", "run", "data=moved", "workers=0", *no_disk)
    assert tiny.result("run") == tiny.result("whole")
    assert Path("run/scores.json").read_text() == Path("whole/scores.json").read_text()
    assert pictures("run") == pictures("whole")
    events = EventAccumulator("run/tensorboard/val", {"images": 0}).Reload()
    shown = [event.encoded_image_string for tag in sorted(events.Tags()["images"]) for event in events.Images(tag)]
    assert shown == [content for _, content in sorted(pictures("run").items())]
    assert len(shown) == 3 * (1 + (recipe == "handpose"))
    assert Image.open(BytesIO(shown[0])).width > 200


@pytest.mark.slow
@recipes
def test_three_ranks_train_and_give_one_processs_scores_and_predictions(run, recipe):
    WRITE_DATA[recipe]()
    batch_size = [] if recipe == "reid" else ["batch_size=6"]
    training = train(recipe, *batch_size, *EXTRA_SETTINGS[recipe])
    evaluate = ("evaluate", "run", "--json", "--split", "train", "batch_size=4")
    inputs = "data/images" if Path("data/images").exists() else "data"
    predict = ("predict", "run", inputs, "--out", "three")
    _, scores_of_three, _ = processes.results_on(3, printed_by_each, training, evaluate, predict)[0]
    scores = json.loads(run(*evaluate))
    assert json.loads(scores_of_three) == scores
    assert scores["samples"] == TRAINED_ON[recipe]
    run("predict", "run", inputs, "--out", "one")
    assert "Nothing would stop training" in run("check", recipe, "data")
    one, three = ([path.read_bytes() for path in sorted(Path(f).rglob("*.*"))] for f in ("one", "three"))
    assert one
    assert one == three


@pytest.mark.slow
def test_workers_that_inherit_nothing_give_the_same_run(run, recipe="keypoints"):
    """A fork server's workers get all by pickle, as spawned ones do. `test_resume.py` has those."""
    WRITE_DATA[recipe]()
    run(*train(recipe, "epochs=1", out="whole"))
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("forkserver", force=True)
    try:
        run(*train(recipe, "epochs=1", "workers=1"))
    finally:
        multiprocessing.set_start_method(method, force=True)
    assert tiny.result("run") == tiny.result("whole")


@pytest.mark.slow
def test_check_names_every_faulty_mask_and_image(capsys, refused):
    for split, first in (("train", 0), ("test", 20)):
        scenes(8, f"data/{split}/images/{{}}.png", f"data/{split}/masks/{{}}.png", lambda c: LEGEND[c], first)
    Path("data/train/images/1.png").write_bytes(Path("data/train/images/1.png").read_bytes()[:999])
    Path("data/train/masks/2.png").unlink()
    save("data/train/masks/3.png", LEGEND[scene(3, (20, 30))[1]])
    save("data/train/masks/4.png", LEGEND[scene(4)[1]] // (1 + (scene(4)[1] == 1)[..., None]).astype("u1"))
    save("data/test/images/20.png", scene(5)[0], format="JPEG", quality=100, subsampling=0)
    shutil.copy("data/train/images/6.png", "data/test/images/21.png")
    classes = "classes={'#3c1098': <script>, '#8429f6': =1+1, '#6ec1e4': box}"
    code, out, err = command(capsys, "check", "segment", "data", classes)
    assert (code, "3 problem(s) would stop training" in err) == (2, True)
    for text in (
        "images/1.png cannot be read",
        "have no mask, and are left out:\n  data/train/images/2.png",
        "masks/3.png is 20 x 30, but its image data/train/images/3.png is 48 x 40",
        "masks/4.png has #42147b, which no class stands for",
        'ignore: ["#42147b"]',
        "train/images/5.png of test/images/20.png",
        "train/images/6.png of test/images/21.png",
        "Every image is 48 x 40",
        "<script>",
    ):
        assert text in out.replace(os.sep, "/")
    assert Image.open("data-check.jpg").width > 1000
    assert "masks/3.png is 20 x 30" in refused(*train("segment", classes))
    code, out, _ = command(capsys, *train("segment", classes, "skip_bad=true"))
    assert (code, "3 unusable, skipped" in out, "2 train images are copies" in out) == (0, True, True)


@pytest.mark.slow
def test_what_check_prints_can_be_pasted(run):
    scenes(encode=lambda classes: LEGEND[classes])
    out = run("check", "segment", "data", "--out", "sheets/a.png")
    Path("a.yaml").write_text(out[out.index("recipe:") : out.index("ignore: []")] + "ignore: ['#8429f6']")
    assert "Found 2 classes (class_0, class_1)" in run("check", "a.yaml", "data")
    assert Image.open("sheets/a.png").format == "PNG"


def test_check_names_stray_points_and_missing_images(capsys):
    content = coco()
    content["annotations"][3]["keypoints"][9] = 75
    del content["annotations"][4]
    Path("data/labels.json").write_text(json.dumps(content))
    Path("data/images/5.png").unlink()
    code, out, _ = command(capsys, "check", "keypoints", "data")
    assert code == 2
    for text in ("outside their image, which are kept:\n  data/images/3.png: tail", "4.png", "5.png cannot be read"):
        assert text in out.replace(os.sep, "/")


def test_check_counts_the_classes_of_classify(run):
    class_folders("data", 11)
    assert ["green", "9", "2"] in [line.split() for line in run("check", "classify", "data").splitlines()]
    assert "Every image is 8 x 8" in run("check", "classify", "digits")


@pytest.mark.slow
def test_the_runs_own_data_is_known_by_its_content(run, refused):
    scenes()
    run(*train("segment"))
    before = run("evaluate", "run", "--json")
    scenes(1, first=77)
    run("predict", "run", "data/images", "--out", "data/predicted")
    assert run("evaluate", "run", "--json") == before
    for number in range(10):
        save(f"other/images/{number}.png", scene(number + 30)[0])
        save(f"other/masks/{number}.png", scene(number + 30)[1])
    assert json.loads(run("evaluate", "run", "other", "--json"))["samples"] == 10
    assert "not the data that the run was started with" in refused(
        "resume", "run", "data=other", "epochs=3", "extend=keep"
    )


def test_one_small_image_trains_and_left_images_are_no_masks(run):
    scenes(1)
    assert "copies" not in run(*train("segment"))
    for name in ("a_L", "a_R", "b", "b_mask"):
        save(f"new/{name}.png", scene(0)[0])
    assert "3 mask(s)" in run("predict", "run", "new")


def make_recipe(recipe, facts=None, **settings):
    return _recipes.recipe_class(recipe)(_recipes.settings_of(recipe)(**settings), facts, lambda text: None)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", _recipes.BUILT_IN)
def test_a_pickled_data_set_gives_the_same_batches_under_any_folders_name(recipe):
    WRITE_DATA.get(recipe, lambda: class_folders("data", 4))()
    folder = Path("data").rename("mes donne\u0301es 数据")
    instance = make_recipe(recipe, **{} if recipe == "timeseries" else {"image_size": 32})
    sets = instance.read(Path(folder))
    assert "\\\\" not in json.dumps(instance.facts)
    for dataset in sets.values():
        collate = instance.loader_options(dataset, {"shuffle": False, "num_workers": 0}).get(
            "collate_fn", default_collate
        )
        batches = []
        for samples, join in ((dataset, collate), pickle.loads(pickle.dumps((dataset, collate)))):
            treadle.seed(0)
            batches.append(join([samples[len(samples) - 1]]))
        torch.testing.assert_close(*batches, rtol=0, atol=0, equal_nan=True)


FACTS = {"classes": ["a", "b"], "joints": ["a", "b"], "identities": ["a", "b"], "bands": 3}
BACKBONES = [("classify", {}), ("segment", {}), ("segment", {"decoder": "fpn"}), ("keypoints", {}), ("reid", {})]


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("empty").absolute()))


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "more"), BACKBONES)
def test_without_a_network_the_way_round_is_named_and_works(recipe, more, offline):
    instance = make_recipe(recipe, FACTS, model="test_convnext", image_size=32, **more)  # whose layers timm renames
    with pytest.raises(SettingError, match=r"HF_HUB_OFFLINE.*\n.*init_from=FILE\.safetensors"):
        instance.pretrained_model()
    pretrained = {
        key: torch.full_like(tensor, 7) for key, tensor in timm.create_model("test_convnext").state_dict().items()
    }
    save_file(pretrained, "model.safetensors")
    model = instance.model()
    instance.load_initial(treadle.Trainer(model, device="cpu"), Path("model.safetensors"))
    assert all((parameter == 7).all() for parameter in set(model.parameters()) - set(instance.head(model).parameters()))


def test_a_model_that_cannot_be_built_is_not_blamed_on_the_network(offline):
    with pytest.raises(SettingError, match="cannot be built"):
        make_recipe("reid", FACTS, model="repvit_m0_9", last_stride=1).pretrained_model()
    with pytest.raises(SettingError, match="channels last"):
        make_recipe("reid", FACTS, model="test_mambaout").model()
