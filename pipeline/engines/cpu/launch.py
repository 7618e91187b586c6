"""Calling compiled code from Python: the disk cache and the threads."""

import zlib
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types

from pipeline.engines.cpu.arguments import Batch, Step, load_batch, load_step
from pipeline.engines.cpu.compilation import define_intrinsic
from pipeline.engines.cpu.simd import INTEGER, emit_pointer

_SOURCE_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
_RECORDS = (types.NamedUniTuple(INTEGER, len(record._fields), record) for record in (Step, Batch))
_KERNEL_ARGUMENTS = types.Tuple((*_RECORDS, INTEGER, INTEGER))


@cache
def _find_cache_directory() -> Path | None:
    """Numba raises RuntimeError if it can write to none of its cache directories. The probe is never compiled."""
    try:
        return Path(str(numba.njit(cache=True)(lambda: None).stats.cache_path))
    except RuntimeError:
        return None


def _get_cache_name(function: Any) -> str:
    """Numba invalidates its cache only when the function's own file changes. The checksum covers the others."""
    return f"{function.__name__}_{_SOURCE_CHECKSUM:x}"


def _compile_with_cache(compiler: Any, function: Any, **options: Any) -> Any:
    function.__qualname__ = _get_cache_name(function)
    return compiler(cache=_find_cache_directory() is not None, error_model="numpy", **options)(function)


jit_cached = partial(_compile_with_cache, numba.njit)


class Kernel:
    """A function of a `Step`, a `Batch`, the index of a part of the work, and the number of parts."""

    def __init__(self, function: Callable[[Step, Batch, int, int], None]) -> None:
        self.function = function

    @cached_property
    def compiled(self) -> Any:
        """A C callback, compiled on first use. A loop that called `function` by name would compile it a second time."""
        return _compile_with_cache(partial(numba.cfunc, types.void(*_KERNEL_ARGUMENTS)), self.function)

    def is_cached(self) -> bool:
        directory = _find_cache_directory()
        return "compiled" in vars(self) or bool(
            directory and any(directory.glob(f"*{_get_cache_name(self.function)}*.nbc"))
        )


@define_intrinsic(types.void(INTEGER, _KERNEL_ARGUMENTS))
def _call_address(builder: ir.IRBuilder, address: ir.Value, arguments: ir.Value) -> None:
    argument_types = arguments.type.elements
    function = emit_pointer(builder, address, ir.FunctionType(ir.IntType(8).as_pointer(), argument_types))
    builder.call(function, [builder.extract_value(arguments, index) for index in range(len(argument_types))])


@partial(jit_cached, parallel=True, nogil=True)
def _run_calls(calls: np.ndarray, batch: int) -> None:
    for index in range(len(calls)):
        kernel, step = calls[index, 0], calls[index, 1]
        part_count = load_batch(batch).thread_count if calls[index, 2] else 1
        if part_count == 1:
            _call_address(kernel, (load_step(step), load_batch(batch), np.int64(0), part_count))
        else:
            for part in numba.prange(part_count):
                _call_address(kernel, (load_step(step), load_batch(batch), np.int64(part), part_count))


def run_calls(calls: np.ndarray, batch: Batch) -> None:
    """Each row of `calls` is the address of a kernel, the address of its `Step`, and whether it runs on all threads."""
    record = np.array(batch, np.int64)
    _run_calls(calls, record.ctypes.data)


def sync_thread_count() -> int:
    """Set Numba's thread count to PyTorch's, and return PyTorch's."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != thread_count:  # Numba's first call resets the OpenMP runtime that both use
        torch.set_num_threads(thread_count)
    return thread_count
