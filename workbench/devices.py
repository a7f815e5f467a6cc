"""What `device="auto"` means."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from workbench.errors import InputError

Device = str | torch.device
VARIABLE = "WORKBENCH_DEVICE"


def resolve_device(device: Device = "auto", dtype: torch.dtype = torch.float32) -> torch.device:
    """`auto` is `$WORKBENCH_DEVICE`, else CUDA, else MPS, else the CPU. A named device must exist."""
    has_mps = torch.backends.mps.is_available()
    if device == "auto":
        chosen = os.environ.get(VARIABLE, "").strip() or "auto"
        if chosen == "auto":
            chosen = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
        try:
            found = resolve_device(chosen)
        except InputError as error:
            raise InputError(f"{VARIABLE}: {error}; change that variable, or unset it") from None
        return torch.device("cpu") if found.type == "mps" and dtype == torch.float64 else found
    try:
        named = torch.device(device)
    except RuntimeError:
        named = None
    if named is None or named.type not in ("cpu", "cuda", "mps", "meta"):
        raise InputError(f"unknown device {device!r}; choose from: auto, cpu, cuda, cuda:N, mps")
    if named.type == "cuda" and (named.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device '{named}' is not available: torch sees {torch.cuda.device_count()} CUDA devices"
        )
    if named.type == "mps" and (not has_mps or dtype == torch.float64):
        raise InputError(f"device 'mps' is not available for {dtype}")
    # A tensor made on `cpu:0` says that it is on `cpu`, and the two compare unequal.
    return torch.device("cpu") if named.type == "cpu" else named


@contextmanager
def default_device(device: Device) -> Iterator[None]:
    """Make `auto` mean this device, also in a user's code and in the processes started meanwhile."""
    before = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = str(resolve_device(device))
    try:
        yield
    finally:
        del os.environ[VARIABLE]
        os.environ.update({} if before is None else {VARIABLE: before})


def describe_device(device: torch.device) -> str:
    """The hardware in a few words, for the record of a run."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type.upper()}"


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's tensors to the system, only to fault them in again.

    The setting lasts for the whole process, so only processes that exist to train use it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
