"""The transition semigroup: every map of the states that some non-empty word performs."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from jaxtyping import Int

from workbench.automata.automaton import Automaton, as_tokens
from workbench.errors import InputError

MAX_ELEMENTS, MAX_CAYLEY_ELEMENTS = 200_000, 5_040
# Many states or many generators make each element dearer, and lower the limit.
_MAX_ENTRIES, _MAX_PRODUCTS, _MAX_PRODUCT_ENTRIES = 50_000_000, 10_000_000, 1_000_000_000
_CHUNK_ENTRIES = 1_000_000


class TooLarge(InputError):
    """The algebra of an automaton is past a stated limit."""


@dataclass(frozen=True, eq=False, repr=False)
class Semigroup:
    """Elements are numbered, and act on the right: the product of a and b is a, then b.

    No identity is adjoined.
    """

    elements: Int[np.ndarray, "element state"]
    """Where each element sends each state."""
    of_token: Int[np.ndarray, " symbol"]
    """The element that each token performs."""
    generators: tuple[int, ...]
    """Tokens that are enough to generate it."""
    by_generator: Int[np.ndarray, "element generator"]
    """Right multiplication by each of `generators`."""
    origins: tuple[tuple[int, int], ...]
    """Each element as an earlier one (-1 for none) times a generator."""

    def __len__(self) -> int:
        return len(self.elements)

    def __repr__(self) -> str:
        return f"Semigroup({len(self):,} elements on {self.elements.shape[1]} states)"

    def word(self, element: int) -> list[int]:
        """Tokens that perform an element."""
        tokens = []
        while element >= 0:
            element, generator = self.origins[element]
            tokens.append(self.generators[generator])
        return tokens[::-1]

    @cached_property
    def right(self) -> Int[np.ndarray, "element symbol"]:
        """Right multiplication by each token."""
        columns = np.empty((len(self.of_token), len(self)), dtype=np.int64)
        for token, element in enumerate(self.of_token):
            columns[token] = np.arange(len(self))
            for letter in self.word(element):
                columns[token] = self.by_generator[columns[token], self.generators.index(letter)]
        return columns.T

    def prefixes(self, tokens: Any) -> Int[np.ndarray, "*batch pos"]:
        """The element that each prefix performs."""
        tokens = as_tokens(tokens, len(self.of_token))
        elements = self.of_token[tokens]
        for place in range(1, tokens.shape[-1]):
            elements[..., place] = self.right[elements[..., place - 1], tokens[..., place]]
        return elements

    def cayley_table(self) -> Int[np.ndarray, "element element"]:
        """`table[a, b]` is a, then b."""
        if len(self) > MAX_CAYLEY_ELEMENTS:
            raise InputError(
                f"the semigroup has {len(self):,} elements; a Cayley table's limit is {MAX_CAYLEY_ELEMENTS:,}"
            )
        columns = np.empty((len(self), len(self)), dtype=np.int32)
        for element, (earlier, generator) in enumerate(self.origins):
            columns[element] = self.by_generator[columns[earlier] if earlier >= 0 else slice(None), generator]
        return columns.T

    @cached_property
    def idempotents(self) -> Int[np.ndarray, " idempotent"]:
        """The elements that equal their own square."""
        return np.flatnonzero([np.array_equal(element[element], element) for element in self.elements])


def transition_semigroup(automaton: Automaton, limit: int = MAX_ELEMENTS) -> Semigroup:
    """Enumerate the semigroup, or refuse once it has more than `limit` elements. Recent ones are cached."""
    return _enumerate(automaton.table, limit)


@lru_cache(maxsize=8)
def _enumerate(table: tuple[tuple[int, ...], ...], limit: int) -> Semigroup:
    return closure(np.array(table).T, limit)


def closure(maps: Int[np.ndarray, "symbol state"], limit: int = MAX_ELEMENTS) -> Semigroup:
    """The semigroup that some maps generate."""
    maps = np.ascontiguousarray(maps, dtype=np.min_scalar_type(maps.shape[1] - 1))
    search = _Search(maps, limit)
    for token, key in enumerate(row_keys(maps)):
        # With whole-group tokens, nearly all are products of the first few, and cost nothing.
        if key not in search.numbers:
            search.add_generator(token)
    return Semigroup(
        elements=search.rows(0, len(search.keys)),
        of_token=np.array([search.numbers[key] for key in row_keys(maps)]),
        generators=tuple(search.generators),
        by_generator=np.array(search.columns).T,
        origins=tuple(search.origins),
    )


def row_keys(rows: np.ndarray) -> list[bytes]:
    """Each row's bytes, for use in sets and dictionaries."""
    return list(np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}").ravel().tolist())


class _Search:
    """The closure of some maps under multiplication, grown one generator at a time."""

    def __init__(self, maps: Int[np.ndarray, "symbol state"], limit: int) -> None:
        self.maps, self.limit = maps, min(limit, _MAX_ENTRIES // maps.shape[1])
        self.generators: list[int] = []
        self.keys: list[bytes] = []
        self.numbers: dict[bytes, int] = {}
        self.origins: list[tuple[int, int]] = []
        self.columns: list[list[int]] = []

    def rows(self, start: int, stop: int) -> Int[np.ndarray, "element state"]:
        return np.frombuffer(b"".join(self.keys[start:stop]), self.maps.dtype).reshape(-1, self.maps.shape[1])

    def add_generator(self, token: int) -> None:
        n_states = self.maps.shape[1]
        self.generators.append(token)
        self.columns.append([])
        products = min(_MAX_PRODUCTS, _MAX_PRODUCT_ENTRIES // n_states)
        self.limit = min(self.limit, products // len(self.generators))
        self._add(self.maps[token].tobytes(), -1, len(self.generators) - 1)
        while any(len(column) < len(self.keys) for column in self.columns):
            stop = len(self.keys)
            for generator, column in enumerate(self.columns):
                start = len(column)
                rows = self.rows(start, min(stop, start + _CHUNK_ENTRIES // n_states))
                for earlier, key in enumerate(row_keys(self.maps[self.generators[generator]][rows]), start):
                    number = self.numbers.get(key)
                    column.append(self._add(key, earlier, generator) if number is None else number)

    def _add(self, key: bytes, earlier: int, generator: int) -> int:
        if len(self.keys) >= self.limit:
            raise TooLarge(
                f"the transition semigroup has more than {self.limit:,} elements, the limit at its size"
            )
        self.numbers[key] = len(self.keys)
        self.keys.append(key)
        self.origins.append((earlier, generator))
        return len(self.keys) - 1
