"""Making an optimizer work under FSDP sharding, or refusing it before the run starts."""

import inspect
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from treadle import _seeding
from treadle.errors import SettingError

_KNOWN_TO_WORK = (SGD, Adam, AdamW)


def prepare_optimizer_for_shards(optimizer: Optimizer, mesh: DeviceMesh, device: torch.device) -> None:
    """Turn off fused kernels that take no shards. Raise `SettingError` if the optimizer goes wrong on shards."""
    if isinstance(optimizer, (SGD, Adagrad)):  # their fused kernels take no shards; the plain ones make the same update
        for settings in [optimizer.defaults, *optimizer.param_groups]:
            if settings.get("fused"):
                settings["fused"] = False
        vars(optimizer).pop("_step_supports_amp_scaling", None)  # or the fp16 scaler would leave its work to the kernel
    if type(optimizer) in _KNOWN_TO_WORK:
        return
    with _seeding.preserving_rng(device), warnings.catch_warnings(action="ignore"):
        problem = _find_problem_on_shards(optimizer, mesh, device)
    if problem:
        raise SettingError(
            f"{type(optimizer).__name__} does not work on the shards of parallel='fsdp': {problem}. "
            "Use parallel='ddp', or another optimizer, such as AdamW or SGD."
        )


def _find_problem_on_shards(optimizer: Optimizer, mesh: DeviceMesh, device: torch.device) -> str | None:
    """Try an optimizer of the same class on a small matrix, whole and sharded. Return what went wrong, if anything."""

    def shard(tensor: Tensor) -> Tensor:
        return distribute_tensor(tensor.clone(), mesh, [*[Replicate()] * (mesh.ndim - 1), Shard(0)])

    initial = torch.arange(32.0 * mesh.shape[-1], device=device).reshape(-1, 8).sin()
    try:
        expected = _change_in_two_steps(optimizer, initial, Tensor.clone)
        is_repeatable = torch.equal(expected, _change_in_two_steps(optimizer, initial, Tensor.clone))
        # Muon works in bfloat16, where the order of the shards' sums changes a step by several percent.
        rounding_error = (_change_in_two_steps(optimizer, initial, _nudged) - expected).norm()
    except Exception:  # it cannot be rebuilt from its settings, so nothing can be known
        return None
    try:
        actual = _change_in_two_steps(optimizer, initial, shard)
    except Exception as error:
        return f"a trial step raised {type(error).__name__} ({str(error)[:150]})"
    if is_repeatable and (actual - expected).norm() > 0.02 * expected.norm() + 4 * rounding_error + 1e-6:
        return "a trial step gave other weights than on whole tensors"
    return None


def _nudged(tensor: Tensor) -> Tensor:
    """Return a copy that differs by as much as rounding to bfloat16 would make it."""
    return tensor * (1 + 2**-8 * (1000 * tensor).sin())


def _change_in_two_steps(optimizer: Optimizer, initial: Tensor, copy_or_shard: Callable[[Tensor], Tensor]) -> Tensor:
    """Return how far a new optimizer with the same settings moves the weights `initial`, given fixed gradients."""
    optimizer_cls = type(optimizer)
    argument_names = inspect.signature(optimizer_cls).parameters
    settings = {name: value for name, value in optimizer.defaults.items() if name in argument_names}
    param = nn.Parameter(copy_or_shard(initial))
    start = param.detach().clone()
    trial_optimizer = optimizer_cls([param], **settings)  # type: ignore[call-arg]
    row_scale = torch.arange(1.0, len(initial) + 1, device=initial.device)[:, None]  # so that the shards' norms differ
    generator = torch.Generator().manual_seed(0)
    for _ in range(2):
        # Of full rank, or Muon would blow up rounding errors.
        gradient = torch.randn(initial.shape, generator=generator).to(initial.device)
        param.grad = copy_or_shard(gradient * row_scale)
        trial_optimizer.step()
    change = param.detach() - start
    return change.full_tensor() if isinstance(change, DTensor) else change
