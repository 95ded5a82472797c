"""Making an optimizer work on FSDP's shards, or refusing it before the run starts."""

import inspect
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from treadle import _seeding
from treadle.errors import SettingError


def prepare(optimizer: Optimizer, mesh: DeviceMesh, device: torch.device) -> None:
    if isinstance(optimizer, (SGD, Adagrad)):  # their fused kernels take no shards; the plain ones make the same update
        for settings in [optimizer.defaults, *optimizer.param_groups]:
            if settings.get("fused"):
                settings["fused"] = False
        vars(optimizer).pop("_step_supports_amp_scaling", None)  # or the fp16 scaler would leave its work to the kernel
    if type(optimizer) in (SGD, Adam, AdamW):
        return
    with _seeding.preserved(device), warnings.catch_warnings(action="ignore"):
        fault = _fault_on_shards(optimizer, mesh, device)
    if fault:
        raise SettingError(
            f"{type(optimizer).__name__} does not work on the shards of parallel='fsdp': {fault}. "
            "Use parallel='ddp', or another optimizer, such as AdamW or SGD."
        )


def _fault_on_shards(optimizer: Optimizer, mesh: DeviceMesh, device: torch.device) -> str | None:
    """Try an optimizer of the same kind on a small matrix, whole and in shards."""
    start = torch.arange(8.0 * mesh.size(), device=device).reshape(-1, 4).sin()
    try:
        expected = _change_in_two_steps(optimizer, start, Tensor.clone)
        is_repeatable = torch.equal(expected, _change_in_two_steps(optimizer, start, Tensor.clone))
    except Exception:  # it cannot be rebuilt from its settings, so nothing can be known
        return None
    try:
        found = _change_in_two_steps(optimizer, start, lambda whole: distribute_tensor(whole.clone(), mesh, [Shard(0)]))
    except Exception as error:
        return f"a trial step raised {type(error).__name__} ({str(error)[:150]})"
    if is_repeatable and (found - expected).norm() > 0.02 * expected.norm() + 1e-6:
        return "a trial step gave other weights than on whole tensors"
    return None


def _change_in_two_steps(optimizer: Optimizer, start: Tensor, place: Callable[[Tensor], Tensor]) -> Tensor:
    accepted = inspect.signature(type(optimizer)).parameters
    settings = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    parameter = nn.Parameter(place(start))
    trial = type(optimizer)([parameter], **settings)  # type: ignore[call-arg]
    row_scale = torch.arange(1.0, len(start) + 1, device=start.device)[:, None]  # so that the shards' norms differ
    for step in (1, 2):
        parameter.grad = place((start * step).cos() * row_scale)
        trial.step()
    trained = parameter.detach()
    return (trained.full_tensor() if isinstance(trained, DTensor) else trained) - start
