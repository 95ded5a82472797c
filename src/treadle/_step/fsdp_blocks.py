"""Choosing a model's blocks: the layers whose parameters FSDP gathers for their own forward pass only."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

LARGE_PARAMETERS = 1_000_000
"""From this size a single layer is worth a gather of its own."""
_MAX_SHARE = 0.25
"""A large block with more of the model than this is split further, if it has blocks within."""


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the outermost layers within lists of layers that are compound or large, and share no parameter."""
    use_counts = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
    max_size = max(_MAX_SHARE * _size(model), LARGE_PARAMETERS)

    def can_be_block(layer: nn.Module) -> bool:
        is_never_called = isinstance(layer, (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict))
        is_compound = any(True for _ in layer.children())
        has_only_unshared_params = {use_counts[param] for param in layer.parameters()} == {1}
        return has_only_unshared_params and not is_never_called and (is_compound or _size(layer) >= LARGE_PARAMETERS)

    def blocks_within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if not (isinstance(module, (nn.Sequential, nn.ModuleList)) and can_be_block(child)):
                yield from blocks_within(child)
                continue
            inner_blocks = list(blocks_within(child)) if _size(child) > max_size else []
            holds_most_in_blocks = 2 * sum(map(_size, inner_blocks)) > _size(child)
            yield from inner_blocks if holds_most_in_blocks else [child]

    return list(blocks_within(model))


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())
