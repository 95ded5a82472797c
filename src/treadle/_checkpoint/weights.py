"""Getting a model's `state_dict` and loading one into it, also if the model is compiled, wrapped or sharded."""

from collections.abc import Mapping
from typing import Any

from torch import Size, Tensor, nn

from treadle import _codec
from treadle._checkpoint.shards import is_sharded
from treadle._checkpoint.stored_tensor import StoredTensor, read_stored
from treadle.errors import RunError, SettingError

_WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")
_MAX_MISMATCHES_IN_MESSAGE = 3


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the model inside `torch.compile` and torch's data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise SettingError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrap_model(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap_model(inner)


def unsharded_class(module: nn.Module) -> type:
    """Return the module's own class. FSDP gives each of its units a subclass of that, such as `FSDPLinear`."""
    cls = type(module)
    return cls.__bases__[-1] if cls.__name__.startswith("FSDP") and hasattr(cls, "unshard") else cls


def plain_name(name: str) -> str:
    """Return a `state_dict` key without the parts that `torch.compile` and activation checkpointing add to it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_ATTRIBUTES)


def plain_state_dict(model: nn.Module, *, keep_vars: bool = False) -> dict[str, Any]:
    """Return the model's `state_dict`, under plain names."""
    return {plain_name(name): value for name, value in model.state_dict(keep_vars=keep_vars).items()}


def sharded_like(live: Any, saved: Any) -> Any:
    """Return a saved value, sharded like the live one if that is a sharded tensor. A `StoredTensor` is read now."""
    if isinstance(saved, StoredTensor):
        return saved.read_like(live)
    if not is_sharded(live) or is_sharded(saved):
        return read_stored(saved)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(saved, live.device_mesh, live.placements, src_data_rank=None)


def load_weights(model: nn.Module, weights: Mapping[str, Any], source: object, *, strict: bool = True) -> list[str]:
    """Copy weights into a model, and return the names of its tensors that they did not cover.

    Args:
        source: where the weights came from, for messages.
        strict: whether to raise `SettingError` for a missing tensor, an unexpected one, or one of another shape.
    """
    require_state_dict(weights, source)
    state = model.state_dict()
    state_keys = {plain_name(key): key for key in state}
    weights = {plain_name(name): value for name, value in weights.items()}
    if not weights.keys() & state_keys.keys():  # saved through a DistributedDataParallel wrapper?
        weights = {name.removeprefix("module."): value for name, value in weights.items()}

    shapes = {name: getattr(state[key], "shape", None) for name, key in state_keys.items()}
    matching = {}
    for name, value in weights.items():
        if name in shapes and getattr(value, "shape", None) == shapes[name]:
            matching[name] = value
    if state_keys and not matching:
        raise SettingError(
            f"No weights in {source} fit the model: it has {next(iter(weights), 'nothing')!r} first, "
            f"and the model {next(iter(state_keys))!r}."
        )

    # Others' files hold a tied weight once, with no note of its other names.
    covered_memory = {_memory_id(state[state_keys[name]]) for name in matching}
    uncovered = [name for name, key in state_keys.items() if _memory_id(state[key]) not in covered_memory]
    if strict:
        _require_exact_fit(uncovered, weights, shapes, source)

    for name, value in matching.items():  # into the model's own dict, which carries its modules' versions
        key = state_keys[name]
        state[key] = sharded_like(state[key], value)
    for name in state_keys.keys() - matching.keys():
        del state[state_keys[name]]
    try:
        model.load_state_dict(state, strict=False)
    except RuntimeError as error:  # of the right shape, but not of a kind that can be copied
        raise SettingError(f"The weights in {source} do not fit the model: {str(error)[:500]}") from None
    return uncovered


def require_state_dict(state: object, source: object) -> None:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise RunError(f"{source} does not hold a model's weights by their names.")


def _memory_id(value: object) -> object:
    """Return a value that tied weights share."""
    if isinstance(value, Tensor) and is_sharded(value):
        return _codec.address_of(value)
    return value.data_ptr() if type(value) is Tensor and value.numel() else id(value)


def _require_exact_fit(
    uncovered: list[str], weights: Mapping[str, object], shapes: Mapping[str, Size | None], source: object
) -> None:
    mismatches = []
    for name in uncovered:
        if name in weights:
            saved_shape = tuple(getattr(weights[name], "shape", ()))
            mismatches.append(f"{name} is {saved_shape} there and {tuple(shapes[name] or ())} here")
        else:
            mismatches.append(f"{name} is missing")
    mismatches += [f"{name} is not in the model" for name in weights if name not in shapes]
    if not mismatches:
        return
    listed = "; ".join(mismatches[:_MAX_MISMATCHES_IN_MESSAGE])
    if len(mismatches) > _MAX_MISMATCHES_IN_MESSAGE:
        listed += f" (and {len(mismatches) - _MAX_MISMATCHES_IN_MESSAGE} more)"
    raise SettingError(
        f"The weights in {source} do not fit the model: {listed}. Pass strict=False to load those that do."
    )
