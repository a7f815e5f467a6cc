"""Roles: names for the parts that tokens play, over which attention and values are summed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.causal.interventions import Editor
from probes.hooks.running import Feed, as_tensor
from probes.precision import widened

Names = Sequence[str] | Mapping[int, str] | None


@dataclass(frozen=True)
class Roles:
    """Each token's role, numbered from 0; padding and tokens with no role get `len(names)`."""

    codes: Int[Tensor, "batch pos"]
    names: list[str]
    real: Bool[Tensor, "batch pos"]
    """False at padding."""

    @classmethod
    def of(cls, roles: Any, names: Names, feed: Feed, device: torch.device, limit: int = 4096) -> "Roles":
        """The roles that occur, in rising order. By default a token's role is the token itself."""
        roles = as_tensor(feed.main if roles is None else roles, "roles").to(device)
        if roles.is_floating_point() or not roles.ndim or roles.shape[:-1] not in ((), (1,), (len(feed),)):
            raise ValueError(f"roles must be integers of shape [{len(feed)}, pos], not {list(roles.shape)}")
        roles = roles.long().expand(len(feed), -1)
        masked = feed.mask is not None and feed.mask.shape == roles.shape
        real = feed.mask.to(device) if masked else torch.ones_like(roles, dtype=torch.bool)  # type: ignore[union-attr]
        named_here = real & (roles >= 0)
        present = roles[named_here].unique()
        if not 0 < len(present) <= limit:
            raise ValueError(
                f"there are {len(present)} roles, and 1 to {limit} are allowed; -100 leaves one out"
            )
        labels = named(present.tolist(), names, "names")
        if len(set(labels)) < len(labels):
            numbered = zip(labels, present.tolist(), strict=True)
            labels = [f"{label} ({role})" if labels.count(label) > 1 else label for label, role in numbered]
        return cls(torch.bucketize(roles.contiguous(), present).where(named_here, len(present)), labels, real)

    @classmethod
    def at(
        cls, editor: Editor, site: str, feed: Feed, side: str, roles: Any, names: Names, limit: int = 4096
    ) -> "Roles":
        """The roles of a pattern's "keys" or "queries", which may be a decoder's and not the input's."""
        example = as_pattern(site, editor.examples[site])
        own = editor.feed_at(site, feed, keys=side == "keys") or Feed(feed.main, None, {})
        found = cls.of(roles, names, own, example.device, limit)
        covered, length = found.codes.shape[1], example.shape[3 if side == "keys" else 1]
        if covered != length:
            raise ValueError(f"the roles cover {covered} positions, but there are {length} {side}")
        return found


def as_pattern(name: str, activation: Tensor) -> Float[Tensor, "batch head query key"]:
    if activation.ndim != 4 or name.rstrip("0123456789").endswith(
        ("_q", "_k", "_v", "_z", "_result", ":v", ":z")
    ):
        raise ValueError(f"{name!r} is not an attention pattern of shape [batch, head, query, key]")
    return widened(activation)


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
    pattern: Float[Tensor, "batch head query key"], queries: Roles, keys: Roles, rows: slice
) -> Bool[Tensor, "batch 1 query key"]:
    """The keys that a query could attend to: no padding, and no later ones if the pattern is causal."""
    size, _, n_queries, n_keys = pattern.shape
    visible = torch.ones(1, 1, n_queries, n_keys, dtype=torch.bool, device=pattern.device)
    if n_queries == n_keys:
        visible = visible.tril() | (pattern.triu(1).sum((1, 3)) * queries.real[rows]).any()
    return (visible & keys.real[rows, None, None]).expand(size, -1, -1, -1)
