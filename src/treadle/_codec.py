"""State as JSON plus named tensors, with no pickle.

Plain JSON would turn integer keys into text and tuples into lists. Here every container but a list is an object
with one tag, and decoding builds only the types below: it never imports a name found in a file.
"""

import hashlib
import json
import math
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.errors import SettingError

_MAPPINGS: dict[str, Callable[..., Any]] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES: dict[str, Callable[..., Any]] = {"tuple": tuple, "Size": torch.Size, "set": set, "frozenset": frozenset}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def encode(state: Any, path: str = "") -> tuple[Any, dict[str, Tensor]]:
    """A JSON tree, and the live tensors that it names. Each is named by its path, such as `optimizer/state/w`."""
    encoder = _Encoder()
    return encoder.encode(state, path), encoder.tensors


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.names: dict[Any, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (str, int, bool):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return self.items(value, path)
        if isinstance(value, Tensor):
            return self.tensor(value.detach(), path)
        if kind in (dict, OrderedDict, Counter):
            return {kind.__name__: self.pairs(value, path)}
        if kind in (tuple, torch.Size):
            return {kind.__name__: self.items(value, path)}
        if kind in (set, frozenset):
            return {kind.__name__: self.items(sorted(value, key=repr), path)}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [value.default_factory.__name__, self.pairs(value, path)]}
        if kind is deque:
            return {"deque": [value.maxlen, self.items(value, path)]}
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcUSmM":
            raw = torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8))
            tag = "ndarray" if isinstance(value, np.ndarray) else "scalar"
            return {tag: [value.dtype.str, list(value.shape), self.tensor(raw, path)]}
        if isinstance(value, PurePath):
            return {"Path": str(value)}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind in (torch.dtype, torch.device):
            return {kind.__name__: str(value)}
        if kind is random.Random:
            return {"Random": self.encode(value.getstate(), path)}
        if kind is np.random.Generator:
            return {"Generator": self.encode(value.bit_generator.state, path)}
        raise SettingError(
            f"Cannot save {path or 'the state'}: it is a {kind.__name__}, and checkpoints hold no pickled objects. "
            "Keep tensors, arrays, numbers, text, paths, and lists or dicts of them. In a callback, start the "
            "attribute's name with an underscore to leave it out, or define state_dict and load_state_dict."
        )

    def items(self, values: Any, path: str) -> list[Any]:
        return [self.encode(value, f"{path}/{index}") for index, value in enumerate(values)]

    def pairs(self, mapping: Any, path: str) -> list[Any]:
        prefix = f"{path}/" if path else ""
        return [[self.encode(key, path), self.encode(value, f"{prefix}{key}")] for key, value in mapping.items()]

    def tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.is_sparse:
            return {"sparse": [list(tensor.shape), *self.items((tensor._indices(), tensor._values()), path)]}
        if tensor.is_complex() and tensor.dtype != torch.complex64:  # safetensors has no other complex type
            return {"complex": self.tensor(torch.view_as_real(tensor), path)}
        # Tied weights are stored once. A sharded tensor has no address, and an empty one shares its own.
        address = tensor.data_ptr() if type(tensor) is Tensor and tensor.numel() else object()
        memory = (address, tensor.device, tensor.dtype, tensor.shape, tensor.stride())
        if memory not in self.names:
            while path in self.tensors or path == "__metadata__":
                path += "'"
            self.names[memory], self.tensors[path] = path, tensor
        return {"tensor": self.names[memory]}


def decode(tree: Any, tensors: dict[str, Tensor]) -> Any:
    """The state that `encode` was given. A tree that it could not have made raises a built-in error."""
    if isinstance(tree, list):
        return [decode(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((tag, body),) = tree.items()
    body = decode(body, tensors)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(body))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](body)
    match tag:
        case "tensor":
            return tensors[body]
        case "float":
            return math.nan if body == "nan" else float(body)  # one NaN object, so that equal histories compare equal
        case "sparse":
            return torch.sparse_coo_tensor(body[1], body[2], body[0], check_invariants=True)
        case "complex":
            return torch.view_as_complex(body)
        case "defaultdict":
            return defaultdict(_FACTORIES[body[0]], body[1])
        case "deque":
            return deque(body[1], body[0])
        case "ndarray" | "scalar":
            array = np.frombuffer(body[2].numpy().tobytes(), body[0]).reshape(body[1]).copy()
            return array if tag == "ndarray" else array[()]
        case "Path":
            return Path(body)
        case "bytes":
            return bytes.fromhex(body)
        case "dtype":
            return _DTYPES[body]
        case "device":
            return torch.device(body)
        case "Random":
            generator = random.Random()
            generator.setstate(body)
            return generator
        case "Generator":
            bits = _BIT_GENERATORS[body["bit_generator"]]()
            bits.state = body
            return np.random.Generator(bits)
    raise ValueError(f"unknown tag {tag!r}")


def digest(state: Any, path: str = "") -> str:
    """A short fingerprint of any state that can be encoded."""
    tree, tensors = encode(state, path)
    hasher = hashlib.sha256(json.dumps(tree).encode())
    for tensor in tensors.values():
        hasher.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
        hasher.update(flat.view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:12]
