"""Position codes that are computed rather than learned."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


def _angles(positions: Int[Tensor, " pos"], width: int, dtype: torch.dtype) -> Float[Tensor, "pos pair"]:
    precision = torch.promote_types(dtype, torch.float32)
    exponents = torch.arange(0, width, 2, device=positions.device, dtype=precision) / width
    return positions[:, None] / torch.pow(10_000, exponents)


def sinusoidal(positions: Int[Tensor, " pos"], width: int, dtype: torch.dtype) -> Float[Tensor, "pos width"]:
    """Sines and cosines of the position, interleaved (Vaswani et al. 2017)."""
    angles = _angles(positions, width, dtype)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width].to(dtype)


def rotate(x: Float[Tensor, "batch pos head d_head"], start: int) -> Float[Tensor, "batch pos head d_head"]:
    """Rotary positions (Su et al. 2021), on adjacent pairs of coordinates."""
    angles = _angles(torch.arange(start, start + x.shape[1], device=x.device), x.shape[-1], x.dtype)[:, None]
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def alibi(
    distance: Int[Tensor, "query key"], n_heads: int, slope: float | None, dtype: torch.dtype
) -> Float[Tensor, "head query key"]:
    """A penalty that grows with distance (Press et al. 2022)."""
    heads = torch.arange(1, n_heads + 1, device=distance.device, dtype=dtype)
    slopes = torch.exp2(-8 * heads / n_heads) if slope is None else torch.full_like(heads, slope)
    return -slopes[:, None, None] * distance.abs()


def window_role(distance: Int[Tensor, "query key"], window: int) -> Int[Tensor, "query key"]:
    """0 for the newest key, 1 for the oldest in a full window, and 2 for the rest."""
    return torch.where(distance == 0, 0, torch.where(distance == window - 1, 1, 2))
