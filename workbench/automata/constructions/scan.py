"""Any automaton in ⌈log₂ T⌉ layers, by a parallel prefix scan.

Each position holds the map of the states that a span of tokens ending there performs. Layer l fetches the
map from 2^l places back and composes the two, which doubles the span.
"""

from dataclasses import dataclass

import numpy as np

from workbench.automata.algebra.semigroup import Semigroup, TooLarge, transition_semigroup
from workbench.automata.automaton import Automaton
from workbench.automata.constructions.circuits import SHARPNESS, Positions, clear, n_bits, require_room
from workbench.models.affine import Affine, concat
from workbench.models.builder import Builder
from workbench.models.transformer import HookedTransformer


@dataclass(frozen=True)
class _Elements:
    """A map is a one-hot element of the semigroup, and a unit multiplies one pair."""

    automaton: Automaton
    semigroup: Semigroup

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.semigroup), len(self.semigroup) ** 2

    @property
    def bound(self) -> int:
        """No unit's input exceeds 1.5 times this."""
        return 2

    def of_tokens(self) -> np.ndarray:
        return np.eye(len(self.semigroup))[self.semigroup.of_token]

    def product(self, earlier: Affine, later: Affine) -> tuple[Affine, np.ndarray]:
        a, b = np.indices((len(self.semigroup),) * 2).reshape(2, -1)
        products = np.eye(len(self.semigroup))[self.semigroup.cayley_table()[a, b]]
        return (earlier[a] + later[b]) * 2 - 3, products

    def logits(self, span: Affine) -> Affine:
        return span @ np.eye(self.automaton.n_states)[self.semigroup.elements[:, self.automaton.start]]


@dataclass(frozen=True)
class _Tables:
    """A map is a number per state, and g(f(q)) is the sum of g(r) − g(r − 1) over all r ≤ f(q)."""

    automaton: Automaton

    @property
    def sizes(self) -> tuple[int, int]:
        return self.automaton.n_states, 2 * self.automaton.n_states**2

    @property
    def bound(self) -> int:
        """No unit's input exceeds 1.5 times this."""
        return 4 * self.automaton.n_states**2

    def of_tokens(self) -> np.ndarray:
        return self.automaton.moves.T

    def product(self, earlier: Affine, later: Affine) -> tuple[Affine, np.ndarray]:
        n = self.automaton.n_states
        q, r, bare = np.indices((n, n, 2)).reshape(3, -1)
        rises = later @ (np.eye(n) - np.eye(n, k=1))
        gates = (earlier[q] - r + 0.5) * (4 * n)
        return gates + rises[r] * (1 - bare), np.eye(n)[q] * (1 - 2 * bare)[:, None]

    def logits(self, span: Affine) -> Affine:
        states = np.arange(self.automaton.n_states)
        return span[self.automaton.start] * (2 * states) - states**2


def scan(automaton: Automaton, length: int, device: str) -> HookedTransformer:
    """Subspaces: `span` is the map of the tokens that a position has covered so far."""
    code, n_layers = _cheaper_code(automaton), max(1, n_bits(length))
    width, n_units = code.sizes
    what = f"the scan of {automaton.name} at length {length}"
    require_room(what, n_layers, 2 * width + n_layers, width, n_units + 4 * width, "float32")

    b = Builder(automaton.n_symbols, length)
    positions = Positions(b)
    span, fetched = b.store("span", b.token(code.of_tokens())), b.subspace("fetched", width)
    # The flags gate large units. Stored large, they keep that power when the stream is a little noisy.
    flags, size = np.arange(length)[:, None] < 2 ** np.arange(n_layers), 2 ** (n_bits(code.bound) // 2)
    complete = b.store("complete", b.position(flags * size)) * (1 / size)
    units, out = code.product(fetched, span)
    # The old span is subtracted as ReLU(span + c) − ReLU(c), which rounding in the gate does not disturb.
    units = concat(units, span + code.bound / 2, np.full(width, code.bound / 2))
    out = np.vstack([out, -np.eye(width), np.eye(width)])
    for layer in range(n_layers):
        b.write(fetched, positions.back(layer, 2**layer, span, complete[layer]))
        # A span that reaches the first token already is left alone: all its units are held shut.
        b.write(span, b.relu(layer, units - complete[layer] * (2 * code.bound), out))
        clear(b, layer, fetched)
    return b.build(code.logits(span) * SHARPNESS, device=device)


def _cheaper_code(automaton: Automaton) -> _Elements | _Tables:
    tables = _Tables(automaton)
    try:
        elements = _Elements(automaton, transition_semigroup(automaton, limit=2 * automaton.n_states))
    except TooLarge:
        return tables
    return elements if np.prod(elements.sizes) <= np.prod(tables.sizes) else tables
