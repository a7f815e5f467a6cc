import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from sympy.combinatorics import Permutation, PermutationGroup

from workbench.automata import analyse, cascade, from_table, load
from workbench.automata.algebra.groups import Group
from workbench.automata.algebra.quotients import abelian_classes, quotient
from workbench.automata.algebra.semigroup import transition_semigroup
from workbench.errors import InputError


def random_automaton(seed, most_states):
    """About half of the tokens permute, since uniform tables rarely hold a group."""
    rng = np.random.default_rng(seed)
    n = int(rng.integers(2, most_states + 1))
    tokens = [rng.permutation(n) if rng.random() < 0.5 else rng.integers(n, size=n) for _ in range(3)]
    return from_table(np.array(tokens[: rng.integers(1, 4)]).T, start=int(rng.integers(n)))


def all_maps(n):
    return from_table(np.array([[*range(1, n), 0], [1, 0, *range(2, n)], [0, 0, *range(2, n)]]).T)


def then(a, b):
    return tuple(b[q] for q in a)


def naive_semigroup(automaton):
    tokens = set(zip(*automaton.table, strict=True))
    found, new = set(), tokens
    while new:
        found |= new
        new = {then(a, b) for a in new for b in tokens} - found
    return found


@pytest.mark.parametrize("seed", range(40))
def test_the_algebra_matches_its_definitions(seed):
    automaton = random_automaton(seed, 4)
    algebra, elements = analyse(automaton), naive_semigroup(automaton)
    idempotents = [e for e in elements if then(e, e) == e]
    local = [(e, {then(then(e, s), e) for s in elements}) for e in idempotents]
    orders = {sum(any(then(a, b) == e for b in monoid) for a in monoid) for e, monoid in local}
    assert set(map(tuple, algebra.semigroup.elements.tolist())) == elements
    assert len(algebra.semigroup.idempotents) == len(idempotents)
    assert algebra.subgroup_orders == sorted(orders)
    assert algebra.is_group == (max(orders) == len(elements))
    assert algebra.commutative == all(then(a, b) == then(b, a) for a, b in product(elements, repeat=2))


@pytest.mark.parametrize("name", ["S3-all", "grid4", "flipflop"])
def test_products_words_and_prefixes(name):
    automaton = load(name)
    semigroup = transition_semigroup(automaton)
    maps = semigroup.elements
    for (a, b), c in np.ndenumerate(semigroup.cayley_table()):
        assert then(maps[a], maps[b]) == tuple(maps[c])
    assert all(semigroup.prefixes(semigroup.word(e))[-1] == e for e in range(len(semigroup)))
    tokens = np.random.default_rng(0).integers(automaton.n_symbols, size=(4, 20))
    assert (maps[semigroup.prefixes(tokens), automaton.start] == automaton.run(tokens)).all()


def test_the_cayley_table_is_named_by_words():
    assert analyse(load("C3")).cayley_table().loc["1"].to_dict() == {"0": "1", "1": "11", "11": "0"}


def test_all_maps_of_six_states():
    algebra = analyse(all_maps(6))
    assert len(algebra.semigroup) == 6**6
    assert len(algebra.semigroup.idempotents) == sum(math.comb(6, k) * k ** (6 - k) for k in range(1, 7))
    assert [group.name for group in algebra.subgroups] == ["trivial", "C2", "S3", "S4", "S5", "S6"]
    assert not algebra.solvable


def test_a_semigroup_past_the_limit_is_refused():
    with pytest.raises(InputError, match="more than 200,000 elements"):
        analyse(all_maps(12))


@pytest.mark.parametrize("seed", range(25))
def test_groups_agree_with_sympy(seed):
    rng = np.random.default_rng(seed)
    cut = rng.integers(2, 5)
    generators = [[*rng.permutation(cut), *(cut + rng.permutation(7 - cut))] for _ in range(2)]
    ours, theirs = Group.generated_by(np.array(generators)), PermutationGroup(*map(Permutation, generators))
    assert [group.order for group in ours.series] == [group.order() for group in theirs.derived_series()]
    factor = ours.abelianisation
    assert math.prod(factor.moduli) == math.prod(theirs.abelian_invariants())
    for a, b in ours.elements[rng.integers(ours.order, size=(10, 2))] if factor.moduli else ():
        total = np.add(factor.coordinates(a), factor.coordinates(b)) % factor.moduli
        assert factor.coordinates(b[a]) == tuple(total)


@pytest.mark.parametrize(
    "name", ["C6", "C4xC2", "S3", "D8", "D10", "D24", "Q8", "A4", "S4", "A5", "S5", "S6"]
)
def test_groups_are_named(name):
    assert analyse(load(name)).subgroups[-1].name == name.replace("x", " × ")


@pytest.mark.parametrize("name", ["C2xA5", "C2xA4", "C2xD8", "C2xQ8"])
def test_lookalikes_are_not_misnamed(name):
    assert analyse(load(name)).subgroups[-1].name.startswith("a group of order")


@pytest.mark.parametrize(
    ("name", "size"), {"C6": 1, "D8": 2, "Q8": 2, "S3": 3, "A4": 4, "S4": 12, "A5": 60}.items()
)
def test_abelian_classes_are_cosets_of_the_commutator_subgroup(name, size):
    classes = abelian_classes(load(name))
    assert set(np.bincount(classes)) == {size}
    assert analyse(quotient(load(name), classes)).commutative


def test_classes_that_tokens_split_are_no_quotient():
    with pytest.raises(InputError, match="not a quotient"):
        quotient(load("C3"), np.array([0, 0, 1]))


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("parity", [("counter", (2,))]),
        ("flipflop", [("memory", (3,))]),
        ("Q8", [("counter", (2, 2)), ("counter", (2,))]),
        ("S4", [("counter", (2,)), ("counter", (3,)), ("counter", (2, 2))]),
        ("grid4", [("memory", (2,))] * 3),
    ],
)
def test_known_cascades(name, levels):
    assert [(level.kind, level.sizes) for level in cascade(load(name)).levels] == levels


def test_cascades_of_random_automata_exist_exactly_when_they_are_solvable():
    refused = 0
    for seed in range(200):
        automaton = random_automaton(seed, 6)
        tokens = np.random.default_rng(seed).integers(automaton.n_symbols, size=(8, 30))
        if analyse(automaton).solvable:
            assert cascade(automaton).check()
            assert (cascade(automaton).states(tokens) == automaton.run(tokens)).all()
        else:
            refused += 1
            with pytest.raises(InputError, match="not solvable"):
                cascade(automaton)
    assert 10 < refused < 100


def test_the_check_finds_one_wrong_input():
    right = cascade(load("S4"))
    last = right.levels[-1]
    step, added = next(iter(last.inputs.items()))
    wrong = replace(last, inputs={**last.inputs, step: (1 - added[0], added[1])})
    assert right.check()
    assert not replace(right, levels=(*right.levels[:-1], wrong)).check()
