"""Fast paths for `loss.backward()` and fused Adam's `step()`, whose Python takes longer than a small model's maths.

Both give torch's own bits. They call private functions, so each is tested once against torch's public way.
Neither is taken once the user has wrapped, replaced or hooked a function that it would bypass.
"""

import sys
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from operator import attrgetter, itemgetter
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer
from torch.overrides import has_torch_function_unary

_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_ADAM_GLOBALS = vars(sys.modules[Adam.__module__])
_OPTIMIZER_GLOBALS = vars(sys.modules[Optimizer.__module__])
_GRADIENT_OF = attrgetter("grad")
_DTYPE_AND_DEVICE_OF = attrgetter("dtype", "device")
_MOMENTS_AND_STEP_OF = itemgetter("exp_avg", "exp_avg_sq", "step")


def backward(loss: Tensor) -> None:
    """Do `loss.backward()`, bit for bit."""
    is_plain = type(loss) is Tensor and loss.is_cpu and loss.dtype == torch.float32 and loss.requires_grad
    is_unwrapped = _is_from_torch(Tensor.backward) and _is_from_torch(torch.autograd.backward)
    if is_plain and is_unwrapped and not has_torch_function_unary(loss) and _engine_agrees():
        _run_autograd_engine(loss)
    else:
        loss.backward()


def optimizer_step(optimizer: Optimizer) -> None:
    """Do `optimizer.step()`, bit for bit. Anything out of the ordinary takes torch's own way."""
    if _is_unmodified_adam(optimizer) and _kernels_agree():
        calls = _fused_adam_calls(optimizer)
        if calls:
            _launch(calls)
            return
    optimizer.step()


@lru_cache(64)
def _is_from_torch(function: object) -> bool:
    """Return whether torch wrote this function and all that it wraps. A wrapper can copy a name, but not globals."""
    if not isinstance(function, FunctionType) or not function.__globals__["__name__"].startswith("torch."):
        return False
    return not hasattr(function, "__wrapped__") or _is_from_torch(function.__wrapped__)


def _run_autograd_engine(loss: Tensor) -> None:
    # The gradient is a new tensor, since a hook or a leaf may keep it and write to it.
    # After it come keep_graph, create_graph, inputs, allow_unreachable and accumulate_grad.
    torch.autograd.Variable._execution_engine.run_backward((loss,), (_ONE.clone(),), False, False, (), True, True)


@cache
def _engine_agrees() -> bool:
    """Return whether calling the autograd engine directly gives the right gradient in this version of torch."""
    leaf = torch.full((), 3.0, dtype=torch.float32, device="cpu", requires_grad=True)
    try:
        _run_autograd_engine(leaf * leaf)
    except Exception:
        return False
    return leaf.grad is not None and leaf.grad.item() == 6


def _is_unmodified_adam(optimizer: Optimizer) -> bool:
    """Return whether it is torch's Adam or AdamW, and no scheduler, profiler or user wraps or hooks its `step`."""
    if type(optimizer) not in (Adam, AdamW) or "step" in vars(optimizer) or torch.autograd._profiler_enabled():
        return False
    if not (_is_from_torch(type(optimizer).step) and _is_from_torch(_ADAM_GLOBALS["adam"])):
        return False
    # If torch has renamed a dict of hooks, it is taken to hold some.
    attributes = vars(optimizer)
    return not (
        attributes.get("_optimizer_step_pre_hooks", True)
        or attributes.get("_optimizer_step_post_hooks", True)
        or _OPTIMIZER_GLOBALS.get("_global_optimizer_pre_hooks", True)
        or _OPTIMIZER_GLOBALS.get("_global_optimizer_post_hooks", True)
    )


class _FusedAdamCall(NamedTuple):
    """The fused kernel for one parameter group, with its arguments."""

    kernel: Callable[..., None]
    params: list[Tensor]
    states: list[dict[str, Tensor]]
    options: dict[str, float | bool]


def _fused_adam_calls(optimizer: Optimizer) -> list[_FusedAdamCall]:
    """Return a kernel call for each parameter group, or none at all if any group needs torch's own `step`."""
    calls = []
    for group in optimizer.param_groups:
        if not group["fused"] or group["amsgrad"] or group["differentiable"]:
            return []
        beta1, beta2 = group["betas"]
        learning_rate = group["lr"]
        if {type(beta1), type(beta2), type(learning_rate)} != {float}:
            return []

        params = [param for param in group["params"] if param.grad is not None]
        states: list[Any] = list(map(optimizer.state.get, params))
        if not all(states):  # a parameter's first step creates its state
            return []
        if len(set(map(_DTYPE_AND_DEVICE_OF, params))) > 1 or set(map(type, params)) - {nn.Parameter}:
            return []

        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        options = {
            "lr": learning_rate,
            "beta1": beta1,
            "beta2": beta2,
            "weight_decay": group["weight_decay"],
            "eps": group["eps"],
            "amsgrad": False,
            "maximize": group["maximize"],
        }
        calls.append(_FusedAdamCall(kernel, params, states, options))
    return calls


def _launch(calls: Iterable[_FusedAdamCall]) -> None:
    with torch.set_grad_enabled(False):  # `no_grad` takes twice as long
        for kernel, params, states, options in calls:
            if not params:
                continue
            grads = list(map(_GRADIENT_OF, params))
            exp_avgs, exp_avg_sqs, steps = zip(*map(_MOMENTS_AND_STEP_OF, states), strict=True)
            if params[0].is_cpu:  # there each 1 would be wrapped in a new tensor
                torch._foreach_add_(steps, [_ONE] * len(steps))
            else:
                torch._foreach_add_(steps, 1)
            kernel(params, grads, exp_avgs, exp_avg_sqs, [], steps, **options)  # the empty list is for amsgrad


@cache
def _kernels_agree() -> bool:
    """Return whether launching the fused kernel directly gives the bits of `AdamW.step` in this version of torch."""
    fast_param = nn.Parameter(torch.arange(1.0, 4, device="cpu"))
    reference_param = nn.Parameter(torch.arange(1.0, 4, device="cpu"))
    try:
        fast = AdamW([fast_param], 0.1, fused=True)
        reference = AdamW([reference_param], 0.1, fused=True)
        for param, optimizer in ((fast_param, fast), (reference_param, reference)):
            param.grad = param.detach() / 7
            optimizer.step()  # creates the state
        _launch(_fused_adam_calls(fast))
        reference.step()
    except Exception:
        return False
    return torch.equal(fast_param, reference_param)
