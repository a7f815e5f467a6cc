"""Least squares for vector ≈ bias + W · Σ filler ⊗ role.

Given the filler and role vectors, W has a closed form, so only they are searched for (variable
projection). Where they are wide enough to be one-hot there is no search at all.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from scipy.sparse import csr_matrix
from torch import Tensor

from probes.tensor_product.role_vectors import PairMeans, Parameters, RoleVectors
from probes.tensor_product.sequences import Numbered

MAX_PRODUCT_WIDTH = 4096
MAX_TABLE = 2**27
_MAX_GRAM_PAIRS = 2048
_ITERATIONS = 100
# In units of one observation. It settles what the data leave open, such as roles that always occur together.
_RIDGE = 1e-3
_SHRINKAGE = 5
_EXACT = 1e-6


def pair_counts(fillers: Numbered, roles: Numbered) -> csr_matrix:
    """How often each row binds each filler to each role, as `[row, filler × role]`."""
    bound = fillers.present & roles.present
    pairs = (fillers.ids * len(roles.names) + roles.ids)[bound].numpy()
    starts = np.concatenate([[0], bound.sum(1).cumsum(0).numpy()])
    shape = (len(bound), len(fillers.names) * len(roles.names))
    return csr_matrix((np.ones(len(pairs)), pairs, starts), shape=shape)


@dataclass(frozen=True)
class Solution:
    filler_vectors: Float[Tensor, "filler d_filler"]
    role_parameters: Parameters
    role_vectors: Float[Tensor, "role d_role"]
    weight: Float[Tensor, "d_filler d_role d"]
    bias: Float[Tensor, " d"]
    unbinder: Float[Tensor, "filler role d"]
    unbinder_bias: Float[Tensor, "filler role"]


class Problem:
    """The sums over the data that a fit needs. With few pairs, a search never looks at the rows again."""

    def __init__(self, vectors: Float[Tensor, "row d"], fillers: Numbered, roles: Numbered) -> None:
        self.fillers, self.roles, self.n = fillers, roles, len(vectors)
        self.shape = (len(fillers.names), len(roles.names))
        if self.shape[0] * self.shape[1] * vectors.shape[1] > MAX_TABLE:
            sizes = f"{self.shape[0]:,} fillers × {self.shape[1]:,} roles × {vectors.shape[1]:,} dimensions"
            raise ValueError(f"{sizes} is more than the limit of {MAX_TABLE:,}")
        self.counts = pair_counts(fillers, roles)
        self.mean = vectors.mean(0)
        centred = vectors - self.mean
        self.scatter = centred.T @ centred
        self.totals = torch.from_numpy(np.asarray(self.counts.sum(0))).reshape(self.shape)
        self.cross = torch.from_numpy(self.counts.T @ centred.numpy()).unflatten(0, self.shape)
        self.gram = None
        if self.totals.numel() <= _MAX_GRAM_PAIRS:
            self.gram = torch.from_numpy((self.counts.T @ self.counts).toarray())

    def solve(self, d_filler: int, role_vectors: RoleVectors, seed: int) -> Solution:
        d_filler = min(d_filler, self.shape[0])
        fillers_fixed, roles_fixed = d_filler == self.shape[0], role_vectors.width == role_vectors.full_width
        d_role = role_vectors(role_vectors.unconstrained()).shape[1]
        if d_filler * d_role > MAX_PRODUCT_WIDTH:
            raise ValueError(
                f"fillers of {d_filler} and roles of {d_role} dimensions make products wider than the "
                f"limit of {MAX_PRODUCT_WIDTH}: lower d_filler or d_role"
            )
        first = (
            torch.eye(d_filler, dtype=torch.float64) if fillers_fixed else self._sketch(0).leading(d_filler)
        )
        starts = [role_vectors.unconstrained()]
        if not roles_fixed:
            starts = list(role_vectors.starts(self._sketch(1), torch.Generator().manual_seed(seed)))
        found = []
        for start in starts:
            fillers, parameters = (
                first.contiguous().clone(),
                {name: x.contiguous().clone() for name, x in start.items()},
            )
            free = [] if fillers_fixed else [fillers]
            free += [] if roles_fixed else parameters.values()
            error = self._search(fillers, parameters, role_vectors, free) if free else 0.0
            found.append((error, fillers, parameters))
            if error < 100 * _EXACT:
                break
        _, fillers, parameters = min(found, key=lambda attempt: attempt[0])
        return self._solution(fillers, parameters, role_vectors(parameters))

    def _sketch(self, axis: int) -> PairMeans:
        """Of the fillers (axis 0) or the roles (axis 1)."""
        # A role's mean over its fillers mostly reflects the other roles that come with it.
        role_means = self.cross.sum(0) / self.totals.sum(0).clamp(min=1)[:, None]
        # A rare pair's mean is noisy, so it is shrunk towards its role's.
        contrasts = (self.cross - self.totals[..., None] * role_means) / (self.totals[..., None] + _SHRINKAGE)
        return PairMeans(contrasts.movedim(axis, 0).flatten(1), self.totals.sum(1 - axis))

    def _search(
        self, fillers: Tensor, parameters: Parameters, role_vectors: RoleVectors, free: list[Tensor]
    ) -> float:
        """Improve `free` in place, and return the share of the variance that is left."""
        optimizer = torch.optim.LBFGS(
            [x.requires_grad_() for x in free],
            max_iter=_ITERATIONS,
            history_size=20,
            tolerance_change=role_vectors.tolerance,
            line_search_fn="strong_wolfe",
        )

        def log_error() -> Tensor:
            roles = role_vectors(parameters)
            weight, cross = self._weight(fillers @ _whitener(fillers), roles @ _whitener(roles))
            # The logarithm keeps the search going as an exact fit comes near.
            return ((1 - (weight * cross).sum() / self.scatter.trace()).clamp(min=0) + _EXACT).log()

        def closure() -> Tensor:
            optimizer.zero_grad()
            with torch.enable_grad():
                loss = log_error()
                loss.backward()
            return loss.detach()

        optimizer.step(closure)
        for x in free:
            x.requires_grad_(False)
        # A search that overflowed counts as the worst.
        return float(log_error().exp().nan_to_num(torch.inf))

    def _weight(self, fillers: Tensor, roles: Tensor) -> tuple[Tensor, Tensor]:
        """The best `[d_filler × d_role, d]` map for these vectors, and the products' sums with the data."""
        if self.gram is None:
            bound = (self.fillers.present & self.roles.present)[..., None]
            products = ((fillers[self.fillers.ids] * bound).mT @ roles[self.roles.ids]).flatten(1)
            gram = products.T @ products
        else:
            gram = self._project(self._project(self.gram, fillers, roles).T, fillers, roles)
        totals = (fillers.T @ self.totals @ roles).flatten()
        gram = gram - totals.outer(totals) / self.n + _RIDGE * torch.eye(len(gram), dtype=gram.dtype)
        cross = self._project(self.cross.flatten(0, 1), fillers, roles)
        return torch.linalg.solve(gram, cross), cross

    def _project(self, by_pair: Float[Tensor, "pair k"], fillers: Tensor, roles: Tensor) -> Tensor:
        by_filler = roles.T @ by_pair.unflatten(0, self.shape)
        return (fillers.T @ by_filler.flatten(1)).reshape(-1, by_pair.shape[1])

    def _solution(self, fillers: Tensor, parameters: Parameters, roles: Tensor) -> Solution:
        fillers, whitener = fillers @ _whitener(fillers), _whitener(roles)
        weight = whitener @ self._weight(fillers, roles @ whitener)[0].unflatten(0, (fillers.shape[1], -1))
        bindings = torch.einsum("fp,rq,pqd->frd", fillers, roles, weight).flatten(0, 1)
        mean_counts = self.totals.flatten() / self.n
        # A vector may have fewer dimensions than there are pairs, so that W has no inverse. Unbinding is
        # then the best linear estimate of the pairs, with the fit's residual taken as noise.
        fitted = self.counts @ bindings.numpy() - (mean_counts @ bindings).numpy()
        inverse = torch.linalg.pinv(self.scatter, rtol=1e-10, hermitian=True)
        unbinder = torch.from_numpy(self.counts.T @ fitted) @ inverse
        return Solution(
            fillers, parameters, roles, weight, self.mean - mean_counts @ bindings,
            unbinder.unflatten(0, self.shape), (mean_counts - unbinder @ self.mean).reshape(self.shape),
        )  # fmt: skip


def _whitener(vectors: Float[Tensor, "symbol width"]) -> Float[Tensor, "width width"]:
    """A change of basis that makes the columns orthonormal, so that only their span matters to a fit."""
    gram, eye = vectors.T @ vectors, torch.eye(vectors.shape[1], dtype=vectors.dtype)
    factor = torch.linalg.cholesky_ex(gram + 1e-12 * gram.trace() * eye, upper=True).L
    return torch.linalg.solve_triangular(factor, eye, upper=True)
