"""Keeping NaN out of the gradient when a loss term is a mean over nothing, as when every label is ignored.

Such a term is 0/0, and its gradient is NaN even when the term is multiplied by its weight of zero.
"""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from treadle import _nest
from treadle._step.result import Weight

_Gradients = tuple[Tensor | None, ...]


def guard_empty_terms(terms: dict[str, Tensor], weights: Mapping[str, Weight], module: nn.Module) -> None:
    """Make the backward pass safe for terms whose weight is zero. It may replace an entry of `terms`."""
    empty_names = [name for name in terms if not isinstance(weights[name], Tensor) and not weights[name]]
    if empty_names:
        nodes_of_other_terms = backward_nodes(term for name, term in terms.items() if name not in empty_names)
        for node in backward_nodes(terms[name] for name in empty_names) - nodes_of_other_terms:
            node.register_hook(_zero_nans_hook)

    for name, term in terms.items():
        weight = weights[name]
        # A weight on a GPU is not read, so there we can only guard a final `sum / count`.
        if isinstance(weight, Tensor) and term.grad_fn and term.grad_fn.name().startswith("Div"):
            term.grad_fn.register_hook(partial(_zero_if_empty_hook, weight))

    if len(empty_names) == len(terms) and not terms[empty_names[0]].requires_grad:
        # Every process must run a backward pass, so the loss is tied to some parameter.
        any_param = next((param for param in module.parameters() if param.requires_grad), torch.zeros(()))
        terms[empty_names[0]] = any_param.sum() * 0


def backward_nodes(terms: Iterable[Tensor]) -> set[Node]:
    """Return the nodes of the terms' autograd graph, except the leaves' nodes, which outlive the backward pass."""
    nodes: set[Node] = set()
    pending: list[Node | None] = [term.grad_fn for term in terms]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes and node.next_functions:
            nodes.add(node)
            pending += [next_node for next_node, _ in node.next_functions]
    return nodes


def _zero_nans_hook(grad_inputs: _Gradients, grad_outputs: _Gradients) -> _Gradients:
    return _nest.map_tensors(_zero_nans, grad_inputs)


def _zero_nans(gradient: Tensor) -> Tensor:
    return gradient if gradient.is_sparse else gradient.masked_fill(gradient.isnan(), 0)


def _zero_if_empty_hook(weight: Tensor, grad_inputs: _Gradients, grad_outputs: _Gradients) -> _Gradients:
    return _nest.map_tensors(lambda gradient: gradient.where(weight > 0, 0), grad_inputs)
