"""Choosing the device, the precision and the engine."""

import platform
import sys
import warnings
from functools import cache
from importlib.util import find_spec

import torch

from pipeline.architecture import Architecture
from pipeline.engines.base import Engine
from pipeline.engines.devices import is_tested_device, verify_device
from pipeline.engines.reference import ReferenceEngine
from pipeline.engines.toolchain import ensure_writable_triton_cache, find_missing_build_tool
from pipeline.errors import InputError
from pipeline.runtime.allocator import retain_freed_memory
from pipeline.settings import Settings

# On images with fewer pixels a whole search takes less time than compiling the kernels.
MIN_KERNEL_PIXELS = 100
HOPPER_CAPABILITY = 9, 0  # the GPU kernels are tested on this compute capability only
# PyTorch raises a plain RuntimeError with one of these texts where it does not raise OutOfMemoryError.
OUT_OF_MEMORY_MESSAGES = (
    "can't allocate memory",  # the CPU allocator on x86-64 Linux and macOS
    "not enough memory",  # the CPU allocator on Windows and ARM Linux
    "bad_alloc",  # C++ allocations with GCC and Clang
    "bad allocation",  # and with MSVC
    "out of memory",  # MPS and the CUDA runtime
    "_status_alloc_failed",  # cuBLAS and cuDNN
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, on any platform or device."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(message in str(error).lower() for message in OUT_OF_MEMORY_MESSAGES)
    )


def choose_device(name: str | None = None) -> torch.device:
    """The default is an NVIDIA GPU, or else the CPU. Another accelerator must be named, and must match the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name in (None, "", "auto"):
        return accelerator if accelerator and is_tested_device(accelerator) else torch.device("cpu")
    count = torch.accelerator.device_count() if accelerator else 0
    names = ["cpu", *([accelerator.type, *(f"{accelerator.type}:{i}" for i in range(count))] if accelerator else [])]
    if name not in names:
        raise InputError(f"This machine has no device {name!r}. It has: {', '.join(names)}.")
    if not is_tested_device(device := torch.device(str(name))):
        verify_device(device)
    return device


def uses_bf16(precision: str, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return is_tested_device(device) and torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} ({platform.machine()}, {torch.get_num_threads()} threads)"


def should_use_kernels(settings: Settings, device: torch.device) -> bool:
    if device.type != "cuda":
        return settings.kernels
    if settings.gpu_kernels is None:  # the kernels of the `mobile` space have not run on a GPU
        return settings.space.kind != "mobile" and torch.cuda.get_device_capability(device) == HOPPER_CAPABILITY
    return settings.gpu_kernels


@cache
def _can_run_triton(device: torch.device) -> bool:
    """Return whether `device` is an NVIDIA GPU with bf16, and Triton is installed and can compile."""
    if device.type != "cuda" or not uses_bf16("auto", device) or find_spec("triton") is None:
        return False
    if missing := find_missing_build_tool():
        warnings.warn(f"The GPU kernels need {missing}. Using the slower stock PyTorch modules.", stacklevel=1)
        return False
    ensure_writable_triton_cache()
    return True


def can_run_numba(device: torch.device) -> bool:
    """The CPU kernels are tested on Linux only."""
    return device.type == "cpu" and sys.platform == "linux"


def _has_enough_pixels(architecture: Architecture) -> bool:
    return architecture.image.height * architecture.image.width >= MIN_KERNEL_PIXELS


def _selects_numba(architecture: Architecture, device: torch.device, bf16: bool) -> bool:
    if not (_has_enough_pixels(architecture) and can_run_numba(device)):
        return False
    from pipeline.engines.cpu import NumbaEngine  # imports Numba

    return NumbaEngine.supports_architecture(architecture, bf16)


def estimate_compile_seconds(architecture: Architecture, device: torch.device, bf16: bool) -> float:
    """Return a rough time for the compilation of the CPU kernels, or 0 if they are cached or would not be used."""
    if not _selects_numba(architecture, device, bf16):
        return 0.0
    from pipeline.engines.cpu import NumbaEngine

    return NumbaEngine.estimate_compile_seconds()


def make_engine(architecture: Architecture, device: torch.device, bf16: bool, kernels: bool) -> Engine:
    if kernels and bf16 and _has_enough_pixels(architecture) and _can_run_triton(device):
        from pipeline.engines.cuda import CudaEngine  # imports Triton

        if CudaEngine.supports_architecture(architecture, bf16):
            return CudaEngine(architecture, device, bf16)
    if device.type == "cpu":
        retain_freed_memory()
    if kernels and _selects_numba(architecture, device, bf16):
        from pipeline.engines.cpu import NumbaEngine

        return NumbaEngine(architecture, bf16)
    return ReferenceEngine(architecture, bf16)
