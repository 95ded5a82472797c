"""Image networks, which take uint8 batches and normalise them on the device."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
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


def timm_model(name: str, image_size: int, *, pretrained: bool, **options: Any) -> Any:
    import timm

    config = timm_config(name)
    if config and config.fixed_input_size:
        options["img_size"] = image_size
    return built(lambda weights: timm.create_model(name, pretrained=weights, **options), name, image_size, pretrained)


def timm_config(name: str) -> Any:
    """That of a model of timm's own registry. A name that points elsewhere, as `hf-hub:` does, is refused."""
    import timm

    if ":" in name or not timm.is_model(name):
        raise SettingError(f"model={name} is not one of timm's.{nearest(name, timm.list_models())}")
    try:
        return timm.get_pretrained_cfg(name)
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
