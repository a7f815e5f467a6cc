"""Short conjunctions of conditions that pick out the marked rows of a table."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from workbench.failures.features import ABSENT, Feature

Facts = Float[np.ndarray, "answer feature"]
Rows = Bool[np.ndarray, " answer"]
_MOST_CUTS, _MOST_CONDITIONS, _BEAM, _FEWEST_COVERED = 64, 4, 6, 4
_THRIFT = 0.95


class Condition(NamedTuple):
    column: int
    relation: Literal["=", "≤", "≥"]
    value: float

    def holds(self, facts: Facts) -> Rows:
        x, value = facts[:, self.column], np.float32(self.value)
        return {"=": x == value, "≥": x >= value, "≤": (x <= value) & (x != ABSENT)}[self.relation]


Conjunction = tuple[Condition, ...]


def all_hold(conditions: Conjunction, facts: Facts) -> Rows:
    return np.all([condition.holds(facts) for condition in conditions], 0)


@dataclass(frozen=True, eq=False)
class Candidates:
    """Every condition worth trying, and for each whether it holds of each row, eight rows a byte."""

    conditions: list[Condition]
    marked: np.ndarray
    unmarked: np.ndarray

    @classmethod
    def of(cls, features: list[Feature], facts: Facts, marked: Rows) -> Self:
        facts, found = (
            np.asfortranarray(np.concatenate([facts[marked], facts[~marked]])),
            dict[tuple[bytes, bytes], Condition](),
        )
        n = int(marked.sum())
        for column, feature in enumerate(features):
            for condition in _conditions(column, feature, facts[:n, column]):
                if not (holds := condition.holds(facts)).all():
                    # Of conditions that pick the same rows, the first is the plainest.
                    found.setdefault(
                        (np.packbits(holds[:n]).tobytes(), np.packbits(holds[n:]).tobytes()), condition
                    )
        sides = (np.array([np.frombuffer(rows[side], np.uint8) for rows in found]) for side in (0, 1))
        return cls(list(found.values()), *sides)

    def best(self, wanted: Rows, weight: float) -> Conjunction:
        """By beam search on the F½ score for the `wanted` marked rows. An unmarked one counts `weight`."""
        if not self.conditions or wanted.sum() < _FEWEST_COVERED:
            return ()
        beam: list[tuple[Any, ...]] = [
            ((), np.packbits(wanted), np.full(self.unmarked.shape[1], 255, np.uint8))
        ]
        best, highest = tuple[int, ...](), 0.0
        # Each further condition must earn this factor: more, where a few rows could meet it by chance.
        thrift = _THRIFT * (1 - wanted.sum() ** -0.5)
        for depth in range(_MOST_CONDITIONS):
            hits, misses = (
                np.stack([_count(table & node[side]) for node in beam])
                for side, table in ((1, self.marked), (2, self.unmarked))
            )
            scores = hits / (0.8 * (hits + weight * misses) + 0.2 * wanted.sum()) * (hits >= _FEWEST_COVERED)
            # Conjunctions that cover as many rows of each kind are taken to be the same.
            order = np.argsort(-scores, None, kind="stable")[: 64 * _BEAM]
            distinct = np.unique(
                np.stack([hits.flat[order], misses.flat[order]], 1), axis=0, return_index=True
            )
            chosen = [divmod(int(at), len(self.conditions)) for at in order[np.sort(distinct[1])[:_BEAM]]]
            beam = [
                ((*beam[node][0], at), beam[node][1] & self.marked[at], beam[node][2] & self.unmarked[at])
                for node, at in chosen
            ]
            if scores.max() * thrift**depth > highest:
                best, highest = beam[0][0], scores.max() * thrift**depth
        return tuple(sorted(self.conditions[at] for at in best))


def _count(bits: np.ndarray) -> np.ndarray:
    return np.bitwise_count(bits).sum(1, dtype=np.int64)


def _conditions(column: int, feature: Feature, marked: np.ndarray) -> list[Condition]:
    values, counts = np.unique(marked[marked != ABSENT], return_counts=True)
    is_whole = feature.kind != "share" and (values % 1 == 0).all()
    common = values[np.argsort(-counts, kind="stable")[:_MOST_CUTS]].tolist() if is_whole else []
    conditions = [Condition(column, "=", value) for value in common]
    if feature.kind in ("exact", "token", "class", "flag") or not len(values):
        return conditions
    cuts = np.quantile(np.repeat(values, counts), np.linspace(0, 1, _MOST_CUTS // 2), method="nearest")
    # A cut is printed as it is used.
    cuts = np.unique([float(f"{cut:.2g}") for cut in cuts] if not is_whole else cuts).tolist()
    return conditions + [Condition(column, relation, cut) for relation in ("≤", "≥") for cut in cuts]
