"""Fit role schemes to vectors on some sequences, and score them on the others."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from probes.linear.padding import origin_of
from probes.tensor_product.comparison import SchemeComparison
from probes.tensor_product.representation import TensorProduct
from probes.tensor_product.schemes import SCHEMES, Roles, given_roles, scheme_for
from probes.tensor_product.sequences import Numbered, Symbols, numbered, prefixes
from probes.tensor_product.solver import Problem

ROLE_SCHEMES = tuple(SCHEMES)
"""The names of the built-in role schemes."""
Substitute = Callable[[Tensor, Int[Tensor, " held_out"]], Tensor]


def fit_tensor_product(
    vectors: Tensor,
    fillers: Symbols,
    roles: Roles,
    *,
    mask: Tensor | None = None,
    substitute: Substitute | None = None,
    held_out: float | Tensor = 0.2,
    d_filler: int = 20,
    d_role: int = 20,
    seed: int = 0,
) -> TensorProduct:
    """Explain vectors as an affine map of Σ filler ⊗ role.

    `vectors` is `[batch, d]`, one for each sequence, or `[batch, pos, d]`, one for each prefix. `fillers`
    is `[batch, pos]` integers, padded where `mask` is False, or a list of sequences of any symbols.
    `roles` is the name of a scheme, a function from one sequence to its roles, or the roles themselves.

    `held_out` is a share of the distinct sequences, or a boolean per sequence. `substitute(fitted, rows)`
    gets the fitted vectors of the held-out `rows`, runs the model on them and says which came out right.
    Prefixes are split with their sequence, so a short one can occur on both sides.
    The widths are upper limits. Multiplied roles are `d_role × d_role` matrices.
    """
    data = _Data(vectors, fillers, mask)
    return next(data.fits({None: roles}, substitute, held_out, d_filler, [d_role], seed))


def compare_role_schemes(
    vectors: Tensor,
    fillers: Symbols,
    schemes: Iterable[Roles] | Mapping[str, Roles] = ROLE_SCHEMES,
    *,
    mask: Tensor | None = None,
    substitute: Substitute | None = None,
    held_out: float | Tensor = 0.2,
    d_filler: int = 20,
    d_role: int | Sequence[int] = 20,
    seed: int = 0,
) -> SchemeComparison:
    """Fit several schemes on one split, and pick the simplest that fits. See `fit_tensor_product`.

    A mapping gives your own schemes their names. With several `d_role`s, each scheme is fitted at each.
    """
    if isinstance(schemes, Mapping):
        named = dict(schemes)
    else:
        listed = [schemes] if isinstance(schemes, str) else list(schemes)
        named = {scheme_for(roles).name: roles for roles in listed}
        if len(named) < len(listed):
            raise ValueError("two schemes have one name; pass a dict from names to schemes")
    widths = sorted(d_role) if isinstance(d_role, Iterable) else [d_role]
    if not named or not widths:
        raise ValueError("there is nothing to compare: give at least one scheme and one d_role")
    data = _Data(vectors, fillers, mask)
    return SchemeComparison.of(list(data.fits(named, substitute, held_out, d_filler, widths, seed)))


class _Data:
    """Vectors as rows, each with the sequence or prefix that it stands for."""

    def __init__(self, vectors: Tensor, fillers: Symbols, mask: Tensor | None) -> None:
        if mask is None and isinstance(fillers, Tensor | np.ndarray) and (origin := origin_of(vectors)):
            mask = origin.mask if origin.mask is not None and origin.mask.shape == fillers.shape else None
        vectors = torch.as_tensor(vectors).detach()
        self.sequences = numbered(fillers, "filler", mask)
        present = self.sequences.present
        if vectors.ndim not in (2, 3):
            raise ValueError(f"vectors must be [batch, d] or [batch, pos, d], not {list(vectors.shape)}")
        if vectors.shape[:-1] != present.shape[: vectors.ndim - 1]:
            raise ValueError(
                f"the vectors do not line up with the sequences: their shape is {list(vectors.shape)}, "
                f"for {len(present)} sequences of up to {present.shape[1]} items"
            )
        self.every_state = vectors.ndim == 3
        self.like = vectors.new_empty(0) if vectors.is_floating_point() else vectors.new_empty(0).float()
        self.vectors = (vectors.cpu()[present] if self.every_state else vectors.cpu()).double()
        if not self.vectors.isfinite().all():
            raise ValueError("the vectors hold NaN or infinite values")
        self.owner = present.nonzero()[:, 0] if self.every_state else torch.arange(len(present))
        self.fillers = self._rows(self.sequences)

    def _rows(self, symbols: Numbered) -> Numbered:
        return prefixes(symbols, self.sequences.present) if self.every_state else symbols

    def fits(
        self,
        named: Mapping[str, Roles] | Mapping[None, Roles],
        substitute: Substitute | None,
        held_out: float | Tensor,
        d_filler: int,
        widths: Sequence[int],
        seed: int,
    ) -> Iterator[TensorProduct]:
        if not all(isinstance(width, int | np.integer) and width > 0 for width in (d_filler, *widths)):
            raise ValueError("d_filler and d_role must be whole numbers, 1 or more")
        schemes, given = [], []
        for name, roles in named.items():
            schemes.append(scheme_for(roles, name))
            known = isinstance(roles, str) or callable(roles)
            given.append(None if known else given_roles(roles, self.sequences))  # type: ignore[arg-type]
        assigned = [s.roles(self.fillers, g and self._rows(g)) for s, g in zip(schemes, given, strict=True)]
        if isinstance(held_out, int | float):
            scored = self._random_split(held_out, [g for g in given if g], assigned, seed)
        else:
            scored = torch.as_tensor(held_out).cpu()
            if scored.dtype != torch.bool or scored.shape != (len(self.sequences.ids),):
                raise ValueError("held_out must be a share, or one boolean for each sequence")
        if scored.all() or not scored.any():
            raise ValueError("there are too few sequences to fit on some and score on others")
        for scheme, roles_given, roles_assigned in zip(schemes, given, assigned, strict=True):
            problem = self._problem(roles_assigned, ~scored[self.owner])
            options = [scheme.vectors(problem.roles.names, width) for width in widths]
            for role_vectors in {option.width: option for option in options}.values():
                solution = problem.solve(d_filler, role_vectors, seed)
                parts = (solution.filler_vectors, solution.weight, solution.bias)
                size = sum(x.numel() for x in (*parts, *solution.role_parameters.values()))
                fit = TensorProduct(
                    scheme.name, torch.nan, None, size, role_vectors.width,
                    problem.fillers.names, problem.roles.names, scheme, solution, self.like,
                )  # fmt: skip
                yield self._scored(fit, roles_given, scored.nonzero()[:, 0], problem.mean, substitute)

    def _random_split(
        self, share: float, given: list[Numbered], assigned: list[Numbered], seed: int
    ) -> Bool[Tensor, " batch"]:
        """Copies of a sequence stay together. One with a filler or role that the fit lacks is fitted."""
        if not 0 < share < 1:
            raise ValueError(f"held_out must lie between 0 and 1, not {share}")
        identity = torch.cat([symbols.ids for symbols in (self.sequences, *given)], 1).numpy()
        group = torch.from_numpy(np.unique(identity, axis=0, return_inverse=True)[1].reshape(-1))
        order = torch.randperm(int(group.max()) + 1, generator=torch.Generator().manual_seed(seed))
        held = order < round(share * len(order))
        for roles in assigned:
            for symbols in (self.fillers.only(roles.present), roles):
                seen = torch.isin(symbols.ids, symbols.ids[~held[group[self.owner]]].unique())
                held[group[self.owner[(symbols.present & ~seen).any(1)]]] = False
        return held[group]

    def _problem(self, roles: Numbered, fitted: Bool[Tensor, " row"]) -> Problem:
        vectors, fillers, roles = (
            self.vectors[fitted],
            self.fillers.only(roles.present)[fitted],
            roles[fitted],
        )
        if not roles.present.any():
            raise ValueError("no filler has a role, so there is nothing to fit")
        if (vectors == vectors[0]).all():
            raise ValueError("the vectors are all the same, so there is nothing to explain")
        fillers = fillers.renumbered(fillers.used_names(), "filler")
        return Problem(vectors, fillers, roles.renumbered(roles.used_names(), "role"))

    def _scored(
        self,
        fit: TensorProduct,
        given: Numbered | None,
        rows: Tensor,
        mean: Tensor,
        substitute: Substitute | None,
    ) -> TensorProduct:
        sequences, actual = self.sequences[rows], self.vectors[torch.isin(self.owner, rows)]
        fitted = (fit._encode_prefixes if self.every_state else fit._encode)(sequences, given and given[rows])
        residual = actual - (fitted[sequences.present] if self.every_state else fitted)
        fit = replace(fit, error=float(residual.square().sum() / (actual - mean).square().sum()))
        if substitute is None:
            return fit
        with torch.no_grad():
            right = torch.as_tensor(substitute(fitted.to(self.like), rows)).cpu().double()
        if not right.numel() or not ((right >= 0) & (right <= 1)).all():
            raise ValueError(
                "substitute must say which answers were right, as booleans or shares from 0 to 1"
            )
        return replace(fit, substitution_accuracy=float(right.mean()))
