"""A recipe's model as it is handed on: to ONNX, or to the user's own program."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class ExportInput(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | str, ...]
    """A size that is free has a name."""
    meaning: str


class ExportSpec(NamedTuple):
    answer: Callable[..., Any]
    """From the model and the inputs to the outputs."""
    inputs: Mapping[str, ExportInput]
    outputs: Mapping[str, str]
    """The meaning of each."""
    names: Mapping[str, Any]
    """Such as the classes."""
    preprocessing: Mapping[str, Any]
    usual: Mapping[str, int] = {}
    """A typical value of each free size but the batch's."""
    multiple: int = 1
    """What those must be multiples of."""

    def about(self) -> dict[str, Any]:
        inputs = {
            name: {"type": str(own.dtype).removeprefix("torch."), "shape": list(own.shape), "meaning": own.meaning}
            for name, own in self.inputs.items()
        }
        return {
            **self.names,
            "inputs": inputs,
            "outputs": self.outputs,
            "preprocessing": self.preprocessing,
        }

    def at_usual_size(self) -> "ExportSpec":
        """With the batch's as its one free size."""
        inputs = {
            name: own._replace(shape=tuple(self.usual.get(str(size), size) for size in own.shape))
            for name, own in self.inputs.items()
        }
        return self._replace(inputs=inputs, usual={})

    def examples(self, batch: int, larger_by: int = 0) -> dict[str, Tensor]:
        """Noise. The other free sizes are made to differ, so that no tracer takes them for one."""
        sizes = {name: size + larger_by * n * self.multiple for n, (name, size) in enumerate(self.usual.items(), 1)}
        sizes, generator = sizes | {"batch": batch}, torch.Generator().manual_seed(batch)
        shapes = {name: [sizes[n] if isinstance(n, str) else n for n in own.shape] for name, own in self.inputs.items()}
        noise = {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}
        types = {name: own.dtype for name, own in self.inputs.items()}
        return {name: (own * 255 if types[name] == torch.uint8 else own).to(types[name]) for name, own in noise.items()}


class ExportedModel(nn.Module):
    def __init__(self, model: nn.Module, interface: ExportSpec) -> None:
        super().__init__()
        self.model, self._answer = model, interface.answer
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        return self._answer(self.model, *inputs)


def pixels(height: int | str, width: int | str, bands: int = 3) -> dict[str, ExportInput]:
    meaning = f"{'RGB' if bands == 3 else 'Bands'} from 0 to 255. The model normalises them itself."
    return {"images": ExportInput(torch.uint8, ("batch", height, width, bands), meaning)}


def depth_of_bands(facts: Mapping[str, Any]) -> dict[str, Any]:
    """How a file's values become the model's 0 to 255."""
    about: dict[str, Any] = {}
    if "value_type" in facts:
        about["value_type"] = facts["value_type"]
        about["bands"] = 1 if facts["is_grey"] else facts["bands"]
        about["values"] = (
            "The model is for files of that value_type and number of bands. Repeat one grey band three times. "
            "Blend transparent pixels with 255, and set those without data to 255."
        )
    if facts.get("ranges"):
        about["ranges"] = facts["ranges"]
        about["deep_images"] = (
            "Before resizing, map each band so that its numbers in ranges become evenly spaced levels from 0 to 255, "
            "with straight lines between them. Clip, and round."
        )
    return about
