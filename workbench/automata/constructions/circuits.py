"""The heads and MLP circuits that the constructions share.

Every threshold is flat on both sides, so rounding errors and the tails of the softmax do not build up.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import block_diag

from workbench.errors import InputError
from workbench.models.affine import Affine, concat
from workbench.models.builder import Builder

MAX_BYTES = 800_000_000
SHARPNESS = 20.0
"""The least lead of a head's chosen key over any other, and of the right class's logit."""
_BASE = 16
_POSITION_WIDTH = 16


def require_room(what: str, layers: int, d_model: int, d_attention: int, d_mlp: int, dtype: str) -> None:
    """Refuse a model past the limit, before any of it is made. `d_model` leaves out the position codes."""
    size = layers * (d_model + _POSITION_WIDTH) * (4 * d_attention + 2 * d_mlp) * np.dtype(dtype).itemsize
    if size > MAX_BYTES:
        raise InputError(
            f"{what} would have {size / 1e6:,.0f} MB of weights; the limit is {MAX_BYTES / 1e6:.0f} MB"
        )


def n_bits(n_values: int) -> int:
    return (n_values - 1).bit_length()


def bits(values: Any, width: int) -> Int[np.ndarray, "*value bit"]:
    return np.asarray(np.asarray(values, dtype=np.int64)[..., None] >> np.arange(width) & 1)


def step(b: Builder, layer: int, x: Affine, out: Any) -> Affine:
    """The sum of the rows of `out` whose x is above ¼. No x may be between −¼ and ¼."""
    rows = np.asarray(out, dtype=float).reshape(x.width, -1)
    # The two units of a threshold are neighbours, so that they cancel before a float sum grows large.
    pairs = x[np.arange(x.width).repeat(2)] * 2 + np.tile([0.5, -0.5], x.width)
    return b.relu(layer, pairs, np.stack([rows, -rows], 1).reshape(2 * x.width, -1))


def look_up(b: Builder, layer: int, code: Affine, keys: Any, out: Any) -> Affine:
    """The row of `out` whose key equals a vector of bits, or zero if none does."""
    keys = np.asarray(keys).reshape(-1, code.width)
    return step(b, layer, code @ (2 * keys - 1).T - keys.sum(1) + 0.5, out)


def clear(b: Builder, layer: int, register: Affine) -> None:
    """Subtract what a subspace held, so that it can be used again."""
    identity = np.eye(register.width)
    b.write(register, b.relu(layer, concat(register, -register), np.vstack([-identity, identity])))


class Positions:
    """The heads and units that need a position code. A code enters the stream when it is first used."""

    def __init__(self, b: Builder) -> None:
        self.b, self.places = b, np.arange(b.n_ctx)
        # A hand per base-16 digit tells neighbours apart at any length; one circle would need huge scores.
        self.periods = float(_BASE) ** np.arange(1, 2 + n_bits(b.n_ctx) // n_bits(_BASE))

    @cached_property
    def clock(self) -> Affine:
        angles = 2 * np.pi * self.places[:, None] / self.periods
        return self.b.store("clock", self.b.position(np.stack([np.cos(angles), np.sin(angles)], -1)))

    @cached_property
    def first(self) -> Affine:
        return self.b.store("first", self.b.position(self.places == 0))

    @cached_property
    def progress(self) -> Affine:
        return self.b.store("progress", self.b.position(self.places / self.b.n_ctx))

    @cached_property
    def share(self) -> Affine:
        """A token's weight under uniform attention, times the greatest length."""
        return self.b.store("share", self.b.position(self.b.n_ctx / (self.places + 1)))

    def back(self, layer: int, offset: int, value: Affine, early: Affine) -> Affine:
        """The value `offset` places back. Where there is no such place, `early` is 1: see the first."""
        turns = [
            [[math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]]
            for a in 2 * np.pi * offset / self.periods
        ]
        query = concat(self.clock @ block_diag(*turns), early * (1 + self.clock.width))
        scale = SHARPNESS / (1 - math.cos(2 * math.pi / _BASE))
        return self.b.attend(layer, query * scale, concat(self.clock, self.first), value)

    def latest(self, layer: int, query: Any, key: Affine, value: Affine) -> Affine:
        """The value at the latest of the positions with the highest query · key, which is a whole number."""
        scale = SHARPNESS * self.b.n_ctx
        return self.b.attend(layer, concat(query, 1) * scale, concat(key, self.progress), value)

    def of_total(
        self, layer: int, mean: Affine, low: int, high: int, table: Callable[[np.ndarray], Any]
    ) -> Affine:
        """A function of a running total between `low` ≤ 0 and `high` ≥ 0, from the running mean."""
        totals = np.arange(low, max(high, 1) + 1)
        values: Float[np.ndarray, "total out"] = np.asarray(table(totals), dtype=float).reshape(
            len(totals), -1
        )
        # Thresholds face away from zero, which keeps the units that fire few and small.
        edges, signs = totals[1:] - 0.5, np.where(totals[1:] > 0, 1, -1)
        beyond = (mean * self.b.n_ctx - self.share * edges) * signs
        return step(self.b, layer, beyond, np.diff(values, axis=0) * signs[:, None]) + values[-low]
