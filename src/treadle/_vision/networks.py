"""The parts that image networks share: input normalisation, convolution blocks, and pretrained backbones from timm."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from treadle._vision.closed_form import ClosedForm
from treadle.errors import SettingError, did_you_mean

if TYPE_CHECKING:
    from timm.models import PretrainedCfg

T = TypeVar("T")


class ImageNetwork(nn.Module, ABC):
    """A network that takes uint8 batches of shape (N, H, W, bands), and normalises them on the device."""

    @abstractmethod
    def head(self) -> nn.Module:
        """Return the part that no pretraining covers."""

    @abstractmethod
    def bare(self) -> nn.Module:
        """Return the part whose weights timm publishes."""

    def closed_form(self) -> ClosedForm | None:
        """Return how to fit the head before the first step, or `None` if it has no such fit."""
        return None

    def with_first_layer(self, head: nn.Module, bands: int) -> nn.Module:
        """Return a result for `head`: those layers, and also the first convolution if the images are not RGB.

        Args:
            head: The layers that are new to the pretrained network.
            bands: The input's channels. Other bands than red, green and blue have to be learnt, as the outputs have.
        """
        if bands == 3:
            return head
        for layer in self.bare().modules():
            if isinstance(layer, nn.Conv2d):
                return nn.ModuleList([layer, head])
        return head

    def allow_batch_of_one(self, images: Tensor) -> AbstractContextManager[None]:
        """Return a context for `forward` in which BatchNorm accepts a batch of one.

        The 1 x 1 maps of a single image have no variance, so BatchNorm uses its running statistics there.

        Args:
            images: The batch. A micro-batch, or a process's shard of a batch, may be a single image.
        """
        if self.training and len(images) == 1:
            return _running_statistics_for_lone_values(self)
        return nullcontext()


class Normalize(nn.Module):
    """From uint8 (N, H, W, C) to float (N, C, H, W), which leaves it in channels-last order at no cost.

    Args:
        mean: Each band's mean, on a scale of 0 to 1.
        std: Each band's standard deviation, on the same scale.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean) * 255)
        self.register_buffer("std", torch.tensor(std) * 255)

    @classmethod
    def for_model(cls, name: str, bands: int) -> "Normalize":
        """Return the normalisation that a model was pretrained with.

        Args:
            name: A timm model's name, or `small`.
            bands: How many there are. Those past the third take the colours' values in turn, as they take their
                filters in timm.
        """
        config = None if name == "small" else timm_config(name)
        mean = config.mean if config else (0.5,)
        std = config.std if config else (0.25,)
        return cls([mean[band % len(mean)] for band in range(bands)], [std[band % len(std)] for band in range(bands)])

    def forward(self, images: Tensor) -> Tensor:
        """Return the normalised images.

        Args:
            images: uint8 of shape (N, H, W, C).
        """
        return ((images - self.mean) / self.std).permute(0, 3, 1, 2)


def conv_bn_relu(in_channels: int, out_channels: int, stride: int = 1, kernel: int = 3) -> list[nn.Module]:
    """Return a padded convolution, a BatchNorm and a ReLU.

    Args:
        in_channels: Those of the input.
        out_channels: Those of the output.
        stride: The convolution's stride.
        kernel: The kernel's side, which is odd.
    """
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding=kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(out_channels), nn.ReLU()]


@contextmanager
def _running_statistics_for_lone_values(network: nn.Module) -> Iterator[None]:
    def choose_mode(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0][0, 0].numel() > 1

    with ExitStack() as stack:
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d) and layer.training:  # SyncBatchNorm has the other processes' samples
                stack.callback(setattr, layer, "training", True)
                stack.enter_context(layer.register_forward_pre_hook(choose_mode))
        yield


