"""Giving values to a model that was built on the meta device, without ever holding all of it.

The tensors are taken in groups of a few layers. For each group the initialisation runs with only that group's tensors
real, under a seed of the group's own, and each rank keeps its rows. So the values depend on the model and the seed
alone, and a parent may initialise its children's tensors, as `nn.MultiheadAttention` does.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle import _seeding
from treadle._checkpoint.shards import is_sharded, local_rows, local_shard
from treadle._checkpoint.weights import plain_name, sharded_like
from treadle._logging.name_lists import first_names
from treadle._step.model_calls import snapshot_vars
from treadle._step.writable import is_writable
from treadle.errors import SettingError

Initializer = Callable[[Any], object]
"""Initialises a model's tensors in place."""

_GROUP_ELEMENTS = 1 << 22
"""Layers are grouped up to this size. Changing it changes the weights that a seed gives."""
_RESET_METHODS = ("reset_parameters", "_reset_parameters")
_UNSET_BYTE = 0xA5
_MAX_NAMES_SHOWN = 4


class _Slot(NamedTuple):
    """An attribute of a module that holds a tensor."""

    path: str
    module: nn.Module
    holder: dict[str, Any]
    """The module's `_parameters`, `_buffers` or `__dict__`."""
    key: str

    @property
    def name(self) -> str:
        return plain_name(f"{self.path}.{self.key}".lstrip(".")).removeprefix("model.")


@dataclass(eq=False)
class _MetaTensor:
    """A tensor without values. It has several slots if it is tied."""

    original: Tensor
    slots: list[_Slot]

    @property
    def name(self) -> str:
        return self.slots[0].name

    @property
    def live(self) -> Tensor:
        return self.slots[0].holder[self.slots[0].key]

    def tie(self, *, is_tied: bool) -> None:
        """Put the first slot's tensor into the other slots, or else a stand-in."""
        first = self.slots[0]
        for slot in self.slots:
            if (slot.module, slot.key) != (first.module, first.key):  # a layer may be in the model twice
                slot.holder[slot.key] = self.live if is_tied else _stand_in(self.original)


def has_meta_tensors(module: nn.Module) -> bool:
    return any(slot.holder[slot.key].is_meta for slot in _slots_in(module))


