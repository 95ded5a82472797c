"""The backward pass and a fused Adam's step without the Python around them, which on a small model takes longer.

Both give torch's own bits. They call private functions, so each is tried once against torch's public way.
Neither is taken once the user has wrapped, replaced or hooked a function that it would pass by.
"""

import sys
from functools import cache, lru_cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer
from torch.overrides import has_torch_function_unary

_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_GLOBAL_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")


def backward(loss: Tensor) -> None:
    is_plain = type(loss) is Tensor and loss.is_cpu and loss.dtype == torch.float32 and loss.requires_grad
    is_unwrapped = _is_torchs(Tensor.backward) and _is_torchs(torch.autograd.backward)
    if is_plain and is_unwrapped and not has_torch_function_unary(loss) and _engine_agrees():
        _run_backward(loss)
    else:
        loss.backward()


def step(optimizer: Optimizer) -> None:
    """`optimizer.step()`, bit for bit. Anything out of the ordinary takes torch's own way."""
    calls = _is_stock(optimizer) and _kernels_agree() and [_call(optimizer, own) for own in optimizer.param_groups]
    if calls and None not in calls:
        _launch(calls)
    else:
        optimizer.step()


def _run_backward(loss: Tensor) -> None:
    # The gradient is a new tensor, since a hook or a leaf may keep it and write to it.
    torch.autograd.Variable._execution_engine.run_backward((loss,), (_ONE.clone(),), False, False, (), True, True)


@cache
def _engine_agrees() -> bool:
    leaf = torch.full((), 3.0, dtype=torch.float32, device="cpu", requires_grad=True)
    try:
        _run_backward(leaf * leaf)
    except Exception:
        return False
    return leaf.grad is not None and leaf.grad.item() == 6


def _is_stock(optimizer: Optimizer) -> bool:
    """A torch scheduler, or a user, may have wrapped its `step`, or hooked it."""
    if type(optimizer) not in (Adam, AdamW) or "step" in vars(optimizer) or torch.autograd._profiler_enabled():
        return False
    if not (_is_torchs(type(optimizer).step) and _is_torchs(vars(sys.modules[Adam.__module__])["adam"])):
        return False
    own, shared = vars(optimizer), vars(sys.modules[Optimizer.__module__])
    return not any([*(own.get(name, True) for name in _HOOKS), *(shared.get(name, True) for name in _GLOBAL_HOOKS)])


@lru_cache(64)
def _is_torchs(function: object) -> bool:
    """Whether torch wrote this function and all that it wraps. A wrapper can copy a name, but not these globals."""
    if not isinstance(function, FunctionType) or not function.__globals__["__name__"].startswith("torch."):
        return False
    return not hasattr(function, "__wrapped__") or _is_torchs(function.__wrapped__)


def _call(optimizer: Optimizer, group: dict[str, Any]) -> Any:
    (beta1, beta2), rate = group["betas"], group["lr"]
    if (
        not group["fused"]
        or group["amsgrad"]
        or group["differentiable"]
        or {*map(type, (beta1, beta2, rate))} != {float}
    ):
        return None
    parameters = [own for own in group["params"] if own.grad is not None]
    states: list[Any] = [optimizer.state.get(own) for own in parameters]
    kinds = {(type(own), own.dtype, own.device) for own in parameters}
    if not all(states) or len(kinds) > 1 or any(kind[0] is not nn.Parameter for kind in kinds):
        return None
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    first, second, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
    options = {"lr": rate, "beta1": beta1, "beta2": beta2, "weight_decay": group["weight_decay"], "eps": group["eps"]}
    tensors: Any = parameters, [own.grad for own in parameters], first, second, [], steps
    return kernel, tensors, options | {"amsgrad": False, "maximize": group["maximize"]}


def _launch(calls: list[Any]) -> None:
    with torch.no_grad():
        for kernel, tensors, options in calls:
            if tensors[0]:
                torch._foreach_add_(tensors[-1], 1)
                kernel(*tensors, **options)


@cache
def _kernels_agree() -> bool:
    ours, theirs = (nn.Parameter(torch.arange(1.0, 4, device="cpu")) for _ in range(2))
    try:
        optimizers = [AdamW([own], 0.1, fused=True) for own in (ours, theirs)]
        for own, optimizer in zip((ours, theirs), optimizers, strict=True):
            own.grad = own.detach() / 7
            optimizer.step()
        _launch([_call(optimizers[0], optimizers[0].param_groups[0])])
        optimizers[1].step()
    except Exception:
        return False
    return torch.equal(ours, theirs)
