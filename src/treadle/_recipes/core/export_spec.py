"""Describing a recipe's model for export: its inputs, outputs and preprocessing, in ONNX and in `treadle.load`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class ExportInput(NamedTuple):
    """One input of an exported model.

    Args:
        dtype: the tensor's type.
        shape: its sizes. A dynamic size is given by a name, and the first is `"batch"`, as in `("batch", 3, "width")`.
        meaning: a sentence for whoever feeds the model.
    """

    dtype: torch.dtype
    shape: tuple[int | str, ...]
    meaning: str


class ExportSpec(NamedTuple):
    """What a model takes and gives, in the ONNX file of `treadle export` and in `treadle.load`.

    Args:
        forward: takes the model and then the inputs in their order, and returns the outputs in theirs. It is exported
            with the model, so it may add steps such as a softmax.
        inputs: the inputs by name.
        outputs: a sentence on each output, by its name.
        metadata: further JSON values for the file's metadata, such as `{"classes": ["cat", "dog"]}`.
        preprocessing: what to do to a sample before the model gets it, as JSON values for the metadata.
        typical_sizes: a value for each dynamic size but `"batch"`. The export is traced and checked near these.
        size_multiple: the number that those sizes must be multiples of.
    """

    forward: Callable[..., Any]
    inputs: Mapping[str, ExportInput]
    outputs: Mapping[str, str]
    metadata: Mapping[str, object]
    preprocessing: Mapping[str, object]
    typical_sizes: Mapping[str, int] = {}
    size_multiple: int = 1


def export_metadata(spec: ExportSpec) -> dict[str, Any]:
    """Return the metadata of the exported model."""
    inputs = {}
    for name, (dtype, shape, meaning) in spec.inputs.items():
        inputs[name] = {"type": str(dtype).removeprefix("torch."), "shape": list(shape), "meaning": meaning}
    return {**spec.metadata, "inputs": inputs, "outputs": spec.outputs, "preprocessing": spec.preprocessing}


def at_typical_sizes(spec: ExportSpec) -> ExportSpec:
    """Return a copy in which only the batch size is dynamic."""
    inputs = {}
    for name, model_input in spec.inputs.items():
        shape = tuple(spec.typical_sizes.get(str(size), size) for size in model_input.shape)
        inputs[name] = model_input._replace(shape=shape)
    return spec._replace(inputs=inputs, typical_sizes={})


def example_inputs(spec: ExportSpec, batch: int, larger_by: int = 0) -> dict[str, Tensor]:
    """Return random inputs by name.

    `larger_by` enlarges the other dynamic sizes, each by another amount, so that no tracer takes two for one.
    """
    sizes = {}
    for number, (name, size) in enumerate(spec.typical_sizes.items(), 1):
        sizes[name] = size + larger_by * number * spec.size_multiple
    sizes["batch"] = batch
    generator = torch.Generator().manual_seed(batch)
    examples = {}
    for name, model_input in spec.inputs.items():
        shape = [sizes[size] if isinstance(size, str) else size for size in model_input.shape]
        noise = torch.rand(shape, generator=generator)
        if model_input.dtype == torch.uint8:
            noise = noise * 255
        examples[name] = noise.to(model_input.dtype)
    return examples


class ExportedModel(nn.Module):
    """A model together with its spec's `forward`, in evaluation mode."""

    def __init__(self, model: nn.Module, spec: ExportSpec) -> None:
        super().__init__()
        self.model = model
        self._spec_forward = spec.forward
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        """Return the model's outputs.

        Args:
            inputs: a tensor for each of the spec's inputs, in their order.
        """
        return self._spec_forward(self.model, *inputs)
