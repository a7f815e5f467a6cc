"""Roles: names for the parts that tokens play, over which attention and values are summed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.hooks.running import Feed, as_tensor

Names = Sequence[str] | Mapping[int, str] | None


@dataclass(frozen=True)
class Roles:
    """Each token's role, numbered from 0; padding and tokens with no role get `len(names)`."""

    codes: Int[Tensor, "batch pos"]
    names: list[str]

    @classmethod
    def of(cls, roles: Any, names: Names, feed: Feed, device: torch.device, limit: int = 4096) -> "Roles":
        """The roles that occur, in rising order. By default a token's role is the token itself."""
        roles = as_tensor(feed.main if roles is None else roles, "roles").to(device)
        if roles.is_floating_point() or not roles.ndim or roles.shape[:-1] not in ((), (1,), (len(feed),)):
            raise ValueError(f"roles must be integers of shape [{len(feed)}, pos], not {list(roles.shape)}")
        roles = roles.long().expand(len(feed), -1)
        real = roles >= 0
        if feed.mask is not None and feed.mask.shape == roles.shape:
            real = real & feed.mask.to(device)
        present = roles[real].unique()
        if not 0 < len(present) <= limit:
            raise ValueError(
                f"there are {len(present)} roles, and 1 to {limit} are allowed; -100 leaves one out"
            )
        labels = named(present.tolist(), names, "names")
        if len(set(labels)) < len(labels):
            numbered = zip(labels, present.tolist(), strict=True)
            labels = [f"{label} ({role})" if labels.count(label) > 1 else label for label, role in numbered]
        return cls(torch.bucketize(roles.contiguous(), present).where(real, len(present)), labels)

    def check(self, length: int, what: str) -> None:
        if self.codes.shape[1] != length:
            raise ValueError(
                f"the roles cover {self.codes.shape[1]} positions, but there are {length} {what}"
            )


def named(numbers: list[int], names: Names, what: str) -> list[str]:
    """The text of each role or class, by default its number."""
    try:
        return [str(number if names is None else names[number]) for number in numbers]
    except (IndexError, KeyError):
        raise ValueError(f"{what} does not cover every number up to {max(numbers)}") from None


def attention_by_role(
    pattern: Float[Tensor, "batch head query key"], roles: Int[Tensor, "batch key"], n_roles: int
) -> Float[Tensor, "batch head query role"]:
    """Sum each query's attention over the keys that share a role. Roles outside the range are left out."""
    if pattern.ndim != 4 or roles.shape != (pattern.shape[0], pattern.shape[3]):
        raise ValueError(f"roles of shape {list(roles.shape)} do not fit a pattern of {list(pattern.shape)}")
    if n_roles <= 64:
        return pattern @ one_hot(roles, n_roles, pattern)[:, None]
    index = roles.to(pattern.device).long()
    index = index.where((index >= 0) & (index < n_roles), n_roles)[:, None, None].expand_as(pattern)
    return pattern.new_zeros(*pattern.shape[:3], n_roles + 1).scatter_add_(3, index, pattern)[..., :-1]


def one_hot(roles: Int[Tensor, "batch pos"], n_roles: int, like: Tensor) -> Float[Tensor, "batch pos role"]:
    return (roles.to(like.device)[..., None] == torch.arange(n_roles, device=like.device)).to(like.dtype)


def visible_keys(
    pattern: Float[Tensor, "batch head query key"], feed: Feed
) -> Bool[Tensor, "batch 1 query key"]:
    """The keys that a query could attend to: no padding, and no later ones if the pattern is causal."""
    size, _, n_queries, n_keys = pattern.shape
    visible = torch.ones(1, 1, n_queries, n_keys, dtype=torch.bool, device=pattern.device)
    mask = feed.mask.to(pattern.device) if feed.mask is not None and feed.length == n_keys else None
    if n_queries == n_keys:
        ahead = pattern.triu(1).sum((1, 3))
        looks_ahead = (ahead if mask is None else ahead * mask).any()
        visible = visible.tril() | looks_ahead
    return (visible if mask is None else visible & mask[:, None, None]).expand(size, -1, -1, -1)
