"""`treadle export --int8`."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from PIL import Image
from support.photos import QUICK, class_folders
from support.recipes import WRITE_DATA
from support.scenes import train
from support.tiny_transformers import train_transformer, use_two_blocks

import treadle
from treadle import _nest
from treadle._checkpoint import tensorfile
from treadle._commands import quantising
from treadle._export.onnx_export import OnnxSession
from treadle._export.quantisation import quantise
from treadle.errors import SettingError


def chain(*weights):
    """An ONNX model that multiplies `x` by each weight in turn."""
    names = ["x", *(f"y{index}" for index in range(len(weights)))]
    nodes = [helper.make_node("MatMul", [names[n], f"w{n}"], [names[n + 1]]) for n in range(len(weights))]
    tensors = [numpy_helper.from_array(weight.astype("f"), f"w{index}") for index, weight in enumerate(weights)]
    source, result = (helper.make_tensor_value_info(names[n], onnx.TensorProto.FLOAT, ["n", 16]) for n in (0, -1))
    graph = helper.make_graph(nodes, "chain", [source], [result], tensors)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()


def normal_batches(scales=1.0):
    values = torch.randn(1024, 16, generator=torch.Generator().manual_seed(0)) * scales
    return [{"x": part} for part in values.split(256)]


def int8_weights(content):
    initializers = onnx.load_from_string(content).graph.initializer
    return [tensor for tensor in initializers if tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1]


def test_a_layer_with_an_outlying_channel_is_quantised_without_losing_the_others():
    scales = torch.tensor([1000.0, *[1] * 15])
    weight = np.random.default_rng(0).normal(size=(16, 16)) / scales.numpy()[:, None]
    *calibration, trial, fresh = normal_batches(scales)
    content = quantise(chain(weight), calibration, [trial]).content
    expected = fresh["x"].numpy() @ weight
    assert len(int8_weights(content)) == 1
    assert np.square(OnnxSession(content)(fresh)[0] - expected).mean() < 0.002 * expected.var()


def hidden_signal():
    """Return batches whose every channel is mostly one large value, and the weight that recovers the small ones."""
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 16)))[0]
    hiding = np.diag([1000.0, *[1] * 15]) @ rotation
    return [{"x": batch["x"] @ torch.tensor(hiding).float()} for batch in normal_batches()], np.linalg.inv(hiding)


def test_the_layer_that_rounding_would_ruin_stays_in_float():
    (*calibration, trial), recovery = hidden_signal()
    quantised = quantise(chain(recovery, np.random.default_rng(1).normal(size=(16, 16))), calibration, [trial])
    assert [weight.name for weight in int8_weights(quantised.content)] == ["w1_quantized"]
    assert (quantised.num_quantised, quantised.num_layers) == (1, 2)


def test_a_model_that_no_rounding_suits_is_refused():
    (*calibration, trial), recovery = hidden_signal()
    with pytest.raises(SettingError, match="With only 1 of its 1 layers in int8"):
        quantise(chain(recovery), calibration, [trial])


def test_the_error_is_the_mean_squared_one_over_the_variance_of_all_trial_batches():
    weight = np.random.default_rng(0).normal(size=(16, 16))
    batches = [{"x": batch["x"] + shift} for shift, batch in enumerate(normal_batches())]
    quantised = quantise(chain(weight), batches, batches[:3])
    inputs = torch.cat([batch["x"] for batch in batches[:3]])
    expected = inputs.numpy() @ weight
    errors = OnnxSession(quantised.content)({"x": inputs})[0] - expected
    assert quantised.error == pytest.approx(np.square(errors).mean() / expected.var(0).mean(), rel=1e-3)


@pytest.fixture
def seen(monkeypatch):
    """The batches that the command quantises on."""
    batches = []
    monkeypatch.setattr(quantising, "quantise", lambda *args: batches.extend(args[1] + args[2]) or quantise(*args))
    return batches


def printed_scores(out, metric):
    return [float(number) for number in re.findall(rf"^{metric} +([\d.]+) +([\d.]+) +[-+]", out, re.MULTILINE)[-1]]


@pytest.mark.slow
def test_the_file_is_calibrated_on_training_images_and_has_the_printed_score(run, refused, seen):
    class_folders("data/train")
    generator = np.random.default_rng(0)
    for split in ("val", "test"):  # grey, as no training image is
        for name in ("blue", "green", "red"):
            Path("data", split, name).mkdir(parents=True)
            for index in range(3):
                grey = generator.integers(256, size=(16, 16, 1), dtype=np.uint8).repeat(3, 2)
                Image.fromarray(grey).save(f"data/{split}/{name}/{index}.png")
    run("train", "classify", "data", "--out", "run", *QUICK[:2], "epochs=4", "batch_size=8")
    out = run("export", "run", "--int8")
    images = torch.cat([batch["images"] for batch in seen])
    assert len(images) >= 128
    assert (images[..., 0] != images[..., 1]).flatten(1).any(1).all()

    content = Path("run/model-int8.onnx").read_bytes()
    assert int8_weights(content)
    assert str(Path(treadle.__file__).parent).encode() not in content
    model = treadle.load("run")
    test = model._job.unlabelled(["data/test"])[0]
    probabilities = OnnxSession(content)({"images": torch.stack([test[index][0] for index in range(9)])})[0]
    accuracy = (probabilities.argmax(1) == np.arange(9) // 3).mean()
    original = json.loads(run("evaluate", "run", "--json"))["accuracy"]
    assert printed_scores(out, "accuracy") == pytest.approx([original, accuracy], abs=1e-4)
    assert "--int8 writes an ONNX file" in refused("export", "run", "--int8", "--out", "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "metric"),
    [("classify", "f1"), ("segment", "miou"), ("keypoints", "error_px"), ("reid", "map"), ("detect", "ap")],
)
def test_a_pruned_transformer_is_exported_and_quantised(run, recipe, metric, seen, monkeypatch):
    use_two_blocks(monkeypatch)
    train_transformer(run, recipe, *["flip_test=true"] * (recipe == "keypoints"))
    run("slim", "run", "--flops", "0.75", "epochs=1")
    original = json.loads(run("evaluate", "run-slim", "--json"))[metric]
    assert printed_scores(run("export", "run-slim", "--int8"), metric)[0] == pytest.approx(original, abs=1e-3)

    onnx.checker.check_model("run-slim/model-int8.onnx")
    session = onnxruntime.InferenceSession("run-slim/model-int8.onnx")
    about = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    model = treadle.load("run-slim")
    assert about == json.loads(json.dumps(model.about))
    images = torch.cat([batch["images"] for batch in seen[:4]])
    if recipe == "segment":
        images = images.repeat(1, 2, 3, 1)
    actual = session.run([list(about["outputs"])[-1]], {"images": images.numpy()})[0]
    expected = _nest.leaves(model(images))[-1].detach().numpy()
    assert 0 < np.square(actual - expected).mean() < 0.05 * expected.var()


@pytest.mark.slow
def test_a_student_of_several_labels_keeps_its_thresholds_in_int8(run, seen):
    files = class_folders("data")
    rows = [f"{file.relative_to('data')},{file.parent.name}{';cold' * (file.parent.name != 'red')}" for file in files]
    Path("data/labels.csv").write_text("\n".join(["path,labels", *rows]))
    run("train", "classify", "data", "--out", "run", "multilabel=true", "target_recall=0.9", *QUICK)
    run("slim", "run", "--into", "small", "epochs=3")
    assert tensorfile.read(Path("run-slim/slimming/cut.safetensors"))["lesson"]["comparison"] == "labels"
    run("export", "run-slim", "--int8")
    probabilities, predicted = OnnxSession(Path("run-slim/model-int8.onnx").read_bytes())(seen[0])
    thresholds = treadle.load("run-slim").about["decision"]["thresholds"]
    assert thresholds != treadle.load("run").about["decision"]["thresholds"]
    assert np.array_equal(predicted, probabilities >= np.float32(thresholds))


@pytest.mark.slow
def test_a_model_without_such_layers_is_refused_before_it_is_exported(run, refused):
    WRITE_DATA["timeseries"]()
    run(*train("timeseries", "epochs=1"))
    assert "has no convolution or nn.Linear" in refused("export", "run", "--int8")
