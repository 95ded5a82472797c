"""Following every channel through a real forward pass, to learn which ones can only be removed together.

Each channel gets a number, which travels with its tensor. Channels that meet, as in a residual join, are tied. Those
that reach the output, or an operation that is not known here, are pinned: they stay.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treadle import _nest

Axis = tuple[str, int]
"""A parameter or buffer by name, and one of its dimensions."""

_EACH_ALONE = """relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh softplus
clamp clip abs neg exp sqrt rsqrt square contiguous clone detach float double half bfloat16 to type_as
dropout dropout1d dropout2d dropout3d"""
_IN_SPACE = " ".join(f"{a}{b}_pool{n}d" for a in ("", "adaptive_") for b in ("avg", "max") for n in (1, 2, 3))
_MOVES = """view reshape flatten unflatten squeeze unsqueeze permute transpose expand expand_as flip getitem pad
pixel_unshuffle"""


class Channels(NamedTuple):
    dim: int
    numbers: np.ndarray


class Product(NamedTuple):
    """One use of a convolution's or a linear layer's weight."""

    weight: str
    flops: float
    """For each of the weight's elements."""
    reads: int | None
    """The weight's dimension that meets all of the input's channels, if one does."""
    is_first: bool
    """Whether its input's channels come from no other such layer."""


class Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, *, trusts_sizes: bool) -> None:
        """`x.view(-1, 400)` may have worked out its 400, or may hold it as a constant. Without trust it is pinned."""
        super().__init__()
        self.axes: dict[Axis, np.ndarray] = {}
        self.products: list[Product] = []
        self.ties: list[tuple[np.ndarray, np.ndarray]] = []
        self.pins: list[tuple[np.ndarray, str]] = []
        self.misused: dict[str, str] = {}
        """Tensors of the model that also went into an unknown operation."""
        self.count, self._trusts_sizes = 0, trusts_sizes
        self._names = {id(tensor): name for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
        self._seen: dict[int, tuple[Tensor, Channels]] = {}  # holding the tensor keeps its id its own
        rules: dict[str, Callable[..., Channels | None]] = {
            "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear": self._product,
            "batch_norm instance_norm prelu": self._norm,
            "add sub mul div truediv radd rsub rmul iadd isub imul itruediv pow maximum minimum": self._join,
            "cat concat concatenate": self._concatenation,
            "mean sum amax amin": self._reduction,
            "pixel_shuffle": self._shuffle,
            f"{_IN_SPACE} interpolate": self._in_space,
            _EACH_ALONE: self._alone,
            _MOVES: self._move,
        }
        self._rules = {name: rule for names, rule in rules.items() for name in names.split()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output, name = func(*args, **kwargs), getattr(func, "__name__", "an operation").strip("_")
        inputs = [leaf for leaf in _nest.leaves([args, kwargs]) if id(leaf) in self._seen or id(leaf) in self._names]
        if not inputs or not (name == "setitem" or any(isinstance(leaf, Tensor) for leaf in _nest.leaves(output))):
            return output
        rule = self._rules.get(name) if args and isinstance(output, Tensor) else None
        if found := rule and rule(name, func, args, kwargs, output):
            self._seen[id(output)] = output, found
        else:
            self.pin(inputs, name)
        return output

    def pin(self, tensors: Any, reason: str) -> None:
        for tensor in _nest.leaves(tensors):
            if own := self._of(tensor):
                self.pins.append((own.numbers, reason))
            elif id(tensor) in self._names:
                self.misused[self._names[id(tensor)]] = reason

    def _product(self, name: str, func: Any, args: Any, kwargs: Any, output: Tensor) -> Channels | None:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        source, weight, bias = given["input"], given["weight"], given.get("bias")
        is_transposed, dim = "transpose" in name, source.ndim - weight.ndim + 1
        groups = args[6] if len(args) > 6 else kwargs.get("groups", 1)
        if not self._are_own(weight, bias):
            self.pins.append((self._new(0), "a layer with computed weights"))
        if not self._are_own(weight, bias) or (is_transposed and groups > 1):
            return None
        before, width = self._along(source, dim, name), output.shape[dim]
        if groups > 1 and weight.shape[1] == 1:  # depthwise
            after = before.repeat(width // groups)
        else:  # groups must stay of one size, so each loses the same places
            after = np.tile(self._new(width // groups), groups)
            self.ties.append((before, np.tile(before[: len(before) // groups], groups)))
            self._label(weight, int(not is_transposed), before[: len(before) // groups])
        self._label(weight, int(is_transposed), after)
        self._label(bias, 0, after)
        places = source.numel() / source.shape[dim] if is_transposed else output.numel() / width
        reads = int(not is_transposed) if groups == 1 else None
        self.products.append(Product(self._names[id(weight)], 2 * places, reads, is_first=not self._of(source)))
        return Channels(dim, after)

    def _norm(self, name: str, func: Any, args: Any, kwargs: Any, output: Tensor) -> Channels | None:
        tensors = [leaf for leaf in _nest.leaves([args[1:], kwargs]) if isinstance(leaf, Tensor)]
        if not self._are_own(*tensors) or output.ndim < 2:
            return None
        numbers = self._along(args[0], 1, name)
        for tensor in tensors:
            if tensor.numel() == len(numbers):
                self._label(tensor, 0, numbers)
        return Channels(1, numbers)

    def _join(self, name: str, func: Any, args: Any, kwargs: Any, output: Tensor) -> Channels | None:
        operands = [leaf for leaf in _nest.leaves([args, kwargs]) if isinstance(leaf, Tensor)]
        known = [(own, tensor.ndim) for tensor in operands if (own := self._of(tensor))]
        if not known:
            return None
        own, ndim = max(known, key=lambda pair: len(pair[0].numbers))
        if len(own.numbers) != output.shape[own.dim - ndim]:
            return None
        for tensor in operands:
            dim = own.dim - ndim + tensor.ndim
            if dim < 0 or tensor.shape[dim] != len(own.numbers):
                self.pin(tensor, name)
            elif id(tensor) in self._names:
                self._label(tensor, dim, own.numbers)
            else:
                self.ties.append((own.numbers, self._along(tensor, dim, name)))
        return Channels(own.dim - ndim + output.ndim, own.numbers)

    def _concatenation(self, name: str, func: Any, args: Any, kwargs: Any, output: Tensor) -> Channels | None:
        dim = next((own.dim for tensor in args[0] if (own := self._of(tensor))), None)
        if dim is None or any(tensor.ndim != output.ndim for tensor in args[0]):
            return None
        parts = [self._along(tensor, dim, name) for tensor in args[0]]
        if sum(map(len, parts)) == output.shape[dim]:
            return Channels(dim, np.concatenate(parts))
        self.ties += [(parts[0], part) for part in parts]
        return Channels(dim, parts[0])

    def _reduction(self, name: str, func: Any, args: Any, kwargs: Any, output: Tensor) -> Channels | None:
        own, over = self._of(args[0]), args[1] if len(args) > 1 else kwargs.get("dim")
        dims = [dim % args[0].ndim for dim in _nest.leaves(over) if isinstance(dim, int)]
        if not own or not dims or own.dim in dims:
            return None
        return own if output.ndim == args[0].ndim else own._replace(dim=own.dim - sum(d < own.dim for d in dims))

    def _shuffle(self, name: str, func: Any, args: Any, kwargs: Any, output: Tensor) -> Channels | None:
        squares = self._along(args[0], output.ndim - 3, name).reshape(output.shape[-3], -1)
        self.ties += [(squares[:, 0], column) for column in squares.T]
        return Channels(output.ndim - 3, squares[:, 0])

    def _in_space(self, name: str, func: Any, args: Any, kwargs: Any, output: Tensor) -> Channels | None:
        own, space = self._of(args[0]), int(name[-2]) if name.endswith("d") else output.ndim - 2
        return own if own and own.dim < output.ndim - space else None

    def _alone(self, name: str, func: Any, args: Any, kwargs: Any, output: Tensor) -> Channels | None:
        return self._of(args[0])

    def _move(self, name: str, func: Any, args: Any, kwargs: Any, output: Tensor) -> Channels | None:
        """Move the channels' places in the same way, and see where they end up."""
        source, own = args[0], self._of(args[0])
        if not own or not output.numel() or output.dtype != source.dtype:
            return None
        if name == "pad":
            widths = args[1] if len(args) > 1 else kwargs["pad"]
            return own if not any(widths[2 * (source.ndim - 1 - own.dim) :][:2]) else None
        count, shape = len(own.numbers), [-1 if dim == own.dim else 1 for dim in range(source.ndim)]
        places = torch.empty_like(source, dtype=torch.float32).copy_(torch.arange(count).view(shape))
        moved = func(places, *args[1:], **kwargs)
        dims = [dim for dim in range(moved.ndim) if moved.ne(moved.narrow(dim, 0, 1)).any()]
        if len(dims) != 1:
            return None
        order = moved.movedim(dims[0], -1)[(0,) * (moved.ndim - 1)].long().cpu().numpy()
        sizes = _nest.leaves([args[1:], kwargs])
        is_doubtful = name in ("view", "reshape", "unflatten", "expand") and len(order) in sizes
        if (is_doubtful and not self._trusts_sizes) or np.ptp(np.bincount(order, minlength=count)):
            return None
        return Channels(dims[0], own.numbers[order])

    def _of(self, tensor: Any) -> Channels | None:
        return self._seen[id(tensor)][1] if id(tensor) in self._seen else None

    def _along(self, tensor: Tensor, dim: int, name: str) -> np.ndarray:
        """The numbers along `dim`. If the tensor's channels lie elsewhere, or are unknown, nothing there can go."""
        if (own := self._of(tensor)) and own.dim == dim:
            return own.numbers
        self.pin(tensor, name)
        self.pins.append((numbers := self._new(tensor.shape[dim]), ""))
        return numbers

    def _new(self, count: int) -> np.ndarray:
        self.count += count
        return np.arange(self.count - count, self.count)

    def _are_own(self, *tensors: Tensor | None) -> bool:
        return all(tensor is None or id(tensor) in self._names for tensor in tensors)

    def _label(self, tensor: Tensor | None, dim: int, numbers: np.ndarray) -> None:
        if tensor is not None:  # a layer that is used twice ties what it meets
            self.ties.append((self.axes.setdefault((self._names[id(tensor)], dim), numbers), numbers))
