"""A model's weights under their plain names, and putting weights into a model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from treadle.errors import RunError, SettingError

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and torch's data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise SettingError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def plain_name(name: str) -> str:
    """A key without the parts that `torch.compile` and activation checkpointing add to it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def weights_of(model: nn.Module, *, keep_vars: bool = False) -> dict[str, Any]:
    return {plain_name(name): value for name, value in model.state_dict(keep_vars=keep_vars).items()}


def local(tensor: Any) -> Tensor:
    """This rank's shard of a tensor, which is all of it unless it is sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def shaped_like(live: Any, saved: Any) -> Any:
    """A whole tensor as this rank's shard of it, if the live one is sharded."""
    if not hasattr(live, "device_mesh") or hasattr(saved, "device_mesh"):
        return saved
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(saved, live.device_mesh, live.placements, src_data_rank=None)


def load_weights(model: nn.Module, weights: Mapping[str, Any], source: object, *, strict: bool = True) -> list[str]:
    """Copy weights into a model, and give the names of its tensors that they did not cover."""
    require_weights(weights, source)
    state = model.state_dict()
    names = {plain_name(name): name for name in state}
    weights = {plain_name(name): value for name, value in weights.items()}
    if not weights.keys() & names.keys():  # saved through a DistributedDataParallel wrapper?
        weights = {name.removeprefix("module."): value for name, value in weights.items()}
    shapes = {name: getattr(state[key], "shape", None) for name, key in names.items()}
    fitting = {n: v for n, v in weights.items() if n in names and getattr(v, "shape", None) == shapes[n]}
    # Others' files hold a tied weight once, with no note of its other names.
    covered = {_memory(state[names[name]]) for name in fitting}
    left = [name for name in names if name not in fitting and _memory(state[names[name]]) not in covered]
    if names and not fitting:
        raise SettingError(
            f"No weights in {source} fit the model: it has {next(iter(weights), 'nothing')!r} first, "
            f"and the model {next(iter(names))!r}."
        )
    if strict and (problems := _mismatches(left, weights, shapes)):
        more = f" (and {len(problems) - 3} more)" if len(problems) > 3 else ""
        raise SettingError(
            f"The weights in {source} do not fit the model: {'; '.join(problems[:3])}{more}. "
            "Pass strict=False to load those that do."
        )
    for name, value in fitting.items():  # into the model's own dict, which carries its modules' versions
        state[names[name]] = shaped_like(state[names[name]], value)
    for name in names.keys() - fitting.keys():
        del state[names[name]]
    try:
        model.load_state_dict(state, strict=False)
    except RuntimeError as error:  # of the right shape, but not of a kind that can be copied
        raise SettingError(f"The weights in {source} do not fit the model: {str(error)[:500]}") from None
    return left


def require_weights(state: Any, source: object) -> None:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise RunError(f"{source} does not hold a model's weights by their names.")


def _memory(value: Any) -> object:
    return value.data_ptr() if type(value) is Tensor and value.numel() else id(value)


def _mismatches(left: list[str], weights: Mapping[str, Any], shapes: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} is {tuple(getattr(weights[name], 'shape', ()))} there and {tuple(shapes[name] or ())} here"
        if name in weights
        else f"{name} is missing"
        for name in left
    ] + [f"{name} is not in the model" for name in weights if name not in shapes]
