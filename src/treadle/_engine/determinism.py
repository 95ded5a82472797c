"""Torch's global switches that decide a result's bits, set for a while and then put back."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.utils.deterministic

from treadle.errors import SettingError


@contextmanager
def kernels(*, deterministic: bool, precision: str = "fp32", is_strict: bool = False) -> Iterator[None]:
    """Deterministic kernels, or the fastest.

    Training is strict: an operation that has no deterministic kernel is an error. When torch is only asked to warn of
    those, it also leaves attention's backward pass on CUDA as it is, although that has an exact kernel.
    """
    flags = torch.utils.deterministic
    was_on, was_lenient = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    benchmarked, filled = torch.backends.cudnn.benchmark, flags.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic and (not was_on or (was_lenient and is_strict)):
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=not is_strict)
        flags.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with _tensor_floats() if precision == "tf32" else nullcontext():
            yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=was_lenient)
        torch.backends.cudnn.benchmark, flags.fill_uninitialized_memory = benchmarked, filled  # type: ignore[attr-defined]


@contextmanager
def naming_the_switch() -> Iterator[None]:
    """Torch's own error advises a switch that Treadle has set, and the user has not."""
    try:
        yield
    except RuntimeError as error:
        operation, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise SettingError(
            f"{operation} has no deterministic kernel on this device, so the run could not resume exactly. Use "
            "another operation, or give up exact resumes with deterministic=False."
        ) from error


@contextmanager
def _tensor_floats() -> Iterator[None]:
    """Torch has two switches for this, and refuses to read the older one while they disagree. Setting it sets both."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if before != "tf32":
        matmul.allow_tf32 = True
    try:
        yield
    finally:
        if before != "tf32":
            matmul.allow_tf32, matmul.fp32_precision = False, before


@contextmanager
def threads(count: int) -> Iterator[None]:
    """A convolution's gradient depends on how many threads add it up."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
