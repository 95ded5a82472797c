"""Image networks, which take uint8 batches and normalise them on the device."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from treadle.errors import SettingError, nearest

T = TypeVar("T")


class ImageNetwork(nn.Module, ABC):
    @abstractmethod
    def head(self) -> nn.Module:
        """The part that no pretraining covers."""

    @abstractmethod
    def bare(self) -> nn.Module:
        """The part whose weights timm publishes."""


class Normalize(nn.Module):
    """From uint8 (N, H, W, C) to float (N, C, H, W), which leaves it in channels-last order at no cost."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean) * 255)
        self.register_buffer("std", torch.tensor(std) * 255)

    @classmethod
    def for_model(cls, name: str, bands: int) -> "Normalize":
        """Bands past the third take the colours' values in turn, as they take their filters in timm."""
        config = None if name == "small" else timm_config(name)
        mean, std = (config.mean, config.std) if config else ([0.5], [0.25])
        return cls(*([values[band % len(values)] for band in range(bands)] for values in (mean, std)))

    def forward(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).permute(0, 3, 1, 2)


def convolution(before: int, after: int, stride: int = 1, kernel: int = 3) -> list[nn.Module]:
    return [nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after), nn.ReLU()]


def sparing_batchnorm(network: nn.Module, images: Tensor) -> AbstractContextManager[None]:
    """Around a forward pass. A micro-batch, or a process's share of a batch, may be a single image.

    Its 1 x 1 maps have no variance to normalise by, so BatchNorm uses its running statistics for them.
    """
    return _running_statistics_for_lone_values(network) if network.training and len(images) == 1 else nullcontext()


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


def timm_model(name: str, image_size: int, *, pretrained: bool, **options: Any) -> Any:
    import timm

    config = timm_config(name)
    current = current_name(name)
    if config and config.fixed_input_size:
        options["img_size"] = image_size
    return built(
        lambda weights: timm.create_model(current, pretrained=weights, **options), name, image_size, pretrained
    )


def current_name(name: str) -> str:
    """The name in timm's own registry today. A name that points elsewhere, as `hf-hub:` does, is refused.

    timm builds a model by an older name, but keeps its mean, its deviation and its input's size under the new one.
    """
    import timm

    if ":" in name or not timm.is_model(name):
        raise SettingError(f"model={name} is not one of timm's.{nearest(name, timm.list_models())}")
    architecture, _, tag = name.partition(".")
    renamed = timm.models.get_deprecated_models().get(architecture, architecture)
    if renamed is None:
        raise SettingError(f"model={name} has been removed from timm.{nearest(name, timm.list_models())}")
    return f"{renamed.partition('.')[0]}.{tag}" if tag else renamed


def timm_config(name: str) -> Any:
    import timm

    current = current_name(name)
    try:
        return timm.get_pretrained_cfg(current)
    except RuntimeError as error:
        raise SettingError(f"model={name}: {error}") from None


def built(make: Callable[[bool], T], name: str, image_size: int, pretrained: bool) -> T:
    """`make` is told whether to fetch the weights."""
    try:
        return make(pretrained)
    except Exception as error:  # the hub's client has errors of many kinds
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
    if not pretrained:
        raise SettingError(f"model={name} cannot be built for this recipe at image_size={image_size}: {cause}")
    built(make, name, image_size, False)  # the network is not to blame for a model that cannot be built at all
    raise SettingError(
        f"The pretrained weights of {name} could not be loaded: {cause}\n"
        "Without a network, copy the Hugging Face cache from another machine, give init_from=FILE.safetensors, "
        "or train from scratch with pretrained=false."
    )


def named_as(network: nn.Module, keys: Iterable[str]) -> nn.Module:
    """A holder of the network's own tensors, under the names that they have among `keys`.

    To give feature maps timm renames a model's `stages.0` to `stages_0`, or wraps it, but publishes the first names.
    """
    theirs, holder = {_flat(key): key for key in keys}, nn.Module()
    for key, tensor in network.state_dict().items():
        *path, last = theirs.get(_flat(key), key).split(".")
        module = holder
        for name in path:
            if not hasattr(module, name):
                module.add_module(name, nn.Module())
            module = module.get_submodule(name)
        module.register_buffer(last, tensor)
    return holder


def _flat(key: str) -> str:
    return re.sub(r"^((model|body|module)\.)+", "", key).replace(".", "_")
