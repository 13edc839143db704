"""Compiling a kernel, and running it on torch's tensors and threads."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numba
import torch
from filelock import FileLock
from torch import Tensor

from featurestore.util.runtimes import torch_compat

if numba.config.DISABLE_JIT:
    raise ImportError("its kernels can't be compiled while NUMBA_DISABLE_JIT is set")

LEAST_SHARED_WORK = 1 << 20  # in numbers read; less is done before other threads have started

# No fast math: NaN and infinity must reach the output.
inlined = numba.njit(forceinline=True, error_model="numpy")


class FusedKernel:
    """A function of arrays, whose last two parameters say which share of the work is its own, and of how many."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._compiled: Any = numba.njit(function, nogil=True, error_model="numpy")
        with suppress(RuntimeError):  # with no folder to write to, each process compiles for itself
            self._compiled.enable_caching()
            self._compiled.compile = partial(_cached, self._compiled.compile, Path(self._compiled.stats.cache_path))

    def __call__(self, *arguments: Any, work: int) -> None:
        arrays = [_as_array(each) if isinstance(each, Tensor) else each for each in arguments]
        if work < LEAST_SHARED_WORK:
            self._compiled(*arrays, 0, 1)
        else:
            torch_compat.on_all_threads(lambda share, shares: self._compiled(*arrays, share, shares))


def _cached(load_or_compile: Callable[[Any], Any], folder: Path, signature: Any) -> Any:
    # Two processes that add to Numba's cache at once can file one's code under the other's types.
    with FileLock(folder / "kernels.lock"):
        try:
            return load_or_compile(signature)
        except (UnpicklingError, EOFError):  # a damaged file, which Numba would never replace
            for index in folder.glob("*.nbi"):
                index.unlink()
            return load_or_compile(signature)


def kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which kernels read and write such numbers: bf16 as it is, and any other as float32."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def readable(tensor: Tensor) -> Tensor:
    """A tensor as kernels take it."""
    return tensor.to(kernel_dtype(tensor.dtype)).contiguous()


def _as_array(tensor: Tensor) -> Any:
    """NumPy has no bf16, so those are passed as their bits."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
