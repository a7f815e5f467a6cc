"""The automata of Liu et al. (2022), by name."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import combinations, permutations, product

import numpy as np

from workbench.automata.algebra.semigroup import transition_semigroup
from workbench.automata.automaton import MAX_STATES, Automaton, from_table, require_size
from workbench.errors import InputError

EXAMPLES = ("parity", "C5", "C2^3", "C2xS3", "grid9", "flipflop", "D8", "Q8", "S5", "S3-all", "A5", "dyck")
_BRACKETS = ("()", "[]", "{}", "<>")
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹]+")


def cyclic(n: int) -> Automaton:
    """Token a adds a, modulo n."""
    require_size(n, 2)
    return from_table([[q, (q + 1) % n] for q in range(n)], name=f"C{n}")


def gridworld(n: int) -> Automaton:
    """A corridor of n cells: token 0 moves left and 1 right, unless a wall is there."""
    require_size(n, 2)
    table = [[max(q - 1, 0), min(q + 1, n - 1)] for q in range(n)]
    return from_table(table, name=f"grid{n}", layout=[(q, 0) for q in range(n)])


def flip_flop(n: int) -> Automaton:
    """Token 0 keeps the state and token i sets it to i. State 0 has never been written."""
    require_size(n and n + 1, n + 1)
    table = [[q, *range(1, n + 1)] for q in range(n + 1)]
    name = "flipflop" if n == 2 else f"flipflop{n}"
    return from_table(table, name=name, probabilities=[0.5, *[0.5 / n] * n])


def dihedral(order: int) -> Automaton:
    """State n × direction + position on a ring: token 0 turns round, and 1 steps forward."""
    require_size(order, 2)
    if order % 2:
        raise InputError(f"dihedral groups go by their order, which is even: did you mean D{2 * order}?")
    n = order // 2
    table = [[n * (1 - d) + p, n * d + (p + 1 - 2 * d) % n] for d in range(2) for p in range(n)]
    angles = [2 * math.pi * (p + 0.5) / n for p in range(n)]
    rings = [(round(r * math.cos(a), 4), round(r * math.sin(a), 4)) for r in (1 + 6 / n, 1) for a in angles]
    return from_table(table, name=f"D{order}", layout=rings if 2 < n <= 16 else None)


def quaternion(order: int) -> Automaton:
    """The unit quaternions, multiplied on the right by 1, i, j or k."""
    if order != 8:
        raise InputError(f"the quaternion group is Q8, and there is no Q{order} in the catalogue")
    units = [[0, 1, 2, 3], [1, 4, 3, 6], [2, 7, 4, 1], [3, 2, 5, 4]]
    table = units + [[(q + 4) % 8 for q in row] for row in units]
    return from_table(table, states=[*"1ijk", "-1", "-i", "-j", "-k"], symbols="1ijk", name="Q8")


def symmetric(n: int) -> Automaton:
    """Permutations of n by lexicographic rank. The tokens keep, rotate, or swap the first two."""
    arrangements = _arrangements(n, fewest=2)
    return _permuting(f"S{n}", arrangements, [range(n), [*range(1, n), 0], [1, 0, *range(2, n)]])


def alternating(n: int) -> Automaton:
    """Even permutations of n by rank. The tokens keep, or cycle places 0, 1 and j."""
    even = [p for p in _arrangements(n, fewest=3) if sum(a > b for a, b in combinations(p, 2)) % 2 == 0]
    cycles = [[{0: 1, 1: j, j: 0}.get(i, i) for i in range(n)] for j in range(2, n)]
    return _permuting(f"A{n}", even, [range(n), *cycles])


def _arrangements(n: int, fewest: int) -> list[tuple[int, ...]]:
    if n < fewest:
        raise InputError(f"these permutations need at least {fewest} points, not {n}")
    require_size(math.factorial(min(n, 12)), 1)
    return list(permutations(range(n)))


def _permuting(name: str, states: list[tuple[int, ...]], tokens: list[Sequence[int]]) -> Automaton:
    rank = {state: number for number, state in enumerate(states)}
    table = [[rank[tuple(old[i] for i in token)] for token in tokens] for old in states]
    return from_table(table, states=["".join(map(str, state)) for state in states], name=name)


def dyck(depth: int, kinds: int) -> Automaton:
    """The stack of open brackets. Illegal moves lead to a sink, and tasks never draw them."""
    if depth < 1 or not 1 <= kinds <= len(_BRACKETS):
        raise InputError(f"dyck needs a depth of 1 or more, and 1 to {len(_BRACKETS)} kinds of bracket")
    require_size(depth + 1 if kinds == 1 else (kinds ** min(depth + 1, 20) - 1) // (kinds - 1), 2 * kinds)
    openers, closers = zip(*_BRACKETS[:kinds], strict=True)
    stacks = ["".join(stack) for size in range(depth + 1) for stack in product(openers, repeat=size)]
    number = {stack: q for q, stack in enumerate(stacks)}
    table = [
        [number.get(stack + opener) for opener in openers]
        + [number[stack[:-1]] if stack.endswith(opener) else None for opener in openers]
        for stack in stacks
    ]
    return from_table(
        table,
        states=[stack or "empty" for stack in stacks],
        symbols=openers + closers,
        outputs=[stack[-1:] or "empty" for stack in stacks],
        accepting=[0],
        legal_only=True,
        name="dyck" if (depth, kinds) == (4, 2) else f"dyck{depth}-{kinds}",
    )


def direct_product(first: Automaton, second: Automaton) -> Automaton:
    """A state is a pair of states, and a token a pair of tokens."""
    if first.legal_only or second.legal_only:
        raise InputError("dyck cannot be a factor of a product, since its tokens depend on its state")
    require_size(first.n_states * second.n_states, first.n_symbols * second.n_symbols)
    table = first.moves[:, None, :, None] * second.n_states + second.moves[None, :, None, :]
    a, b = (np.array(f.probabilities or [1 / f.n_symbols] * f.n_symbols) for f in (first, second))
    return from_table(
        table.reshape(first.n_states * second.n_states, -1),
        states=[",".join(pair) for pair in product(first.states, second.states)],
        symbols=[",".join(pair) for pair in product(first.symbols, second.symbols)],
        probabilities=np.outer(a, b).ravel().tolist()
        if first.probabilities or second.probabilities
        else None,
    )


def whole_group(group: Automaton) -> Automaton:
    """A group's automaton with a token per element: token g leads from the start to state g."""
    if any(len(set(column)) < group.n_states for column in zip(*group.table, strict=True)):
        raise InputError(f"{group.name} is not a group, so it has no whole-group tokens")
    require_size(group.n_states, group.n_states)
    elements = transition_semigroup(group).elements
    table = elements[elements[:, group.start].argsort()].T
    return from_table(table, states=group.states, symbols=group.states, name=f"{group.name}-all")