class MetaTensors:
    """The tensors of a module that are on the meta device. First `allocate` them, and then `initialise` them.

    Args:
        root: A module with the model as its child `model`, such as the `Objective`.
        device: Where the tensors are to be.
    """

    def __init__(self, root: nn.Module, device: torch.device) -> None:
        self._root = root
        self._device = device
        self._tensors: dict[Tensor, _MetaTensor] = {}
        for slot in _slots_in(root):
            tensor = slot.holder[slot.key]
            if nn.parameter.is_lazy(tensor) and tensor.is_meta:
                raise SettingError(f"{slot.name} belongs to a lazy layer, which cannot be built on the meta device.")
            if tensor.is_meta:
                self._tensors.setdefault(tensor, _MetaTensor(tensor, [])).slots.append(slot)

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def move_others_to_device(self) -> None:
        """Move the parameters and buffers that have values. `Module.to` fails on a model that has both kinds."""
        for slot in _slots_in(self._root):
            tensor = slot.holder[slot.key]
            if not tensor.is_meta and slot.holder is not vars(slot.module):
                tensor.data = tensor.data.to(self._device)

    def allocate(self, module: nn.Module) -> None:
        """Give memory on the device to those of the tensors that are in `module`."""
        for slot in _slots_in(module):
            tensor = slot.holder[slot.key]
            if tensor in self._tensors:
                empty = _same_kind(tensor, torch.empty_like(tensor, device=self._device))
                for tied in self._tensors[tensor].slots:
                    setattr(tied.module, tied.key, empty)  # which an RNN follows

    @contextmanager
    def deallocating_on_error(self) -> Iterator[None]:
        """Put the meta tensors back after an error. Otherwise a second try would take empty memory for weights."""
        try:
            yield
        except BaseException:
            for tensor in self._tensors.values():
                for slot in tensor.slots:
                    setattr(slot.module, slot.key, tensor.original)
            raise

    def replacements(self) -> dict[Tensor, Tensor]:
        """Return what has taken the place of each tensor."""
        return {original: tensor.live for original, tensor in self._tensors.items()}

    def initialise(self, seed: int, functions: Sequence[Initializer], weights: Mapping[str, Any]) -> list[str]:
        """Give each tensor its values, and return the names of the parameters that `weights` did not cover.

        Args:
            seed: Decides the random values.
            functions: They are called on the model, after its layers' own `reset_parameters`. Without any,
                `weights` must cover every tensor.
            weights: Pretrained tensors by name, which win over both. One of another shape is left out.
        """
        uncovered = []
        groups = self._groups()
        restore_attributes = snapshot_vars(self._root.modules(), ())
        with self.deallocating_on_error(), torch.no_grad(), _seeding.preserving_rng():
            if not functions:
                self.require_covered(weights)
            for number, group in enumerate(groups):
                pretrained = {tensor: _find_in(weights, tensor) for tensor in group}
                missing = [tensor for tensor in group if pretrained[tensor] is None]
                if missing:
                    _seeding.reseed((seed, "init", number))
                    group_seed = torch.initial_seed()
                    restore_attributes()  # Hugging Face marks a layer as initialised, and then skips it
                    values = self._initial_values(group, functions)
                    if torch.initial_seed() != group_seed and len(groups) > 1:
                        raise SettingError(
                            "The initialisation seeds torch. It runs once for every few layers, so those would all get "
                            "the same random numbers. Remove that call, and pass seed= to the Trainer."
                        )
                    _refuse_unset([tensor.name for tensor in missing if _is_unset(values[tensor])])
                    for tensor in missing:
                        _keep_own_rows(tensor.live, values.pop(tensor))
                for tensor in group:
                    if pretrained[tensor] is not None:
                        tensor.live.copy_(sharded_like(tensor.live, pretrained[tensor]))
                uncovered += [tensor.name for tensor in missing if isinstance(tensor.original, nn.Parameter)]
        return uncovered

    def load_others(self, weights: Mapping[str, Any]) -> None:
        """Load the tensors that were built with values, such as the buffers under accelerate's `init_empty_weights`."""
        initialised = set(self.replacements().values())
        for slot in _slots_in(self._root):
            live = slot.holder[slot.key]
            saved = weights.get(slot.name)
            if live not in initialised and getattr(saved, "shape", None) == live.shape and is_writable(live):
                live.detach().copy_(sharded_like(live, saved))

    def is_covered_at_all(self, weights: Mapping[str, Any]) -> bool:
        return any(_find_in(weights, tensor) is not None for tensor in self._tensors.values())

    def require_covered(self, weights: Mapping[str, Any]) -> None:
        """Refuse the tensors that `weights` lacks. Nothing shows whether `reset_parameters` is all that they need."""
        names = [tensor.name for tensor in self._tensors.values() if _find_in(weights, tensor) is None]
        if names:
            raise SettingError(
                f"The model was built on the meta device, and no weights were given that fit {_listed(names)}. What "
                "your code did to initialise those had no effect there. Build them outside the meta device, or tell "
                "the Trainer how they are initialised: init=function, with a function of the model that sets them, or "
                'init="reset_parameters" if the layers\' reset_parameters is all that they need. Beside weights, pass '
                "a list, such as init=[path, function]."
            )

    def _groups(self) -> list[list[_MetaTensor]]:
        """A layer's own tensors are always in one group."""
        by_layer: dict[nn.Module, list[_MetaTensor]] = {}
        for tensor in self._tensors.values():
            by_layer.setdefault(tensor.slots[0].module, []).append(tensor)
        groups: list[list[_MetaTensor]] = []
        room = 0
        for tensors in by_layer.values():
            size = sum(tensor.original.numel() for tensor in tensors)
            if size > room or not groups:
                groups.append([])
                room = _GROUP_ELEMENTS
            groups[-1] += tensors
            room -= size
        return groups

    def _initial_values(self, group: list[_MetaTensor], functions: Sequence[Initializer]) -> dict[_MetaTensor, Tensor]:
        """Return the group's whole tensors, made on the CPU so that they do not depend on the device."""
        with _all_on_meta_device(self._root):
            for tensor in group:
                tensor.slots[0].holder[tensor.slots[0].key] = _same_kind(tensor.original, _unset_like(tensor.original))
            self._run_initialisation(group, functions)
            for tensor in group:
                if tensor.live.shape != tensor.original.shape:
                    raise SettingError(
                        f"The initialisation gave {tensor.name} the shape {tuple(tensor.live.shape)}, and it was built "
                        f"with {tuple(tensor.original.shape)}."
                    )
            return {tensor: tensor.live.detach() for tensor in group}

    def _run_initialisation(self, group: list[_MetaTensor], functions: Sequence[Initializer]) -> None:
        """A tied tensor is reset by the first layer that holds it and by that layer's parents, under any name."""
        tied = [tensor for tensor in group if len(tensor.slots) > 1]
        for module in self._owners_and_parents(group):
            if reset := _reset_method(module):
                for tensor in tied:
                    tensor.tie(is_tied=tensor.slots[0].module in module.modules())
                reset()
        for tensor in tied:
            tensor.tie(is_tied=True)
        for function in functions:
            function(self._root.model)

    def _owners_and_parents(self, group: list[_MetaTensor]) -> list[nn.Module]:
        """Return them in the order in which their constructors end: children first."""
        owners = {tensor.slots[0].module for tensor in group}
        found: dict[nn.Module, None] = {}

        def visit(module: nn.Module) -> bool:
            holds_group = [visit(child) for child in module.children()]
            if module in owners or any(holds_group):
                found[module] = None
            return module in found

        visit(self._root)
        return list(found)


