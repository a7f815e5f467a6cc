"""A corridor of n cells in two layers, at any length.

Let z be the running sum of the moves, as if there were no walls. The n values of z that were seen most
recently are the corridor, so the state is at least s exactly when z − s was seen more recently than
z − s + n. Layer 0 computes z. In layer 1, head s − 1 finds the latest position that is z − s modulo n,
and the MLP asks which of the two it was. If neither was seen, no wall has mattered for that cell yet.
"""

import numpy as np
from jaxtyping import Int

from workbench.automata.automaton import Automaton
from workbench.automata.constructions.circuits import SHARPNESS, Positions, bits, n_bits, require_room, step
from workbench.errors import InputError
from workbench.models.affine import concat
from workbench.models.builder import Builder
from workbench.models.transformer import HookedTransformer

# Past these, the rounding of layer 0's thresholds in float32 could move a head of layer 1.
_FLOAT32_LENGTH, _FLOAT32_CELLS = 256, 64


def corridor(automaton: Automaton) -> tuple[Int[np.ndarray, " cell"], Int[np.ndarray, " symbol"]] | None:
    """The states from wall to wall and each token's move (−1, 0 or 1), if the automaton is a corridor."""
    moves, places = automaton.moves, np.arange(automaton.n_states)
    moving = moves[:, (moves != places[:, None]).any(0)]
    cells = np.setdiff1d(places, moving[:, :1]).tolist()[:1]
    while cells and len(cells) < len(places):
        cells.append(int(moving[cells[-1], 0]))
    if sorted(cells) != places.tolist():
        return None
    order = np.array(cells if cells[0] < cells[-1] else cells[::-1])
    options = np.stack([order[np.clip(places + move, 0, places[-1])] for move in (0, -1, 1)])
    fits = (moves[order].T[:, None] == options).all(-1)
    return (order, np.array([0, -1, 1])[fits.argmax(1)]) if fits.any(1).all() else None


def gridworld(automaton: Automaton, length: int, device: str) -> HookedTransformer:
    """Subspaces: `z` is the sum of the moves, and `at least` has a 1 for each cell left of the walker."""
    if (found := corridor(automaton)) is None:
        raise InputError(
            f"{automaton.name} is not a gridworld, in which each token moves one cell left or right, or stays"
        )
    cells, moves = found
    start = cells.tolist().index(automaton.start)
    cells, start = cells[max(0, start - length) : start + length + 1], min(start, length)
    n, width = len(cells), max(1, n_bits(len(cells)))
    dtype = "float32" if length <= _FLOAT32_LENGTH and n <= _FLOAT32_CELLS else "float64"
    what = f"the gridworld of {automaton.name} at length {length}"
    require_room(what, 2, 4 * n, n * (width + 1), max(4 * length, 2 * n), dtype)

    b = Builder(automaton.n_symbols, length)
    positions, s = Positions(b), np.arange(1, max(n, 2))
    mean = b.store("mean", b.attend(0, query=0, key=0, value=b.store("move", b.token(moves))))

    def features(z: np.ndarray) -> np.ndarray:
        return np.column_stack([z, z[:, None] % n == np.arange(n), z[:, None] + start >= s])

    known = positions.of_total(0, mean, -length, length, features)
    z, residue = b.store("z", known[0]), b.store("residue", known[1 : n + 1])
    unhindered = b.store("unhindered", known[n + 1 :])

    codes, seen = bits(np.arange(n), width), b.subspace("seen", len(s))
    for head, offset in enumerate(s):
        wanted = residue @ (2 * np.roll(codes, offset, axis=0) - 1)
        b.write(seen[head], positions.latest(1, wanted, residue @ codes, z))
    # With no match, a head returns some z strictly between its two, and `unhindered` decides.
    at_least = b.store("at least", step(b, 1, z - seen - s + 0.5 + unhindered * (n - 1), np.eye(len(s))))
    in_cell = (concat(1, at_least) - concat(at_least, 0))[:n]
    return b.build(in_cell @ np.eye(automaton.n_states)[cells] * SHARPNESS, dtype=dtype, device=device)
