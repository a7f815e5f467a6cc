"""A fitted tensor product representation, and the operations on it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from probes import theme
from probes.result import Result
from probes.tensor_product.schemes import Scheme, given_roles
from probes.tensor_product.sequences import Numbered, Symbols, numbered, prefixes, unseen
from probes.tensor_product.solver import Solution, pair_counts


@dataclass(frozen=True, eq=False)
class TensorProduct(Result):
    """vector ≈ bias + weight · Σ filler ⊗ role, with its scores on held-out sequences.

    `error` is the share of the variance that the fit leaves. `fillers` and `roles` name the rows of
    `filler_vectors` and `role_vectors`. Tensors come back on the device of the vectors that were fitted.
    """

    scheme: str
    error: float
    substitution_accuracy: float | None
    n_parameters: int
    d_role: int
    fillers: tuple[Any, ...]
    roles: tuple[Any, ...]
    _scheme: Scheme = field(repr=False)
    _solution: Solution = field(repr=False)
    _like: Tensor = field(repr=False)

    @property
    def filler_vectors(self) -> Float[Tensor, "filler d_filler"]:
        return self._solution.filler_vectors.to(self._like)

    @property
    def role_vectors(self) -> Float[Tensor, "role d_role"]:
        return self._solution.role_vectors.to(self._like)

    @property
    def role_parameters(self) -> dict[str, Tensor]:
        """What makes the role vectors: `table`; `step`, `first`; `L`, `R`, `v`, `w`; or `L`, `u`, `R`."""
        return {name: x.to(self._like) for name, x in self._solution.role_parameters.items()}

    @property
    def weight(self) -> Float[Tensor, "d_filler d_role d"]:
        return self._solution.weight.to(self._like)

    @property
    def bias(self) -> Float[Tensor, " d"]:
        return self._solution.bias.to(self._like)

    @property
    def bindings(self) -> Float[Tensor, "filler role d"]:
        """What each filler in each role adds to a vector."""
        return self._bindings.to(self._like, copy=True)

    @cached_property
    def _bindings(self) -> Float[Tensor, "filler role d"]:
        fit = self._solution
        return torch.einsum("fp,rq,pqd->frd", fit.filler_vectors, fit.role_vectors, fit.weight)

    def bind(self, filler: Hashable, role: Hashable) -> Float[Tensor, " d"]:
        """What one filler in one role adds to a vector."""
        pair = _index(filler, self.fillers, "filler"), _index(role, self.roles, "role")
        return self._bindings[pair].to(self._like, copy=True)

    def unbind(self, vectors: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch role filler"]:
        """Redraw vectors with one-hot roles: near 1 where that filler has that role, else near 0."""
        fit, vectors = self._solution, self._checked(vectors)
        counts = torch.einsum("...d,frd->...rf", vectors.cpu().double(), fit.unbinder) + fit.unbinder_bias.T
        return counts.to(vectors)

    def filler_of(self, vectors: Float[Tensor, "batch d"], role: Hashable) -> list[Any]:
        """The filler that each vector most likely holds in a role."""
        counts = self.unbind(vectors)[..., _index(role, self.roles, "role"), :]
        return [self.fillers[number] for number in counts.argmax(-1).flatten().tolist()]

    def encode(
        self, fillers: Symbols, mask: Tensor | None = None, *, roles: Symbols | None = None
    ) -> Float[Tensor, "batch d"]:
        """The vector of each sequence. Give `roles` if the fit was given its roles, and not a scheme."""
        items = numbered(fillers, "filler", mask)
        return self._encode(items, None if roles is None else given_roles(roles, items)).to(self._like)

    def encode_prefixes(
        self, fillers: Symbols, mask: Tensor | None = None, *, roles: Symbols | None = None
    ) -> Float[Tensor, "batch pos d"]:
        """The vector of every prefix of each sequence, and zero on padding."""
        items = numbered(fillers, "filler", mask)
        given = None if roles is None else given_roles(roles, items)
        return self._encode_prefixes(items, given).to(self._like)

    def edit(
        self,
        vectors: Float[Tensor, "batch d"],
        old: Symbols,
        new: Symbols,
        mask: Tensor | None = None,
        *,
        roles: Symbols | None = None,
    ) -> Float[Tensor, "batch d"]:
        """Take the bindings of the `old` sequences out of their vectors, and put in those of the `new`.

        Shared bindings cancel, and whatever the fit does not explain is kept.
        """
        vectors = self._checked(vectors)
        if vectors.ndim != 2 or not len(vectors) == len(old) == len(new):
            sizes = f"vectors of shape {list(vectors.shape)}, {len(old)} old and {len(new)} new sequences"
            raise ValueError(f"an edit needs one vector per sequence, and got {sizes}")
        change = self.encode(new, mask, roles=roles) - self.encode(old, mask, roles=roles)
        return vectors + change.to(vectors)

    def summary(self) -> str:
        scores = f"{self.scheme} roles explain {1 - self.error:.1%} of the held-out variance"
        if self.substitution_accuracy is None:
            return scores
        return f"{scores}, with a substitution accuracy of {self.substitution_accuracy:.1%}"

    def plot(self) -> go.Figure:
        """How alike the roles are: the cosine between the ways in which they set the fillers apart."""
        contrasts = (self._bindings - self._bindings.mean(0)).transpose(0, 1).flatten(1)
        unit, names = torch.nn.functional.normalize(contrasts), [theme.text(role) for role in self.roles]
        heatmap = go.Heatmap(
            z=(unit @ unit.T).numpy(), x=names, y=names, zmin=-1, zmax=1,
            colorscale=theme.DIVERGING, colorbar_title="cosine",
        )  # fmt: skip
        figure = go.Figure(heatmap).update_xaxes(type="category")
        figure.update_yaxes(type="category", autorange="reversed")
        return theme.style(figure, theme.text(self.summary()), "role", "role")

    def _encode(self, fillers: Numbered, roles: Numbered | None) -> Float[Tensor, "batch d"]:
        roles = self._scheme.roles(fillers, roles)
        fillers = fillers.only(roles.present).renumbered(self.fillers, "filler")
        counts = pair_counts(fillers, roles.renumbered(self.roles, "role"))
        return torch.from_numpy(counts @ self._bindings.flatten(0, 1).numpy()) + self._solution.bias

    def _encode_prefixes(self, fillers: Numbered, roles: Numbered | None) -> Float[Tensor, "batch pos d"]:
        ends = fillers.present
        states = self._bindings.new_zeros(*ends.shape, self._bindings.shape[-1])
        states[ends] = self._encode(prefixes(fillers, ends), roles and prefixes(roles, ends))
        return states

    def _checked(self, vectors: Tensor) -> Tensor:
        vectors, width = torch.as_tensor(vectors), self._bindings.shape[-1]
        if vectors.shape[-1:] != (width,):
            raise ValueError(
                f"the fit is for vectors of {width} dimensions, not of shape {list(vectors.shape)}"
            )
        return vectors if vectors.is_floating_point() else vectors.to(self._like.dtype)


def _index(name: Any, known: tuple[Any, ...], what: str) -> int:
    if name not in known:
        raise unseen(what, name, known)
    return known.index(name)
