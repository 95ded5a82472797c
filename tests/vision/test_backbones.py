"""What the image recipes' networks share: timm's names, a batch of one, and initial weights for frozen layers."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from support.photos import class_folders
from support.recipes import WRITE_DATA
from support.scenes import train
from torch import nn

from treadle._builtin_recipes.segment.network import Segmenter
from treadle._builtin_recipes.segment.settings import SegmentSettings
from treadle._vision.networks import Normalize, timm_config, timm_model
from treadle.errors import SettingError


def test_every_older_name_has_the_config_of_its_model():
    with_weights = {*timm.list_models(include_tags=True)}
    for old, new in timm.models.get_deprecated_models().items():
        if new is None:
            with pytest.raises(SettingError, match="removed from timm"):
                timm_config(old)
        elif "." in new and new not in with_weights:  # timm itself points this name at weights that it lacks
            with pytest.raises(SettingError, match="Invalid pretrained tag"):
                timm_config(old)
        else:
            assert timm_config(old) == timm.get_pretrained_cfg(new), old


@pytest.mark.parametrize("name", ["xception", "tf_efficientnet_b0_ap", "tf_efficientnet_b0_ns.ap_in1k"])
def test_an_older_name_is_normalised_as_timm_itself_says(name):
    with pytest.warns(UserWarning, match="deprecated"), torch.device("meta"):
        config = timm.create_model(name).pretrained_cfg
    normalize = Normalize.for_model(name, 3)
    assert (normalize.mean / 255).tolist() == pytest.approx(config["mean"])
    assert (normalize.std / 255).tolist() == pytest.approx(config["std"])


def test_older_names_build_at_the_runs_size_and_under_any_decoder():
    with torch.device("meta"):
        network = timm_model("vit_tiny_patch16_224_in21k", 32, pretrained=False, num_classes=3)
        assert network(torch.zeros(1, 3, 32, 32)).shape == (1, 3)
        Segmenter(SegmentSettings(model="ssl_resnet18", decoder="fpn"), 2, 3, pretrained=False)


@pytest.mark.parametrize(("decoder", "side"), [("deeplabv3plus", 64), ("upernet", 64), ("light", 32)])
def test_a_single_image_trains_a_network_with_batchnorm_on_a_map_of_one_cell(decoder, side):
    model = Segmenter(SegmentSettings(model="resnet10t", decoder=decoder), 3, 3, pretrained=False)
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    cells = {}
    for norm in norms:
        norm.register_forward_hook(lambda layer, _, output: cells.update({layer: output[0, 0].numel()}))
    model(torch.randint(0, 255, (1, side, side, 3), dtype=torch.uint8)).square().mean().backward()
    assert 1 in cells.values()
    assert all(norm.num_batches_tracked == (count > 1) for norm, count in cells.items())
    assert all(norm.training and not norm._forward_pre_hooks for norm in norms)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["classify", "segment", "keypoints", "reid"])
def test_initial_weights_must_fill_every_frozen_layer(run, refused, recipe):
    WRITE_DATA.get(recipe, lambda: class_folders("data"))()
    command = ["train", recipe, "data", "--out", "run", "image_size=32"] if recipe == "classify" else train(recipe)
    command = [word for word in command if not word.startswith(("model=", "epochs="))]
    command += ["model=test_resnet", "epochs=1", "init_from=part.safetensors"]
    weights = timm.create_model("test_resnet").state_dict()
    for lacking, settings in (("conv1.0.weight", ["freeze=0.5"]), ("layer4.0.bn1.running_var", ["freeze=0"])):
        save_file({key: value for key, value in weights.items() if key != lacking}, "part.safetensors")
        error = refused(*command, *settings, "freeze_bn=true")
        assert f"{lacking.rpartition('.')[0]}, so they would stay random" in error
    run(*command, "freeze=0.25", "freeze_bn=false")


@pytest.mark.slow
def test_a_run_of_another_model_is_no_start_for_frozen_layers(run, refused):
    WRITE_DATA["segment"]()
    run(*train("segment", "epochs=1"))
    command = train("segment", "epochs=1", "model=test_resnet", "init_from=run", out="next")
    assert "freeze=0 freeze_bn=false" in refused(*command)
    run(*command, "freeze=0", "freeze_bn=false")
