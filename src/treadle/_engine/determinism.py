"""Torch's global switches that decide a result's bits: deterministic kernels, TF32 and the number of threads.

Each is set within a context, and put back afterwards.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.utils.deterministic

from treadle.errors import SettingError


@contextmanager
def using_kernels(*, deterministic: bool, precision: str = "fp32", strict: bool = False) -> Iterator[None]:
    """Use deterministic kernels, or else the fastest.

    Training is `strict`: an operation that has no deterministic kernel is an error. When torch is only asked to warn
    of those, it also leaves attention's backward pass on CUDA as it is, although that has an exact kernel.
    """
    flags = torch.utils.deterministic
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    was_benchmarking = torch.backends.cudnn.benchmark
    was_filling_memory = flags.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic and (not was_deterministic or (was_warn_only and strict)):
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=not strict)
        flags.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with _allowing_tf32() if precision == "tf32" else nullcontext():
            yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)
        torch.backends.cudnn.benchmark = was_benchmarking
        flags.fill_uninitialized_memory = was_filling_memory  # type: ignore[attr-defined]


@contextmanager
def explaining_nondeterministic_operations() -> Iterator[None]:
    """Replace torch's error for such an operation, which advises a switch that Treadle has set and the user has not."""
    try:
        yield
    except RuntimeError as error:
        # Torch raises a plain RuntimeError, so only the text tells it from others.
        operation, phrase, _ = str(error).partition(" does not have a deterministic implementation")
        if not phrase:
            raise
        raise SettingError(
            f"{operation} has no deterministic kernel on this device, so the run could not resume exactly. Use "
            "another operation, or give up exact resumes with deterministic=False."
        ) from error


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Use this many CPU threads. A convolution's gradient depends on how many threads add it up."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def _allowing_tf32() -> Iterator[None]:
    """Torch has two switches for this, and refuses to read the older one while they disagree. Setting it sets both."""
    matmul = torch.backends.cuda.matmul
    previous_precision = matmul.fp32_precision
    if previous_precision != "tf32":
        matmul.allow_tf32 = True
    try:
        yield
    finally:
        if previous_precision != "tf32":
            matmul.allow_tf32 = False
            matmul.fp32_precision = previous_precision
