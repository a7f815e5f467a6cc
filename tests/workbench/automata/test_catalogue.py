import json

import numpy as np
import pytest
import torch

from workbench.automata import Automaton, from_table, load
from workbench.errors import InputError


def test_s5_follows_the_published_convention():
    assert load("S5").run([1, 2, 1, 0, 2]).tolist() == [33, 57, 40, 40, 82]


@pytest.mark.parametrize(
    ("name", "tokens", "states"),
    [
        ("parity", [1, 0, 1, 1], [1, 1, 0, 1]),
        ("C3", [1, 1, 0, 1], [1, 2, 2, 0]),
        ("C5-all", [4, 3, 1], [4, 2, 3]),
        ("C2^3", [5, 3, 7], [5, 6, 1]),
        ("grid3", [0, 1, 1, 1, 0], [0, 1, 2, 2, 1]),
        ("flipflop", [0, 2, 0, 1], [0, 2, 2, 1]),
        ("D8", [1, 0, 1, 1, 0], [1, 5, 4, 7, 3]),
    ],
)
def test_worked_examples(name, tokens, states):
    assert load(name).run(tokens).tolist() == states


def test_quaternions_multiply_as_pauli_matrices():
    i, j = np.array([[1j, 0], [0, -1j]]), np.array([[0, 1], [-1, 0]])
    units = [np.eye(2), i, j, i @ j]
    states = units + [-unit for unit in units]
    for (state, token), target in np.ndenumerate(load("Q8").moves):
        assert np.allclose(states[state] @ units[token], states[target])


def test_a_whole_group_token_is_the_permutation_of_its_rank():
    group = load("S4-all")
    for (state, token), target in np.ndenumerate(group.moves):
        assert "".join(group.states[state][int(i)] for i in group.symbols[token]) == group.states[target]


def test_dyck_keeps_a_stack_and_knows_its_legal_moves():
    dyck = load("dyck")
    visited = dyck.run([dyck.symbols.index(bracket) for bracket in "([])]"])
    assert [dyck.states[q] for q in visited] == ["(", "([", "(", "empty", "sink"]
    assert dyck.n_states == 31 + 1
    assert dyck.legal[dyck.states.index("((([")].tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("PARITY", "parity"),
        ("s₅", "S5"),
        ("C₂³", "C2^3"),
        ("c_2 × s_3", "C2xS3"),
        ("Gridworld", "grid9"),
        ("Grid_4", "grid4"),
        ("Flip-Flop", "flipflop"),
        ("dihedral", "D8"),
        ("quaternion", "Q8"),
        ("a4:ALL", "A4-all"),
        ("Dyck-3-1", "dyck3-1"),
    ],
)
def test_spellings(spelling, name):
    assert load(spelling) == load(name)
    assert load(name).name == name


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("S99", "5,040 states"),
        ("C2^99999999", "1,000,000 transitions"),
        ("dyck999999", "5,040 states"),
        ("S7-all", "1,024 symbols"),
        ("C0", "no states"),
        ("D5", "D10"),
        ("grid9-all", "not a group"),
        ("nonsense", "unknown automaton"),
        ("absent.csv", "no file"),
    ],
)
def test_bad_names(name, cause):
    with pytest.raises(InputError, match=cause):
        load(name)


def test_the_start_goes_by_name_and_then_by_number():
    assert [load("S3", start).start for start in ("120", "2", 5)] == [3, 2, 5]


def test_an_automaton_survives_json():
    for name in ("dyck", "flipflop", "grid3"):
        assert Automaton(**json.loads(load(name).model_dump_json())) == load(name)


def test_tables_may_be_arrays_or_partial(caplog):
    assert from_table(torch.tensor([[0, 1], [1, 0]])).table == load("parity").table
    partial = from_table([[1, None], [None, 0]], "b", states="ab")
    assert (partial.table, partial.start, partial.sink) == (((1, 2), (2, 0), (2, 2)), 1, 2)
    assert "partial" in caplog.text


@pytest.mark.parametrize(
    ("table", "settings", "cause"),
    [
        ([], {}, "no states"),
        ([0, 1], {}, "a row per state"),
        ([[0, 1], [1]], {}, "row 1"),
        ([[0, 2], [1, None]], {}, "names state 2"),
        ([[0, -1]], {}, "names state -1"),
        ([[0.5]], {}, "integer"),
        ([[0]], {"start": 1}, "start names state 1"),
        ([[0], [1]], {"states": "aa"}, "named 'a'"),
        ([[0, 0]], {"probabilities": [0.5, 0.6]}, "sum to 1"),
    ],
)
def test_bad_tables(table, settings, cause):
    with pytest.raises(InputError, match=cause):
        from_table(table, **settings)


@pytest.mark.parametrize("tokens", [[2], [-1], [0.5], "01"])
def test_bad_tokens(tokens):
    with pytest.raises(InputError, match="0 to 1"):
        load("parity").run(tokens)
