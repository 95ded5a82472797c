"""Running a block of timm's vision transformer with the fastest attention for its device and its number of tokens."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode, has_torch_function

_MIN_TOKENS_HEAD_BY_HEAD = 1100


def run_block(block: Any, tokens: Tensor) -> Tensor:
    """Return the block's output.

    On a CPU, attention by plain matrix products takes half the time of the fused kernel. With many tokens that holds
    only if the heads take turns, so that one head's weights stay in the processor's cache.
    """
    if not tokens.is_cpu:
        return block(tokens)
    is_traced = torch.compiler.is_compiling() or has_torch_function((tokens,))
    head_by_head = not is_traced and tokens.shape[1] >= _MIN_TOKENS_HEAD_BY_HEAD
    was_fused = block.attn.fused_attn
    block.attn.fused_attn = head_by_head
    try:
        with _HeadByHead() if head_by_head else nullcontext():
            return block(tokens)
    finally:
        block.attn.fused_attn = was_fused


class _HeadByHead(TorchFunctionMode):
    """Takes the place of the fused kernel, where that is called without a mask or dropout."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is not scaled_dot_product_attention or len(args) != 3 or any(map(_is_set, kwargs.values())):
            return function(*args, **kwargs)
        queries, keys, values = (tensor.flatten(0, 1) for tensor in args)
        queries = queries * queries.shape[-1] ** -0.5
        heads = [(query @ key.T).softmax(-1) @ value for query, key, value in zip(queries, keys, values, strict=True)]
        return torch.stack(heads).unflatten(0, args[0].shape[:2])


def _is_set(argument: object) -> bool:
    return isinstance(argument, Tensor) or bool(argument)