def _slots_in(root: nn.Module) -> list[_Slot]:
    return [
        _Slot(path, module, holder, key)
        for path, module in root.named_modules(remove_duplicate=False)
        for holder in (module._parameters, module._buffers, vars(module))
        if isinstance(holder, dict)  # a TorchScript module has its own kind
        for key, value in holder.items()
        if isinstance(value, Tensor)
    ]


@contextmanager
def _all_on_meta_device(root: nn.Module) -> Iterator[None]:
    """Put a stand-in into every slot, so that an initialisation changes no tensor that has its values already."""
    saved = [(slot, slot.holder[slot.key]) for slot in _slots_in(root)]
    try:
        for slot, tensor in saved:
            slot.holder[slot.key] = _stand_in(tensor)
        yield
    except (NotImplementedError, RuntimeError) as error:
        error.add_note(
            "This was in the initialisation of a model from the meta device. It runs once for every few layers, and "
            "meanwhile the other layers' tensors have no values. So change tensors in place, and read no other's."
        )
        raise
    finally:
        for slot, tensor in saved:
            slot.holder[slot.key] = tensor


def _reset_method(module: nn.Module) -> Callable[[], object] | None:
    """Return the module's `reset_parameters`, which attention layers call `_reset_parameters`."""
    return next((getattr(module, name) for name in _RESET_METHODS if hasattr(module, name)), None)


def _stand_in(tensor: Tensor) -> Tensor:
    return _same_kind(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))


def _same_kind(model_tensor: Tensor, values: Tensor) -> Tensor:
    """Return `values` as a parameter if `model_tensor` is one, with the attributes that the user has put on that."""
    if not isinstance(model_tensor, nn.Parameter):
        return values
    param = nn.Parameter(values, model_tensor.requires_grad)
    if type(model_tensor) is nn.Parameter:
        vars(param).update(vars(model_tensor))
    return param


def _find_in(weights: Mapping[str, Any], tensor: _MetaTensor) -> Any:
    candidates = (weights.get(slot.name) for slot in tensor.slots)
    return next((saved for saved in candidates if getattr(saved, "shape", None) == tensor.original.shape), None)


def _keep_own_rows(live: Tensor, whole: Tensor) -> None:
    if is_sharded(live):
        rows = local_rows(live)
        whole = whole[rows.start : rows.start + len(rows)]
    local_shard(live).copy_(whole)


def _unset_like(tensor: Tensor) -> Tensor:
    """Return a tensor in which it can be seen what was never written: NaN, or else a pattern of bytes."""
    unset = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if tensor.is_floating_point() or tensor.is_complex():
        return unset.fill_(torch.nan)
    unset.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
    return unset


def _is_unset(values: Tensor) -> bool:
    if values.is_meta or not values.numel():
        return bool(values.numel())
    if values.is_floating_point() or values.is_complex():
        return bool(values.isnan().any())
    is_unset = (values.contiguous().view(-1).view(torch.uint8).view(values.numel(), -1) == _UNSET_BYTE).all(1)
    may_be_by_chance = values.element_size() < 4 and values.dtype != torch.bool
    return bool(is_unset.all() if may_be_by_chance else is_unset.any())


def _refuse_unset(names: list[str]) -> None:
    if names:
        raise SettingError(
            f"The model was built on the meta device, and nothing gives values to all of {_listed(names)}. Set each "
            "in its layer's reset_parameters, or in a function that you pass to the Trainer as init=, or build it "
            "outside the meta device."
        )


def _listed(names: list[str]) -> str:
    return first_names(names, _MAX_NAMES_SHOWN)
