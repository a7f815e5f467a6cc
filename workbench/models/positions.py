"""Position codes that are computed rather than learned."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor


def takes_a_place(mask: Bool[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
    """False on the padding that would push a real token along."""
    return mask | (mask.flip(-1).cumsum(-1).flip(-1) == 0)


def places(mask: Bool[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """Each real token's position in its sequence without the padding."""
    return (takes_a_place(mask).cumsum(-1) - 1).clamp(min=0)


def _angles(positions: Int[Tensor, "*pos"], width: int, dtype: torch.dtype) -> Float[Tensor, "*pos pair"]:
    precision = torch.promote_types(dtype, torch.float32)
    exponents = torch.arange(0, width, 2, device=positions.device, dtype=precision) / width
    return positions[..., None] / torch.pow(10_000, exponents)


def sinusoidal(positions: Int[Tensor, "*pos"], width: int, dtype: torch.dtype) -> Float[Tensor, "*pos width"]:
    """Sines and cosines of the position, interleaved (Vaswani et al. 2017)."""
    angles = _angles(positions, width, dtype)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., :width].to(dtype)


def rotate(
    x: Float[Tensor, "batch pos head d_head"], start: int, mask: Bool[Tensor, "#batch pos"] | None = None
) -> Float[Tensor, "batch pos head d_head"]:
    """Rotary positions (Su et al. 2021), on adjacent pairs of coordinates."""
    positions = torch.arange(start, start + x.shape[1], device=x.device) if mask is None else places(mask)
    angles = _angles(positions, x.shape[-1], x.dtype)[..., None, :]
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def alibi(
    distance: Int[Tensor, "*batch query key"], n_heads: int, slope: float | None, dtype: torch.dtype
) -> Float[Tensor, "*batch head query key"]:
    """A penalty that grows with distance (Press et al. 2022)."""
    heads = torch.arange(1, n_heads + 1, device=distance.device, dtype=dtype)
    slopes = torch.exp2(-8 * heads / n_heads) if slope is None else torch.full_like(heads, slope)
    return -slopes[:, None, None] * distance.abs().unsqueeze(-3)


def window_role(distance: Int[Tensor, "*pairs"], window: int) -> Int[Tensor, "*pairs"]:
    """0 for the newest key, 1 for the oldest in a full window, and 2 for the rest."""
    return torch.where(distance == 0, 0, torch.where(distance == window - 1, 1, 2))
