"""Bracket sequences worth training on. Uniform ones fail within a few tokens, and then have one answer."""

import torch
from jaxtyping import Int
from torch import Tensor

CLOSING_CHANCE = 0.55


def draw_brackets(n: int, length: int, kinds: int, generator: torch.Generator) -> Int[Tensor, "batch pos"]:
    """Legal walks with one or two random tokens each. Token 2k opens kind k, and 2k + 1 closes it."""
    device = generator.device
    noise = torch.randint(2 * kinds, (length, n, 1), generator=generator, device=device)
    closes, strays = torch.rand(2, length, n, 1, generator=generator, device=device)
    stack = torch.zeros(n, length + 1, dtype=torch.long, device=device)
    depth, drawn = torch.zeros_like(stack[:, :1]), []
    for place in range(length):
        closing = (depth > 0) & (closes[place] < CLOSING_CHANCE)
        legal = torch.where(closing, stack.gather(1, depth) + 1, noise[place] // 2 * 2)
        token = torch.where(strays[place] < 1.5 / length, noise[place], legal)
        stack.scatter_(1, depth + 1, token)
        depth = (depth + 1 - 2 * (token % 2)).clamp(min=0)
        drawn.append(token)
    return torch.cat(drawn, 1)
