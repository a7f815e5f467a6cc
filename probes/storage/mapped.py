"""Tensors backed by files, and a way to read through them without keeping them in memory."""

import mmap
import sys
import weakref
from collections.abc import Sequence
from typing import BinaryIO

import torch
from torch import Tensor

# Python names this flag only from 3.13.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_MAPS: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()


def map_tensor(file: BinaryIO, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Map a file copy-on-write, so that changing the tensor never changes the file."""
    if sys.platform == "linux":
        # Linux would otherwise set memory aside for a copy of every page, and refuse a file beyond its RAM.
        pages = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    else:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    with torch.inference_mode(False):
        tensor = torch.frombuffer(pages, dtype=dtype).view(*shape)
    _MAPS[tensor.untyped_storage().data_ptr()] = pages
    return tensor


def is_mapped(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.untyped_storage().data_ptr() in _MAPS


def release(tensor: Tensor) -> None:
    """Hand back the pages of a mapped tensor that have been read. Other tensors are left alone."""
    # Dropping the pages of a tensor that was changed in place would undo the change.
    if is_mapped(tensor) and tensor._version == 0 and hasattr(mmap, "MADV_DONTNEED"):
        _MAPS[tensor.untyped_storage().data_ptr()].madvise(mmap.MADV_DONTNEED)
