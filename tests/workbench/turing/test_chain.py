"""Turing machine, queue machine and transformer, each against the one before."""

import statistics
from dataclasses import replace
from itertools import islice, pairwise, product

import psutil
import pytest
import torch

import probes
from workbench import turing
from workbench.errors import InputError
from workbench.models.generate import PiecewiseReader
from workbench.turing import experiments
from workbench.turing.direct import Direct
from workbench.turing.encoding import Reader
from workbench.turing.experiments import digest, random_machine
from workbench.turing.running import decode

BB4, PACER = turing.load("bb4"), turing.load("1RB0RB_1LA0LA")


def textbook_run(machine, limit):
    """(state, head, cells by position) before the first step and after each, and whether it halted."""
    state, head, tape, history = machine.start, 0, dict(enumerate(machine.tape)), []
    for _ in range(limit + 1):
        history.append((state, head, dict(tape)))
        if (state, tape.get(head, machine.blank)) not in machine.rules:
            return history, True
        tape[head], move, state = machine.rules[state, tape.get(head, machine.blank)]
        head += "LSR".index(move) - 1
    return history, False


def plain(configurations):
    return [(c.state, c.head, dict(enumerate(c.cells, c.left))) for c in configurations]


@pytest.fixture(scope="module")
def universal_model():
    return turing.construct_universal(device="cpu")


@pytest.mark.parametrize("seed", range(60))
def test_every_stage_agrees_with_a_textbook_simulator_at_every_step(seed):
    machine = random_machine(seed)
    history, halted = textbook_run(machine, 25)
    assert plain(islice(machine.configurations(), 26)) == history
    queue = turing.trace(machine, max_steps=25, stage="queue")
    interpreted = turing.trace(machine, max_steps=25, stage="queue", universal=True)
    transformer = turing.trace(machine, max_steps=25, max_tokens=2000)
    assert torch.equal(transformer.tokens, queue.tokens)
    for traced in (queue, interpreted, transformer):
        assert plain(traced.configurations) == history
        assert traced.status == ("halted" if halted else "out of steps")


@pytest.mark.parametrize("universal", [False, True])
def test_the_ring_is_full_exactly_when_the_machine_needs_more_cells(universal):
    statuses = set()
    for seed, space in product(range(60, 130), (2, 3, 6)):
        machine = random_machine(seed)
        machine = replace(machine, tape=machine.tape[:space])
        history, halted = textbook_run(machine, 20)
        if len(history[-1][2]) <= space and not halted:
            continue
        traced = turing.trace(machine, space=space, max_steps=21, stage="queue", universal=universal)
        assert traced.status == ("halted" if len(history[-1][2]) <= space else "out of space")
        assert plain(traced.configurations) == history[: len(traced.configurations)]
        statuses.add(traced.status)
    assert statuses == {"halted", "out of space"}


@pytest.mark.parametrize(
    ("name", "steps", "marks"), [("bb2", 6, 4), ("bb3", 21, 5), ("bb4", 107, 13), ("bb2x3", 38, 9)]
)
def test_busy_beavers_reach_their_published_values(name, steps, marks):
    outcome = turing.run(turing.load(name))
    assert (outcome.halted, outcome.state, outcome.steps, outcome.marks) == (True, "Z", steps, marks)


def test_the_catalogue_computes_what_it_says():
    def last(name, tape):
        return list(turing.load(name).configurations(tape))[-1]

    for a, b in product(range(12), repeat=2):
        assert last("addition", f"{a:b}+{b:b}").cells.strip("_") == f"{a + b:b}"
        assert last("increment", f"{a:b}").cells.strip("_") == f"{a + 1:b}"
    for word in ("".join(letters) for n in range(8) for letters in product("ab", repeat=n)):
        assert last("palindrome", word).state == ("accept" if word == word[::-1] else "reject")


def test_an_outcome_describes_the_final_tape():
    machine = turing.TuringMachine({("a", "x"): ("_", "L", "b"), ("b", "_"): ("x", "L", "c")}, "a", "_")
    outcome = turing.run(machine, "xx_", space=4)
    assert (outcome.state, outcome.tape, outcome.marks, outcome.head) == ("c", "x_x", 2, -2)
    assert (outcome.steps, outcome.tokens, outcome.window, outcome.space_used) == (2, 9, 4, 4)


def test_a_machine_without_rules_halts_at_once():
    outcome = turing.run(turing.TuringMachine({}, "a", "_"))
    assert (outcome.halted, outcome.steps, outcome.tape, outcome.tokens) == (True, 0, "", 1)


@pytest.mark.parametrize(
    ("enough", "short", "status"),
    [
        ({"space": 14}, {"space": 13}, "out of space"),
        ({"max_steps": 107}, {"max_steps": 106}, "out of steps"),
        ({"space": 16, "max_tokens": 978}, {"space": 16, "max_tokens": 977}, "out of tokens"),
    ],
)
def test_a_limit_that_is_one_too_low_gives_no_result(enough, short, status):
    assert turing.run(BB4, **enough).marks == 13
    outcome = turing.run(BB4, **short)
    assert (outcome.status, outcome.halted) == (status, False)
    assert outcome.state is outcome.tape is outcome.marks is None


def test_the_search_for_a_window_stops_at_the_largest(monkeypatch):
    monkeypatch.setattr("workbench.turing.running.MAX_WINDOW", 20)
    outcome = turing.run(turing.load("1RA1RA"))
    assert (outcome.status, outcome.window) == ("out of space", 20)


def test_tokens_that_end_between_two_windows_are_what_ran_out():
    first = turing.run(BB4, space=8)
    assert (first.status, turing.run(BB4, max_tokens=first.tokens).status) == (
        "out of space",
        "out of tokens",
    )


