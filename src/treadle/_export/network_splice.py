"""An exported model in two parts: the network, and the steps around it, such as a softmax or a mirrored second pass.

The network alone can then be quantised, and scored by a recipe's own objective. The file holds that very network.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from treadle import _nest
from treadle._export.onnx_export import OnnxSession

_DOMAIN = "treadle"


@contextmanager
def exported_as_placeholder(model: nn.Module) -> Iterator[None]:
    """Within the context, the exporter writes each call of the model as one node, for `spliced` to fill."""

    def to_placeholder(_: nn.Module, inputs: tuple[Tensor, ...], output: object) -> object:
        tensors = _nest.leaves(output)  # they give the shapes, and the exporter drops what computed them
        placeholders = torch.onnx.ops.symbolic_multi_out(
            f"{_DOMAIN}::Network",
            inputs,
            dtypes=[tensor.dtype for tensor in tensors],
            shapes=[tensor.shape for tensor in tensors],
            version=1,
        )
        return _like(output, placeholders)

    with model.register_forward_hook(to_placeholder):
        yield


def spliced(frame: bytes, network: bytes) -> bytes:
    """Return the model `frame` with the nodes of `network` in the place of each placeholder. They share its weights."""
    model = onnx.load_from_string(frame)
    inner = onnx.load_from_string(network)
    inner_graph = onnx.compose.add_prefix_graph(inner.graph, "network/")
    nodes: list[onnx.NodeProto] = []
    for index, node in enumerate(model.graph.node):
        nodes += _inlined(inner_graph, node, f"/{index}") if node.domain == _DOMAIN else [copy.deepcopy(node)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(inner_graph.initializer)

    versions = {opset.domain: opset.version for opset in (*inner.opset_import, *model.opset_import)}
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(name, versions[name]) for name in sorted({n.domain for n in nodes}))
    return model.SerializeToString()


@contextmanager
def running_in_onnx_runtime(model: nn.Module, network: bytes, examples: dict[str, Tensor]) -> Iterator[None]:
    """Within the context, calling the model runs `network`. `examples` has an example of each input, by its name."""
    session = OnnxSession(network)
    with torch.no_grad():
        example_output = model(*examples.values())

    def forward(*inputs: Tensor) -> object:
        outputs = session(dict(zip(examples, inputs, strict=True)))
        return _like(example_output, [torch.from_numpy(output) for output in outputs])

    with _replaced_forward(model, forward):
        yield


def _inlined(graph: onnx.GraphProto, call: onnx.NodeProto, suffix: str) -> list[onnx.NodeProto]:
    """Return the graph's nodes as they stand for one call, with `suffix` on the name of all that they compute."""
    names = {name: name + suffix for node in graph.node for name in node.output if name}
    names |= {value.name: name for value, name in zip(graph.input, call.input, strict=True)}
    nodes = [copy.deepcopy(node) for node in graph.node]
    for node in nodes:
        node.name += suffix
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for value, name in zip(graph.output, call.output, strict=False):
        if name:  # an output that nothing reads may have none
            nodes.append(helper.make_node("Identity", [names[value.name]], [name]))
    return nodes


@contextmanager
def _replaced_forward(model: nn.Module, forward: Callable[..., object]) -> Iterator[None]:
    model.forward = forward
    try:
        yield
    finally:
        del model.forward


def _like(nest: object, tensors: Sequence[Tensor]) -> object:
    """Return the tensors in the containers of `nest`."""
    remaining = iter(tensors)
    return _nest.map_leaves(lambda _: next(remaining), nest)
