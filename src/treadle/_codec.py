"""Serializing a checkpoint's state as JSON plus named tensors, with no pickle.

Plain JSON would turn integer keys into text and tuples into lists. Here every container but a list is an object
with one tag, and decoding builds only the types below: it never imports a name found in a file.
"""

import hashlib
import json
import math
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle._configs import omega
from treadle.errors import SettingError

TREE = "__treadle__"
"""No tensor gets this name, so a file may keep the tree under it."""

_MAX_DEPTH = 64
_MAPPINGS: dict[str, Callable[..., object]] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES: dict[str, Callable[..., object]] = {"tuple": tuple, "Size": torch.Size, "set": set, "frozenset": frozenset}
_MADE_OF_TENSORS = ("sparse", "complex", "ndarray", "scalar")
_FACTORIES = {cls.__name__: cls for cls in (int, float, list, dict, set)}
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def encode(state: object, path: str = "") -> tuple[object, dict[str, Tensor]]:
    """Return a JSON tree, and the live tensors that it names. A tensor's name is its path: `optimizer/state/w`."""
    encoder = _Encoder()
    return encoder.encode(state, path), encoder.tensors


class _Encoder:
    """Builds the JSON tree of one state, and collects its tensors."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names_by_memory: dict[tuple[object, ...], str] = {}
        self._depth = 0

    def encode(self, value: object, path: str) -> object:
        if self._depth > _MAX_DEPTH:
            raise SettingError(
                f"Cannot save {path[:100]}: it holds itself, or is nested over {_MAX_DEPTH} levels deep."
            )
        self._depth += 1
        tree = self._encode_by_type(value, path)
        self._depth -= 1
        return tree

    def _encode_by_type(self, value: Any, path: str) -> object:
        cls = type(value)
        if value is None or cls in (str, int, bool):
            return value
        if cls is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if cls is list:
            return self._encode_items(value, path)
        if isinstance(value, Tensor) and value.layout in (torch.strided, torch.sparse_coo):
            return self._encode_tensor(value.detach(), path)
        if cls in (dict, OrderedDict, Counter):
            return {cls.__name__: self._encode_pairs(value, path)}
        if cls in (tuple, torch.Size):
            return {cls.__name__: self._encode_items(value, path)}
        if cls in (set, frozenset):
            return {cls.__name__: self._encode_items(sorted(value, key=repr), path)}
        if cls is defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [value.default_factory.__name__, self._encode_pairs(value, path)]}
        if cls is deque:
            return {"deque": [value.maxlen, self._encode_items(value, path)]}
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcUSmM":
            array = np.array(value, order="C")  # an empty NumPy string has no size until it is in an array
            raw_bytes = torch.from_numpy(array.reshape(-1).view(np.uint8))
            tag = "ndarray" if isinstance(value, np.ndarray) else "scalar"
            return {tag: [array.dtype.str, list(array.shape), self._encode_tensor(raw_bytes, path)]}
        if isinstance(value, PurePath):
            return {"Path": str(value)}
        if cls is bytes:
            return {"bytes": value.hex()}
        if cls in (torch.dtype, torch.device):
            return {cls.__name__: str(value)}
        if cls is random.Random:
            return {"Random": self.encode(value.getstate(), path)}
        if cls is np.random.Generator:
            return {"Generator": self.encode(value.bit_generator.state, path)}
        if omega.is_omegaconf(value):  # such as the betas of an optimizer that Hydra has built
            return self.encode(omega.resolved(value), path)
        raise SettingError(
            f"Cannot save {path or 'the state'}: it is a {cls.__name__}, and checkpoints hold no pickled objects. "
            "Keep tensors, arrays, numbers, text, paths, and lists or dicts of them. In a callback, start the "
            "attribute's name with an underscore to leave it out, or define state_dict and load_state_dict."
        )

    def _encode_items(self, values: Iterable[object], path: str) -> list[object]:
        return [self.encode(value, f"{path}/{index}") for index, value in enumerate(values)]

    def _encode_pairs(self, mapping: Mapping[object, object], path: str) -> list[object]:
        prefix = f"{path}/" if path else ""
        return [[self.encode(key, path), self.encode(value, f"{prefix}{key}")] for key, value in mapping.items()]

    def _encode_tensor(self, tensor: Tensor, path: str) -> dict[str, object]:
        if tensor.is_sparse:
            return {"sparse": [list(tensor.shape), *self._encode_items((tensor._indices(), tensor._values()), path)]}
        if tensor.is_conj() or tensor.is_neg():  # such a view has its source's address, and other values
            tensor = tensor.resolve_conj().resolve_neg()
        if tensor.is_complex() and tensor.dtype != torch.complex64:  # safetensors has no other complex type
            return {"complex": self._encode_tensor(torch.view_as_real(tensor), path)}
        memory = (
            address_of(tensor),
            tensor.device,
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
        )  # ties are stored once
        if memory not in self._names_by_memory:
            path = path.encode(errors="backslashreplace").decode()  # safetensors reads only UTF-8
            while path in self.tensors or path in ("__metadata__", TREE):
                path += "'"
            self._names_by_memory[memory] = path
            self.tensors[path] = tensor
        return {"tensor": self._names_by_memory[memory]}


def address_of(tensor: Tensor) -> object:
    """Return a value that is equal for tensors that begin at the same memory, such as tied weights."""
    if hasattr(tensor, "to_local"):  # by its storage, since a shard may be empty on some ranks, and all must agree
        shard = tensor.detach().to_local()  # type: ignore[attr-defined]
        return shard.untyped_storage(), shard.storage_offset()
    return tensor.data_ptr() if type(tensor) is Tensor and tensor.numel() else object()


def decode(tree: object, tensors: dict[str, Tensor], stand_in: Callable[[str], object] | None = None) -> Any:
    """Return the state that `encode` was given. Raise a `ValueError` that says where, if the tree is malformed.

    Args:
        stand_in: gives what to return in place of a tensor, by its name. An array or a sparse tensor gets none.
    """
    used_buffers: set[int] = set()

    def walk(node: object, path: str, depth: int, *, needs_tensors: bool) -> object:
        if not isinstance(node, (list, dict)):
            return node
        if depth > 4 * _MAX_DEPTH + 8:  # a level of the state is up to four of the tree
            raise ValueError(f"its state is nested over {_MAX_DEPTH} levels deep")
        if isinstance(node, list):
            if len(node) == 2 and isinstance(node[0], str):  # a key and its value
                path += f"/{node[0][:40]}"
            return [walk(item, path, depth + 1, needs_tensors=needs_tensors) for item in node]
        tagged = [
            (tag, walk(body, path, depth + 1, needs_tensors=tag in _MADE_OF_TENSORS)) for tag, body in node.items()
        ]
        try:
            ((tag, body),) = tagged
            if stand_in and tag == "tensor" and isinstance(body, str) and not needs_tensors:
                return stand_in(body)
            return _decode_tagged(tag, body, tensors, used_buffers)
        except Exception as error:  # torch and NumPy have errors of many kinds
            raise ValueError(f"{path or 'its state'} holds no sound {'/'.join(node)[:40]!r}: {error}") from None

    return walk(tree, "", 0, needs_tensors=False)


def _decode_tagged(tag: str, body: Any, tensors: dict[str, Tensor], used_buffers: set[int]) -> object:
    """Build the value of `{tag: body}`. `used_buffers` has the ids of the tensors that became NumPy arrays.

    Each body's type is matched first: `tuple` would also run through an empty tensor of a trillion rows.
    """
    match tag, body:
        case _, list() if tag in _MAPPINGS:
            return _MAPPINGS[tag](_dict_from_pairs(body))
        case _, list() if tag in _SEQUENCES:
            return _SEQUENCES[tag](body)
        case "tensor", str():
            return tensors[body]
        case "float", "nan" | "inf" | "-inf":
            return math.nan if body == "nan" else float(body)  # one NaN object, so that equal histories compare equal
        case "sparse", [list(shape), Tensor() as indices, Tensor() as values]:
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        case "complex", Tensor():
            return torch.view_as_complex(body)
        case "defaultdict", [str(factory), list(pairs)]:
            return defaultdict(_FACTORIES[factory], _dict_from_pairs(pairs))
        case "deque", [length, list(items)]:
            return deque(items, length)
        case "ndarray" | "scalar", [str(dtype), list(shape), Tensor() as raw] if id(raw) not in used_buffers:
            used_buffers.add(id(raw))  # each use is a copy, so many uses of one tensor would fill the memory
            array = np.frombuffer(raw.numpy().tobytes(), dtype).reshape(shape).copy()
            return array if tag == "ndarray" else array[()]
        case "Path", str():
            return Path(body)
        case "bytes", str():
            return bytes.fromhex(body)
        case "dtype", str():
            return _DTYPES[body]
        case "device", str():
            return torch.device(body)
        case "Random", tuple():
            generator = random.Random()
            generator.setstate(body)
            return generator
        case "Generator", dict():
            bit_generator = _BIT_GENERATORS[body["bit_generator"]]()
            bit_generator.state = body
            state = bit_generator.state
            # NumPy does not check these two positions, and would read outside its buffers.
            if 0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4:
                return np.random.Generator(bit_generator)
    raise ValueError("Treadle writes no such thing")


def _dict_from_pairs(pairs: list[Any]) -> dict[object, object]:
    if not all(isinstance(pair, list) for pair in pairs):
        raise ValueError("its entries are not pairs")
    return dict(pairs)


def digest(state: object, path: str = "") -> str:
    """Return a short fingerprint of any state that can be encoded."""
    tree, tensors = encode(state, path)
    hasher = hashlib.sha256(json.dumps(tree).encode())
    for tensor in tensors.values():
        hasher.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
        hasher.update(flat.view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:12]
