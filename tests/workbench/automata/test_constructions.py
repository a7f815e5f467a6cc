import math

import numpy as np
import pytest
import torch

from workbench import HookedTransformer
from workbench.automata import analyse, cascade, construct, from_table, load
from workbench.automata.chapter.algebra import shell_game
from workbench.errors import InputError

SOLVABLE = [
    "parity",
    "C5",
    "C7-all",
    "C2^3",
    "C2xS3",
    "grid9",
    "flipflop",
    "dyck",
    "D8",
    "Q8",
    "A4",
    "S4",
    "S4-all",
]


def inputs(automaton, length, seed=0):
    """Uniform, skewed, legal and constant sequences."""
    rng, k, legal = np.random.default_rng(seed), automaton.n_symbols, automaton.legal
    rows = [rng.choice(k, length, p=rng.dirichlet([spread] * k)) for spread in (100, 1, 0.3)]
    rows.append([])
    state = automaton.start
    for _ in range(length):
        rows[-1].append(rng.choice(np.flatnonzero(legal[state])))
        state = automaton.table[state][rows[-1][-1]]
    return torch.tensor(np.array(rows + [[token] * length for token in {0, k // 2, k - 1}]))


@torch.no_grad()
def assert_exact(model, automaton, length, seed=0):
    tokens, states = inputs(automaton, length, seed), []
    for row in tokens.tolist():
        state = automaton.start
        states.append([state := automaton.table[state][token] for token in row])
    confidence = model(tokens).softmax(-1).cpu().gather(-1, torch.tensor(states)[..., None])
    assert confidence.min() > 0.999


@pytest.mark.parametrize("name", [*SOLVABLE, "A5", "S5"])
def test_scan_is_exact_on_the_catalogue(name):
    model = construct(load(name), "scan", length=100)
    assert model.cfg.n_layers == 7
    assert_exact(model, load(name), 100)


@pytest.mark.parametrize("length", [1, 2, 3, 16, 17, 256, 257])
def test_scan_at_the_edges_of_its_position_code(length):
    for automaton in (load("S3", start=4), load("grid4", start=2)):
        model = construct(automaton, "scan", length)
        assert model.cfg.n_layers == max(1, math.ceil(math.log2(length)))
        assert_exact(model, automaton, length)


@pytest.mark.parametrize("name", SOLVABLE)
def test_krohn_rhodes_is_exact_at_a_depth_that_ignores_length(name):
    for length in (32, 256):
        model = construct(load(name), "krohn-rhodes", length)
        assert model.cfg.n_layers == 2 * len(cascade(load(name)).levels)
        assert_exact(model, load(name), length)
    assert name not in ("parity", "flipflop") or model.cfg.n_layers == 2


def assert_each_level_is_held_at_its_layer(model, parts, tokens):
    streams = model.run_with_cache(tokens, names_filter=lambda name: name.endswith("resid_post"))[1]
    expected = parts.run(tokens)
    for number, level in enumerate(parts.levels):
        stream = streams[f"blocks.{2 * number}.hook_resid_post"].cpu()
        places = [model.subspaces[f"level {number} part {part}"] for part in range(len(level.sizes))]
        digits = [stream[..., place].argmax(-1).numpy() for place in places]
        assert (np.ravel_multi_index(digits, level.sizes) == expected[..., number]).all()


@torch.no_grad()
def check_random_automaton(seed, length):
    rng = np.random.default_rng(seed)
    n, k = int(rng.choice([1, 2, 3, 4], p=[0.05, 0.1, 0.25, 0.6])), rng.integers(1, 5)
    tokens = [rng.permutation(n) if rng.random() < 0.5 else rng.integers(n, size=n) for _ in range(k)]
    automaton = from_table(np.array(tokens).T, start=int(rng.integers(n)))
    model, parts = construct(automaton, "krohn-rhodes", length), cascade(automaton)
    assert model.cfg.n_layers == parts.depth
    assert_exact(model, automaton, length, seed)
    assert_each_level_is_held_at_its_layer(model, parts, inputs(automaton, length, seed))
    assert_exact(construct(automaton, "scan", length), automaton, length, seed)


@pytest.mark.parametrize("seed", range(30))
def test_random_automata(seed):
    check_random_automaton(seed, 32)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100))
def test_random_automata_at_length_256(seed):
    check_random_automaton(seed, 256)


def test_resets_mixed_with_groups_that_do_not_commute():
    all_maps = from_table([[1, 1, 0], [2, 0, 0], [3, 2, 2], [0, 3, 3]], start=3)
    for automaton in (shell_game(), all_maps, load("S3xflipflop")):
        assert {level.kind for level in cascade(automaton).levels} == {"counter", "memory"}
        assert_exact(construct(automaton, "krohn-rhodes", 256), automaton, 256)


def test_large_totals_switch_to_float64():
    model = construct(load("C31-all"), "krohn-rhodes", 100)
    assert model.cfg.dtype == "float64"
    assert_exact(model, load("C31-all"), 100)


@pytest.mark.parametrize(
    ("cells", "length"), [(1, 4), (2, 1), (2, 256), (3, 400), (9, 100), (40, 256), (999, 20)]
)
def test_gridworld_is_exact_in_two_layers(cells, length):
    for start in {0, cells // 2, cells - 1}:
        model = construct(load(f"grid{cells}", start), "gridworld", length)
        assert model.cfg.n_layers == 2
        assert_exact(model, load(f"grid{cells}", start), length)


def test_gridworld_on_every_short_input_with_other_numbers_and_a_rest():
    corridor = from_table([[1, 0, 2], [3, 1, 0], [0, 2, 2], [3, 3, 1]], start=1)
    tokens = torch.cartesian_prod(*[torch.arange(3)] * 7)
    assert (
        construct(corridor, "gridworld", 7)(tokens).argmax(-1).cpu().numpy() == corridor.run(tokens)
    ).all()


@pytest.mark.parametrize(
    ("name", "method"), [("dyck", "scan"), ("S4", "krohn-rhodes"), ("grid9", "gridworld")]
)
def test_the_weights_alone_compute_it_in_any_basis(name, method):
    model = construct(load(name), method, 64, device="cpu")
    noise = torch.randn(model.cfg.d_model, model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    turn, weights = torch.linalg.qr(noise)[0], model.state_dict()
    for key, weight in weights.items():
        if key.endswith(("W_E", "W_pos", "W_O", "b_O", "W_out", "b_out")):
            weights[key] = weight @ turn
        elif key.endswith(("W_Q", "W_K", "W_V", "W_in", "W_U")):
            weights[key] = turn.T @ weight
    copy = HookedTransformer(model.cfg, weights=weights)
    assert_exact(copy, load(name), 64)
    assert_exact(copy, load(name), 13)


@pytest.mark.parametrize(
    ("name", "method", "length", "cause"),
    [
        ("A5", "krohn-rhodes", 8, "not solvable.*A5"),
        ("S5", "krohn-rhodes", 8, "S5.*stops at A5"),
        ("C3", "gridworld", 8, "not a gridworld"),
        ("flipflop", "gridworld", 8, "not a gridworld"),
        ("S6", "scan", 100, "the limit is 800 MB"),
        ("C97-all", "krohn-rhodes", 16_000, "the limit is 800 MB"),
        ("grid5000", "gridworld", 5000, "the limit is 800 MB"),
        ("parity", "scam", 8, "did you mean 'scan'"),
        ("parity", "scan", 0, "whole number"),
    ],
)
def test_refusals(name, method, length, cause):
    with pytest.raises(InputError, match=cause):
        construct(load(name), method, length)


@pytest.mark.parametrize("given", ["S3", [[0, 1], [1, 0]]])
@pytest.mark.parametrize("function", [analyse, cascade, lambda given: construct(given, "scan", 8)])
def test_a_name_or_a_table_is_not_an_automaton(function, given):
    with pytest.raises(InputError, match="make one with `load` or `from_table`"):
        function(given)