def timm_model(
    name: str,
    image_size: int | None,
    *,
    pretrained: bool,
    create: Callable[..., nn.Module] | None = None,
    **options: object,
) -> Any:
    """Return one of timm's models, whose methods depend on its architecture. Raise a `SettingError` if that fails.

    Args:
        name: Its name in timm, now or in an older release.
        image_size: The side of its input, for a model that takes only one size. `None` keeps its own.
        pretrained: Whether to load its published weights.
        create: Is called in place of `timm.create_model`, as for a library that builds its own model around timm's.
        **options: Further arguments of `timm.create_model`. With `features_only=True`, a model is refused unless it
            takes any size and gives its maps with the channels first.
    """
    import timm

    gives_maps = bool(options.get("features_only"))
    if takes_only_squares(name):
        if gives_maps:
            raise SettingError(
                f"model={name} gives no feature pyramid for images of any size. Choose a convolutional one, such as "
                "resnet34."
            )
        options["img_size"] = image_size
    create_model: Callable[..., nn.Module] = create or timm.create_model

    def build(with_weights: bool) -> nn.Module:
        return create_model(_current_timm_name(name), pretrained=with_weights, **options)

    network = _build_or_explain(build, name, image_size, pretrained)
    if gives_maps and getattr(network, "output_fmt", None) == "NHWC":
        raise SettingError(f"model={name} gives its maps with the channels last. Choose another, such as resnet34.")
    return network


def takes_only_squares(name: str) -> bool:
    """Return whether a model is built for one input size, as a vision transformer is.

    Args:
        name: A timm model's name, or `small`.
    """
    return name != "small" and getattr(timm_config(name), "fixed_input_size", False)


def _current_timm_name(name: str) -> str:
    """Return a model's name in timm's own registry today.

    timm builds a model by an older name, but keeps its mean, its deviation and its input's size under the new one.

    Args:
        name: One that timm lacks, or that points elsewhere as `hf-hub:` does, raises a `SettingError`.
    """
    import timm

    if ":" in name or not timm.is_model(name):
        raise SettingError(f"model={name} is not one of timm's.{did_you_mean(name, timm.list_models())}")
    architecture, _, tag = name.partition(".")
    renamed = timm.models.get_deprecated_models().get(architecture, architecture)
    if renamed is None:
        raise SettingError(f"model={name} has been removed from timm.{did_you_mean(name, timm.list_models())}")
    return f"{renamed.partition('.')[0]}.{tag}" if tag else renamed


def timm_config(name: str) -> "PretrainedCfg | None":
    """Return timm's record of how a model was pretrained, if it has one.

    Args:
        name: The model's name in timm, now or in an older release.
    """
    import timm

    registry_name = _current_timm_name(name)
    try:
        return timm.get_pretrained_cfg(registry_name)
    except RuntimeError as error:
        raise SettingError(f"model={name}: {error}") from None


def _build_or_explain(create: Callable[[bool], T], name: str, image_size: int | None, pretrained: bool) -> T:
    """Return `create(pretrained)`, or raise a `SettingError` that says whether the model or its download failed.

    Args:
        create: Builds the model. It is told whether to fetch the weights.
        name: The model's name, for the message.
        image_size: The side of its input, for the message.
        pretrained: Whether the weights are wanted.
    """
    try:
        return create(pretrained)
    except Exception as error:  # the hub's client has errors of many kinds
        # The hub blames the connection for most failures, and chains the real one, such as its offline mode.
        reason = error.__cause__ or error
        cause = str(reason).strip().partition("\n")[0] or type(reason).__name__
    if not pretrained:
        raise SettingError(f"model={name} cannot be built for this recipe at image_size={image_size}: {cause}")
    _build_or_explain(create, name, image_size, pretrained=False)  # the download is not to blame if this fails too
    raise SettingError(
        f"The pretrained weights of {name} could not be loaded: {cause}\n"
        "Without a network, copy the Hugging Face cache from another machine, give init_from=FILE.safetensors, "
        "or train from scratch with pretrained=false."
    )


def with_file_keys(network: nn.Module, keys: Iterable[str]) -> nn.Module:
    """Return a module that holds a network's own tensors under a file's names, so that the file loads into it.

    To give feature maps timm renames a model's `stages.0` to `stages_0`, or wraps it, but publishes the first names.

    Args:
        network: The module whose tensors are shared.
        keys: The names in the file. A tensor that matches none keeps its name.
    """
    file_keys = {_flat_key(key): key for key in keys}
    holder = nn.Module()
    for key, tensor in network.state_dict().items():
        *module_names, tensor_name = file_keys.get(_flat_key(key), key).split(".")
        module = holder
        for name in module_names:
            if not hasattr(module, name):
                module.add_module(name, nn.Module())
            module = module.get_submodule(name)
        module.register_buffer(tensor_name, tensor)
    return holder


def _flat_key(key: str) -> str:
    """Return a state dict's key without its wrappers, and with underscores for dots."""
    return re.sub(r"^((model|body|module)\.)+", "", key).replace(".", "_")
