"""Hardware capabilities, allocator tuning and memory measurement."""

import contextlib
import ctypes
import gc
import os
import platform
import resource
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import torch

CPU = torch.device("cpu")
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4  # glibc's mallopt parameters


def should_use_bf16(precision: str, device: torch.device) -> bool:
    """Return whether to run matmuls on `device` in bf16, given the `precision` setting.

    "auto" requires native bf16 instructions, because emulated bf16 is many times slower than float32.
    """
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_tile"))


def autocast(device: torch.device, bf16: bool) -> torch.autocast:
    """Return the bf16 autocast context for `device`, which is enabled only if `bf16`."""
    return torch.autocast(device.type, dtype=torch.bfloat16, enabled=bf16)


def has_compiler() -> bool:
    """Return whether the C++ compiler that `torch.compile` needs is on the path."""
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")) is not None


def retain_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the operating system, which causes page faults at every step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        pa.set_memory_pool(pa.system_memory_pool())  # so that this applies to Arrow's allocations too
        mallopt(_M_TOP_PAD, 2**26)  # as large as a thread's heap, which is otherwise unmapped when it empties


def reset_peak_memory() -> None:
    """Reset this process's peak resident memory, so that it excludes earlier runs. It has an effect only on Linux."""
    if platform.libc_ver()[0] == "glibc":
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        with contextlib.suppress(OSError):  # some sandboxes don't offer it
            Path("/proc/self/clear_refs").write_text("5")


def get_peak_memory(device: torch.device) -> int:
    """Return the peak allocated bytes if `device` is a GPU, and otherwise this process's peak resident bytes."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe_device(device: torch.device) -> str:
    """Return the GPU name of `device`, or the CPU's architecture, instruction set and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), threads: {torch.get_num_threads()}"