# Each family's spellings, with the sizes that a bare name stands for.
_FAMILIES: dict[str, tuple[Callable[..., Automaton], tuple[int, ...]]] = {
    "parity": (lambda: cyclic(2).replace(name="parity"), ()),
    r"(?:cyclic|[cz](?=-?\d))(?:-?(\d+))?": (cyclic, (3,)),
    r"grid(?:-?world)?(?:-?(\d+))?": (gridworld, (9,)),
    r"flip-?flop(?:-?(\d+))?": (flip_flop, (2,)),
    r"(?:dihedral|d(?=-?\d))(?:-?(\d+))?": (dihedral, (8,)),
    r"(?:quaternions?|q(?=-?\d))(?:-?(\d+))?": (quaternion, (8,)),
    r"(?:symmetric|s(?=-?\d))(?:-?(\d+))?": (symmetric, (5,)),
    r"(?:alternating|a(?=-?\d))(?:-?(\d+))?": (alternating, (5,)),
    r"dyck(?:-?(\d+)(?:-(\d+))?)?": (dyck, (4, 2)),
}


def by_name(name: str) -> Automaton | None:
    """The catalogue's automaton of that name, in any letter case, or None."""
    spelling = unicodedata.normalize("NFKC", _SUPERSCRIPTS.sub(r"^\g<0>", name)).lower().strip()
    if len(spelling) > 200:
        return None
    spelling = re.sub(r"[\s_,:]+", "-", re.sub(r"\s*[x×*]\s*", "x", spelling))
    factors, names = [], []
    for part in spelling.removesuffix("-all").split("x"):
        power = re.fullmatch(r"(.+?)(?:\^([1-9]\d*))?", part)
        if power is None or (factor := _member(power[1])) is None:
            return None
        factors += [factor] * min(int(power[2] or 1), MAX_STATES)
        names.append(factor.name + (f"^{power[2]}" if power[2] else ""))
    automaton = reduce(direct_product, factors).replace(name="x".join(names))
    return whole_group(automaton) if spelling.endswith("-all") else automaton


def _member(spelling: str) -> Automaton | None:
    for pattern, (make, defaults) in _FAMILIES.items():
        if match := re.fullmatch(pattern, spelling):
            sizes = zip(match.groups(), defaults, strict=True)
            return make(*(default if given is None else int(given) for given, default in sizes))
    return None
