"""Distinct digit sequences in three disjoint splits, at the sizes that McCoy et al. (2019) use."""

from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

Split = Literal["train", "validation", "test"]
DIGITS = 10
LONGEST = 16
"""A sequence is held as one 64-bit number in base 11, which has room for this many digits."""

_SIZES: dict[Split, int] = {"train": 40_000, "validation": 5_000, "test": 5_000}
_TENTHS: dict[Split, range] = {"train": range(8), "validation": range(8, 9), "test": range(9, 10)}
_DRAWS = 200_000


@lru_cache(maxsize=32)
def corpus(shortest: int, length: int, split: Split, device: torch.device) -> Int[Tensor, "sequence pos"]:
    """A split's sequences of `shortest` to `length` digits, padded with -1. Short ones may not fill it.

    A hash of a sequence picks its split, so a test sequence is unseen at whatever length a model trained.
    """
    codes = _distinct_codes(length)
    codes = codes[codes >= _place_values(shortest)[-1]]
    # Multiplicative hashing by the golden ratio, which wraps round at 2⁶⁴.
    tenth = (codes.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)) % np.uint64(10)
    codes = codes[np.isin(tenth, _TENTHS[split])][: _SIZES[split]]
    return torch.from_numpy(codes[:, None] // _place_values(length) % (DIGITS + 1) - 1).to(device)


@lru_cache(maxsize=LONGEST)
def _distinct_codes(length: int) -> np.ndarray:
    """Sequences of uniform length and digits, in the order drawn and without repeats."""
    # NumPy promises never to change the stream of this generator.
    random = np.random.RandomState(0)
    lengths = random.randint(1, length + 1, size=(_DRAWS, 1), dtype=np.int64)
    digits = random.randint(1, DIGITS + 1, size=(_DRAWS, length), dtype=np.int64)
    codes = (digits * (np.arange(length) < lengths)) @ _place_values(length)
    return codes[np.sort(np.unique(codes, return_index=True)[1])]


def _place_values(length: int) -> np.ndarray:
    return (DIGITS + 1) ** np.arange(length, dtype=np.int64)
