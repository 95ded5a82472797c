"""What throughput needs from torch: the batches' tokens, the FLOPs of a training step, and the device's memory."""

import math
import sys
import time

import torch
from torch import nn

from treadle._data.batch import Batch
from treadle._engine.diagnostics.peak_flops import Arithmetic, peak_flops
from treadle._engine.diagnostics.tokens import contains_embedding, num_tokens
from treadle._engine.run_record import RunRecord
from treadle._step.strategy import Strategy

_SECONDS_BETWEEN_LOOKS = 10.0
_HALF_PRECISIONS: dict[object, Arithmetic] = {
    "bf16": "bf16",
    "fp16": "fp16",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
}


class TrainingWorkload:
    """The `Workload` of a session. Nothing here waits for a GPU or for another process."""

    def __init__(self, strategy: Strategy, record: RunRecord) -> None:
        self.local_tokens = 0
        self.local_samples = 0
        self._objective = strategy.objective
        self._num_processes = strategy.world.size
        self._record = record
        self._has_embedding = contains_embedding(self._objective.model)
        self._may_have_tokens = strategy.world.is_main
        self._peak_mps_memory = 0
        self._looked_at = -math.inf
        self._peak_forward_flops: float | None = None

    def count_tokens(self, batch: Batch) -> None:
        """Add a batch's tokens. If the first samples hold none, no later batch is looked at."""
        if not self._may_have_tokens:
            return
        for micro_batch in batch.micro_batches:
            if micro_batch.samples:
                self.local_tokens += num_tokens(micro_batch.data, has_embedding=self._has_embedding)
                if not self.local_tokens:
                    self._may_have_tokens = False
                    return
                self.local_samples += micro_batch.samples

    def utilisation(self, samples_per_second: float, tokens_per_second: float | None) -> float | None:
        """Return the MFU, or None unless both the model's FLOPs and the GPU's peak are known."""
        cost = self._record.metadata.data.get("model", {}) if self._record.metadata else {}
        if not cost.get("flops"):
            return None
        if time.monotonic() - self._looked_at >= _SECONDS_BETWEEN_LOOKS:  # it takes milliseconds, and layers may thaw
            self._looked_at = time.monotonic()
            self._peak_forward_flops = self._forward_flops_at_peak()
        if not self._peak_forward_flops:
            return None
        if tokens_per_second and cost.get("tokens"):  # samples may be longer or shorter than the one that was measured
            samples_per_second = tokens_per_second / cost["tokens"]
        return cost.get("flops_of_all_calls", cost["flops"]) * samples_per_second / self._peak_forward_flops

    def peak_memory(self) -> int | None:
        """Return the most bytes that this process has had: in tensors on its GPU, or else in RAM."""
        device = self._objective.device
        if device.type == "cuda":
            return torch.cuda.max_memory_allocated(device)
        if device.type == "mps":  # it keeps no peak of its own
            self._peak_mps_memory = max(self._peak_mps_memory, torch.mps.driver_allocated_memory())
            return self._peak_mps_memory
        try:
            import resource
        except ImportError:  # Windows has none
            return None
        bytes_per_unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit

    def _forward_flops_at_peak(self) -> float | None:
        """Return the FLOPs a second that the job's forward passes would get if all its GPUs trained at their peak."""
        model = self._objective.model
        gpu_name = _gpu_name(self._objective.device)
        arithmetic = arithmetic_of(model, self._objective.precision) if gpu_name else None
        peak = peak_flops(gpu_name, arithmetic) if gpu_name and arithmetic else None
        return peak and peak * self._num_processes / passes_per_step(model)


def passes_per_step(model: nn.Module) -> float:
    """Estimate the FLOPs of the forward and backward passes, as a multiple of the forward pass's.

    A layer's backward pass costs one forward pass for its weight's gradient, if that is trained, and another for its
    input's, if an earlier layer is trained. So it is about 3 for a whole model, 2 under LoRA, and 1 for a new head.
    Layers are taken to run in the order of their registration, and to cost in proportion to their weights.
    """
    embeddings_first = sorted(model.modules(), key=lambda module: not isinstance(module, nn.Embedding))
    forward_cost = 0
    backward_cost = 0
    follows_trained_layer = False
    for module in embeddings_first:
        params = list(module.parameters(recurse=False))
        for param in params:
            if param.ndim > 1 and not isinstance(module, nn.Embedding):
                forward_cost += param.numel()
                backward_cost += param.numel() * (param.requires_grad + follows_trained_layer)
        follows_trained_layer |= any(param.requires_grad for param in params)
    return 1 + backward_cost / max(forward_cost, 1)


def arithmetic_of(model: nn.Module, precision: str) -> Arithmetic | None:
    """Return what a GPU computes most of the model in, or None if `peak_flops` has no figures for that."""
    params = list(model.parameters())
    dtype = max(params, key=torch.numel).dtype if params else torch.float32
    if half_precision := _HALF_PRECISIONS.get(precision) or _HALF_PRECISIONS.get(dtype):
        return half_precision
    if dtype != torch.float32:
        return None
    # Unlike matrix products, convolutions use TF32 by default.
    in_kernels = sum(param.numel() for param in params if param.ndim > 2)
    is_convolutional = 2 * in_kernels > sum(param.numel() for param in params)
    backend = torch.backends.cudnn.conv if is_convolutional else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return "tf32" if "tf32" in (precision, backend.fp32_precision) else "fp32"


def _gpu_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None
