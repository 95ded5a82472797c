"""Bringing many small tensors from a GPU to the host without making the training loop wait."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


class HostCopy:
    """Starts to copy tensors to the host, in one transfer for all that are alike. Read them some steps later.

    `Tensor.item` waits for all that is queued on a GPU, which then idles until the host has queued more. Here only the
    transfers are waited for, and by then they are long done.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        groups: dict[tuple[torch.device, torch.dtype, torch.Size], list[Tensor]] = {}
        for tensor in tensors:
            groups.setdefault((tensor.device, tensor.dtype, tensor.shape), []).append(tensor)
        self._groups = list(groups.values())
        # From CUDA, a copy that does not block goes into pinned memory.
        self._copies = [torch.stack(group).to("cpu", non_blocking=group[0].is_cuda) for group in self._groups]
        gpus = {device for device, _, _ in groups if device.type == "cuda"}
        self._events = [torch.cuda.current_stream(device).record_event() for device in gpus]

    def read(self, tensor: Tensor) -> Any:
        """Return what `tensor.tolist()` would have when the copy began. It must be one of the copied tensors."""
        return self._values_by_id[id(tensor)]

    @cached_property
    def _values_by_id(self) -> dict[int, Any]:
        for event in self._events:
            event.synchronize()
        values_by_id: dict[int, Any] = {}
        for group, copy in zip(self._groups, self._copies, strict=True):
            values_by_id.update(zip(map(id, group), copy.tolist(), strict=True))
        return values_by_id
