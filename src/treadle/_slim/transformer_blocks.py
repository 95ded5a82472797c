"""What refitting must know of a transformer: which layers write to the residual stream, and which tokens matter."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_PARTS = ("norm1", "attn.qkv", "attn.proj", "ls1", "norm2", "mlp.fc1", "mlp.fc2", "ls2")
_LEAST_SCALE = 0.1
"""A channel whose LayerScale is under this share of the median makes up for less than all of its error."""


class Branch(NamedTuple):
    """The attention or the MLP of a block, which adds `scale(last(...(first(norm(stream)))))` to the stream.

    The fields are the layers' names in the model.
    """

    norm: str
    first: str
    last: str
    scale: str

    def inverse_scales(self, model: nn.Module) -> Tensor | float:
        """Return what `last` must give, in each channel, to add 1 to the stream."""
        scales = getattr(model.get_submodule(self.scale), "gamma", None)
        if scales is None:
            return 1.0
        squares = scales.float().square()
        return scales / (squares + _LEAST_SCALE**2 * squares.median()).clamp(min=torch.finfo(squares.dtype).tiny)


def branches_of(model: nn.Module) -> list[Branch]:
    """Return the branches of all blocks that are laid out as timm's `Block` is."""
    layers = dict(model.named_modules())
    branches = []
    for block_name in layers:
        names = [f"{block_name}.{part}".removeprefix(".") for part in _PARTS]
        if all(name in layers for name in names):
            branches += [Branch(*names[:4]), Branch(*names[4:])]
    return branches


class TokenWeights:
    """How much each token's position matters in each branch, by the squared gradient of the loss there.

    A classifier's last blocks matter mostly for the class token, which is only one row in hundreds.
    """

    def __init__(self) -> None:
        self._square_sums: dict[tuple[Branch, int], Tensor] = {}  # by the number of tokens too

    def recording(self, backward_passes: Callable[[nn.Module], Iterable[Any]], model: nn.Module) -> Iterator[Any]:
        """Yield from `backward_passes(model)`, and record its gradients."""

        def watch(branch: Branch, layer: nn.Module, inputs: object, output: Tensor) -> None:
            if output.requires_grad and output.ndim == 3:
                output.register_hook(partial(self._record, branch))

        with ExitStack() as hooks:
            for branch in branches_of(model):
                hooks.enter_context(model.get_submodule(branch.scale).register_forward_hook(partial(watch, branch)))
            yield from backward_passes(model)

    def of(self, branch: Branch, num_tokens: int) -> Tensor:
        """Return a weight for each position, on the CPU. Half of the total is spread evenly."""
        square_sums = self._square_sums.get((branch, num_tokens), torch.ones(num_tokens))
        return 1 + (square_sums / square_sums.mean()).nan_to_num(1, 1, 1)

    def _record(self, branch: Branch, gradient: Tensor) -> None:
        key = branch, gradient.shape[1]
        self._square_sums[key] = gradient.float().square().sum((0, 2)).cpu() + self._square_sums.get(key, 0)
