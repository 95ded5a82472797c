"""Copying a model that has been trained."""

import copy

from torch import Tensor, nn

from treadle import _nest


def copy_model(model: nn.Module) -> nn.Module:
    """Return a deep copy, in which tensors that are part of an autograd graph are detached.

    `deepcopy` alone refuses those, such as a feature that the last step left in an attribute.
    """
    detached = {}
    for module in model.modules():
        for leaf in _nest.leaves(list(vars(module).values())):
            if isinstance(leaf, Tensor) and not leaf.is_leaf:
                detached[id(leaf)] = leaf.detach().clone()
    return copy.deepcopy(model, detached)
