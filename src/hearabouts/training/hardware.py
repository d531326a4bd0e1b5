"""Selecting the CPU or a GPU, and configuring torch for the duration of a training."""

import ctypes
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hearabouts.errors import HearaboutsError, UsageError
from hearabouts.execution.job import Job
from hearabouts.nn.torch_flags import use_deterministic_cudnn
from hearabouts.nn.torch_lock import acquire_torch_lock
from hearabouts.training.distributed import get_world_size
from hearabouts.training.recipes.settings import Schedule

_log = logging.getLogger(__name__)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
# `mallopt` ends glibc's own adjustment of both thresholds, so these are the values to which that adjustment converges.
_DEFAULT_MALLOC_OPTIONS = {_M_MMAP_MAX: 65_536, _M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20}
_TRAINING_MALLOC_OPTIONS = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}


def select_torch_device(schedule: Schedule) -> torch.device:
    """Return the device for `schedule.accelerator`. Under torchrun, each process needs its own CUDA device."""
    local_world_size, local_rank = (
        int(os.environ[name]) if get_world_size() > 1 else 0 for name in ("LOCAL_WORLD_SIZE", "LOCAL_RANK")
    )
    has_cuda = torch.cuda.is_available() and torch.cuda.device_count() >= local_world_size
    if has_cuda and schedule.accelerator in ("auto", "cuda") and (cause := _find_cuda_failure(local_rank)):
        reject_gpu(f"this build of PyTorch cannot run on the GPU ({cause})", schedule)
        has_cuda = False
    is_available = {
        "cuda": has_cuda,
        "mps": torch.backends.mps.is_available() and get_world_size() == 1,
        "cpu": True,
    }
    device_type = (
        next(filter(is_available.get, is_available)) if schedule.accelerator == "auto" else schedule.accelerator
    )
    if not is_available[device_type]:
        raise UsageError(f"PyTorch finds no {device_type} device for each process; choose the accelerator auto or cpu")
    return torch.device(device_type, local_rank) if device_type == "cuda" else torch.device(device_type)


def reject_gpu(cause: str, schedule: Schedule) -> None:
    """Log that the CPU is used because of `cause`, or raise `HearaboutsError` if that was not left to `auto`."""
    if schedule.accelerator != "auto" or get_world_size() > 1:  # The ranks must agree on the device.
        raise HearaboutsError(f"{cause}; pass --accelerator cpu, or install another build of PyTorch")
    _log.warning("%s, so training uses the CPU", cause)


def _find_cuda_failure(index: int) -> str | None:
    """Return why a kernel cannot run. `cuda.is_available` is True also for a GPU that the build has no code for."""
    try:
        torch.ones(1, device=torch.device("cuda", index)).add(1).item()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def should_use_bfloat16(schedule: Schedule, device: torch.device) -> bool:
    """Resolve `schedule.precision`. Without hardware instructions for it, bfloat16 is slower than float32."""
    if schedule.precision != "auto":
        return schedule.precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def configure_torch(seed: int, device: torch.device, job: Job) -> Iterator[None]:
    """Seed torch, make it deterministic and limit its threads within the block. The host's settings return on exit."""
    with (
        acquire_torch_lock(job),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.cuda.device(device if device.type == "cuda" else -1),
        use_deterministic_cudnn(),
        torch.enable_grad(),
        _retain_freed_memory(),
    ):
        thread_count = torch.get_num_threads()
        torch.set_num_threads(min(thread_count, job.cpu_count))
        try:
            seed_torch(seed, device)
            yield
        finally:
            torch.set_num_threads(thread_count)


@contextmanager
def _retain_freed_memory() -> Iterator[None]:
    """Keep glibc from returning large freed blocks, whose page faults would double the time of a large network's step.

    glibc's options cannot be read back, so they are left alone if the host has set any in its environment.
    """
    has_host_options = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ) or any(
        f"glibc.malloc.{prefix}_" in os.environ.get("GLIBC_TUNABLES", "") for prefix in ("mmap", "trim")
    )
    if platform.libc_ver()[0] != "glibc" or has_host_options:
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in _TRAINING_MALLOC_OPTIONS.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in _DEFAULT_MALLOC_OPTIONS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
