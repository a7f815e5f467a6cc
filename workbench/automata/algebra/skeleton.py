"""The skeleton of the holonomy decomposition: the sets of states that words can lead to, and their tiles."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from workbench.automata.algebra.groups import Group, Permutation
from workbench.automata.algebra.semigroup import TooLarge, row_keys

MAX_SETS, _MAX_ENTRIES, _MAX_COMPARISONS = 20_000, 200_000_000, 300_000_000


@dataclass(eq=False)
class Family:
    """Sets that words carry onto one another. Their tiles are numbered alike."""

    tiles: dict[int, Int[np.ndarray, " tile"]]
    """Each member's maximal proper subsets in the skeleton."""
    shuffles: dict[tuple[int, int], Permutation] = field(default_factory=dict)
    """How a token that carries one member onto another permutes the tiles."""
    height: int = 0

    def holonomy_group(self) -> Group:
        n_tiles = len(next(iter(self.tiles.values())))
        return Group.generated_by(np.array([np.arange(n_tiles), *self.shuffles.values()]))


class Skeleton:
    """The images of a set of states under all words, and the single states, which take the first numbers.

    A set's height exceeds that of its tiles, and of any image from which no word leads back to it.
    """

    def __init__(self, moves: Int[np.ndarray, "state symbol"], top: Bool[np.ndarray, " state"]) -> None:
        self.members, self.images, self.top = _orbit(moves, top)
        self.sizes = self.members.sum(1)
        self._packed, self._comparisons = np.packbits(self.members, axis=1), 0
        self.heights = np.zeros(len(self.members), dtype=np.int64)
        sources = np.arange(len(self.images)).repeat(self.images.shape[1])
        component = strong_components(sources, self.images.ravel(), len(self.images))
        self.family: dict[int, Family] = {}
        self.families: list[Family] = []
        for number in np.flatnonzero(self.sizes > 1).tolist():
            if number not in self.family:
                self.families.append(self._family_of(number, component))
                self.family |= dict.fromkeys(self.families[-1].tiles, self.families[-1])
        self._measure_heights()

    def tile_around(self, inner: int, outer: int) -> int:
        """The number of a tile of `outer` that contains `inner`; the lowest one, which skips most levels."""
        tiles = self.family[outer].tiles[outer]
        around = np.flatnonzero(self.members[tiles][:, self.members[inner]].all(1))
        return int(around[self.heights[tiles[around]].argmin()])

    def _family_of(self, first: int, component: np.ndarray) -> Family:
        family, queue = Family({first: self._tiles_of(first)}), [first]
        dtype = np.min_scalar_type(len(family.tiles[first]) - 1)
        for member in queue:
            for token in np.flatnonzero(component[self.images[member]] == component[first]).tolist():
                image, moved = int(self.images[member, token]), self.images[family.tiles[member], token]
                if image not in family.tiles:
                    family.tiles[image] = moved
                    queue.append(image)
                order = family.tiles[image].argsort()
                places = order[np.searchsorted(family.tiles[image], moved, sorter=order)]
                family.shuffles[member, token] = places.astype(dtype)
        return family

    def _tiles_of(self, outer: int) -> Int[np.ndarray, " tile"]:
        inside = self._subsets(np.flatnonzero(self.sizes < self.sizes[outer]), outer)
        inside, tiles = inside[np.argsort(-self.sizes[inside], kind="stable")], []
        while len(inside) and self.sizes[inside[0]] > 1:
            tiles.append(inside[0])
            inside = inside[~np.isin(inside, self._subsets(inside, int(inside[0])))]
        return np.sort(np.array([*tiles, *inside]))

    def _subsets(self, candidates: Int[np.ndarray, " candidate"], outer: int) -> Int[np.ndarray, " subset"]:
        self._comparisons += len(candidates) * (4 + self._packed.shape[1] // 4)
        if self._comparisons > _MAX_COMPARISONS:
            raise TooLarge(
                f"the {len(self.sizes):,} sets of states that words lead to are too many to compare"
            )
        return np.asarray(candidates[~(self._packed[candidates] & ~self._packed[outer]).any(1)])

    def _measure_heights(self) -> None:
        below = {}
        for family in self.families:
            members = list(family.tiles)
            images = np.setdiff1d(self.images[members], members)
            below[family] = np.concatenate([images, family.tiles[members[0]]])
        # Among sets of one size, an image may be numbered before or after its source: repeat until settled.
        ordered = sorted(
            self.families, key=lambda family: (self.sizes[min(family.tiles)], -min(family.tiles))
        )
        settled = False
        while not settled:
            settled = True
            for family in ordered:
                if (height := 1 + int(self.heights[below[family]].max())) != family.height:
                    self.heights[list(family.tiles)] = family.height = height
                    settled = False


def strong_components(sources: np.ndarray, targets: np.ndarray, n_nodes: int) -> Int[np.ndarray, " node"]:
    """A label per node of a directed graph, shared by the nodes that can reach one another."""
    graph = coo_array((np.ones(len(sources)), (sources, targets)), shape=(n_nodes, n_nodes))
    return np.asarray(connected_components(graph, connection="strong")[1])


def _orbit(
    moves: Int[np.ndarray, "state symbol"], top: Bool[np.ndarray, " state"]
) -> tuple[Bool[np.ndarray, "set state"], Int[np.ndarray, "set symbol"], int]:
    n_states, n_symbols = moves.shape
    limit = min(MAX_SETS, _MAX_ENTRIES // moves.size)
    numbers = {key: state for state, key in enumerate(row_keys(np.eye(n_states, dtype=bool)))}
    top_number = numbers.setdefault(top.tobytes(), n_states)
    keys, images = list(numbers), moves.tolist()
    while len(images) < len(keys):
        if len(keys) - n_states > limit:
            raise TooLarge(f"words lead to more than {limit:,} sets of states, the limit for a cascade")
        moved = np.zeros((n_symbols, n_states), dtype=bool)
        moved[np.arange(n_symbols), moves[np.frombuffer(keys[len(images)], bool)]] = True
        for key in (row := row_keys(moved)):
            if numbers.setdefault(key, len(keys)) == len(keys):
                keys.append(key)
        images.append([numbers[key] for key in row])
    return np.frombuffer(b"".join(keys), bool).reshape(-1, n_states), np.array(images), top_number