def test_the_weights_are_small_integers_and_keep_their_names_in_bytes():
    model = turing.construct(BB4)
    values = torch.cat([weight.flatten() for weight in model.parameters()]).unique().tolist()
    assert set(values) <= {*range(-4, 3), 127}
    assert turing.stored_in(model, torch.int8).subspaces["popped_symbol"] == model.subspaces["popped_symbol"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.float8_e4m3fn])
def test_the_same_bytes_are_exact_at_windows_of_16_and_4096(dtype):
    machine = turing.load("increment")
    models = [turing.stored_in(turing.construct(machine, window), dtype) for window in (16, 4096)]
    assert digest(models[0]) == digest(models[1]) != digest(turing.construct(machine, oldest_score=5))
    for model, tape in zip(models, ("1" * 14, "10" * 2047), strict=True):
        outcome = turing.run(machine, tape, space=model.cfg.window, model=model)
        assert (outcome.tape, outcome.window) == (f"{int(tape, 2) + 1:b}", model.cfg.window)


def test_a_type_that_loses_the_weights_loses_the_result():
    broken = turing.stored_in(turing.construct(BB4), torch.bool)
    assert experiments.wrong_steps(turing.trace(BB4, model=broken, max_tokens=900)) > 0


def test_softmax_is_exact_within_the_guarantee_and_fails_beyond_it():
    table = experiments.window_by_score([6])
    assert 2 <= table.guaranteed[0] <= table.measured[0] < 1000
    assert turing.largest_exact_window(turing.construct(BB4)) == pytest.approx(7.7e52, rel=0.01)


def test_incremental_logits_are_those_of_the_ordinary_forward_pass():
    model, tokens = turing.construct(BB4, 16), turing.trace(BB4, space=16, stage="queue").tokens[None]
    decoder, whole = PiecewiseReader(model), model(tokens)[0, 15:-1]
    pieces = model.to_tokens(tokens[:, :-1]).split([16, *[1] * (len(whole) - 1)], 1)
    assert torch.equal(torch.cat([decoder.read(piece) for piece in pieces]), whole)
    assert torch.equal(whole.argmax(-1).cpu(), tokens[0, 16:])
    assert (model.cfg.n_layers, model.cfg.n_heads) == (1, 1)


def test_the_outcome_comes_from_the_model_and_not_from_the_rules():
    model = turing.construct(BB4)
    with probes.edit(model, "blocks.0.mlp.hook_post", torch.zeros_like):
        assert turing.run(BB4, model=model, max_tokens=1500).status == "out of tokens"


@pytest.mark.parametrize("name", ["increment", "bb2", "bb3"])
def test_one_set_of_weights_runs_different_machines(name, universal_model):
    machine, before = turing.load(name), digest(universal_model)
    traced = turing.trace(machine, universal=True, model=universal_model)
    assert (plain(traced.configurations), traced.status == "halted") == textbook_run(machine, 100)
    assert digest(universal_model) == before


def test_the_interpreter_takes_many_states_and_eight_symbols():
    symbols = "_1234567"
    rules = {(str(n), "_"): (symbols[n % 8], "L", str((n + 23) % 70)) for n in range(70) if n != 20}
    machine = turing.TuringMachine(rules, "0", "_")
    traced = turing.trace(machine, universal=True, stage="queue")
    assert (plain(traced.configurations), traced.status == "halted") == textbook_run(machine, 100)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tape": "12"}, "symbol '2'"),
        ({"tape": 11}, "must be a string"),
        ({"tape": "111", "space": 2}, "out of space: the input has 3"),
        ({"tape": "1" * 20_000}, "limit is 16,384"),
        ({"space": 1}, "at least 2"),
        ({"space": 10**9}, "limit is 16,384"),
        ({"space": 16.0}, "must be an integer"),
        ({"max_steps": 0}, "limit on steps"),
        ({"max_tokens": 1e6}, "tokens must be an integer"),
    ],
)
def test_impossible_runs_name_their_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        turing.run(BB4, **arguments)


def test_mismatched_and_oversized_models_are_refused(universal_model):
    def dense(states, symbols):
        rules = {(str(q), a): (a, "L", str((q + 1) % states)) for q in range(states) for a in symbols}
        return turing.TuringMachine(rules, "0", symbols[0])

    with pytest.raises(InputError, match="universal=True"):
        turing.run(BB4, model=universal_model)
    with pytest.raises(InputError, match="9 symbols; the universal model's limit is 8"):
        turing.run(dense(1, "abcdefghi"), universal=True)
    with pytest.raises(InputError, match="limit is 50,000,000"):
        turing.construct(dense(200, "abcdefghijklmnop"))


@pytest.mark.slow
def test_the_busy_beaver_is_exact_at_a_window_of_4096_in_bytes():
    model = turing.stored_in(turing.construct(BB4, 16), torch.int8)
    traced = turing.trace(BB4, space=4096, model=model, max_tokens=300_000)
    assert (plain(traced.configurations), traced.status == "halted") == textbook_run(BB4, 200)


@pytest.mark.slow
def test_memory_is_flat_over_a_million_tokens():
    encoding = Direct(PACER)
    reader, model = Reader(encoding, "", 16), turing.construct(PACER, device="cpu")
    tokens, resident = reader.follow(decode(encoding.queue, model, reader.prompt), 10**6), []
    for _ in range(10):
        assert sum(1 for _ in islice(tokens, 100_000)) == 100_000
        resident.append(psutil.Process().memory_info().rss)
    # Less than a byte a token. A leak grows in every stretch; the allocator takes a megabyte now and then.
    assert statistics.median(after - before for before, after in pairwise(resident)) < 100_000
