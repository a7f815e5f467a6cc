"""Sequences of symbols as numbers, however they were given."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from probes.hooks.feed import as_mask
from probes.hooks.running import IGNORE

ABSENT = -1
MAX_PREFIX_CELLS = 2**26
Symbols = Tensor | np.ndarray | Sequence[Sequence[Hashable]]


@dataclass(frozen=True)
class Numbered:
    """Fillers or roles on the CPU. Each id indexes `names`, and is -1 where there is nothing."""

    ids: Int[Tensor, "batch pos"]
    names: tuple[Any, ...]

    @property
    def present(self) -> Bool[Tensor, "batch pos"]:
        return self.ids != ABSENT

    def __getitem__(self, rows: Tensor) -> "Numbered":
        return Numbered(self.ids[rows], self.names)

    def only(self, kept: Bool[Tensor, "batch pos"]) -> "Numbered":
        return Numbered(self.ids.where(kept, ABSENT), self.names)

    def lists(self) -> list[list[Any]]:
        return [[self.names[number] for number in row if number != ABSENT] for row in self.ids.tolist()]

    def used_names(self) -> tuple[Any, ...]:
        return tuple(
            self.names[number] for number in self.ids[self.present].bincount().nonzero()[:, 0].tolist()
        )

    def renumbered(self, known: Sequence[Any], what: str) -> "Numbered":
        """The same symbols as indices into `known`, which are those that a fit has seen."""
        numbers = {name: number for number, name in enumerate(known)}
        for name in self.used_names():
            if name not in numbers:
                raise unseen(what, name, known)
        # The extra entry at the end is where -1 lands.
        table = torch.tensor([numbers.get(name, ABSENT) for name in self.names] + [ABSENT])
        return Numbered(table[self.ids], tuple(known))


def unseen(what: str, name: Any, known: Sequence[Any]) -> ValueError:
    listed = ", ".join(map(repr, known[:8])) + (", ..." if len(known) > 8 else "")
    return ValueError(f"the {what} {name!r} was not seen in fitting; the {len(known)} known are {listed}")


def numbered(symbols: Symbols, what: str, mask: Tensor | None = None) -> Numbered:
    """Number a `[batch, pos]` array of integers, in which -100 is padding, or lists of any symbols."""
    if len(symbols) == 0:
        raise ValueError(f"there are no sequences of {what}s")
    if isinstance(symbols, np.ndarray) and symbols.dtype.kind in "OUS":
        symbols = symbols.tolist()
    if isinstance(symbols, Tensor | np.ndarray):
        values = torch.as_tensor(symbols).cpu()
        if values.ndim != 2 or values.is_floating_point():
            found = f"{values.dtype} {list(values.shape)}"
            raise ValueError(f"{what}s must be integers of shape [batch, pos], not {found}")
        names, ids = values.long().unique(return_inverse=True)
        result = Numbered(ids.where(values.long() != IGNORE, ABSENT), tuple(names.tolist()))
    else:
        result = _from_lists(symbols, what)
    if mask is None:
        return result
    mask = as_mask(mask).cpu()
    if mask.shape != result.ids.shape:
        raise ValueError(f"the mask has shape {list(mask.shape)}, and the {what}s {list(result.ids.shape)}")
    return result.only(mask)


def _from_lists(sequences: Any, what: str) -> Numbered:
    if isinstance(sequences, str) or not all(isinstance(row, Iterable) for row in sequences):
        raise ValueError(f"{what}s must be a list of sequences; wrap a single sequence in a list")
    # A tensor's elements hash by identity, which would make every one of them a symbol of its own.
    rows = [row.tolist() if isinstance(row, Tensor | np.ndarray) else list(row) for row in sequences]
    try:
        names = list(dict.fromkeys(name for row in rows for name in row))
    except TypeError as error:
        raise ValueError(f"a {what} must be hashable, such as a number, string or tuple: {error}") from None
    if not names:
        raise ValueError(f"the sequences of {what}s are all empty")
    if {type(name) for name in names} in ({int}, {str}):
        names.sort()
    numbers = {name: number for number, name in enumerate(names)}
    ids = [torch.tensor([numbers[name] for name in row], dtype=torch.long) for row in rows]
    return Numbered(nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=ABSENT), tuple(names))


def prefixes(symbols: Numbered, ends: Bool[Tensor, "batch pos"]) -> Numbered:
    """A row for each true place in `ends`, in reading order, with the symbols up to and including it."""
    sequence, last = ends.nonzero(as_tuple=True)
    if len(last) * ends.shape[1] > MAX_PREFIX_CELLS:
        sizes = f"{len(last):,} prefixes × {ends.shape[1]:,} positions"
        raise ValueError(f"{sizes} is more than the limit of {MAX_PREFIX_CELLS:,}: use fewer sequences")
    return symbols[sequence].only(torch.arange(ends.shape[1]) <= last[:, None])
