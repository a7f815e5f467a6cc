import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import workbench as wb
from probes.circuits.patterns import Attending
from workbench.automata import Simulation, construct, diagnose, extract, from_table, load
from workbench.automata.algebra.quotients import abelian_classes
from workbench.automata.diagnosis import heads, measure
from workbench.automata.diagnosis.pairs import InputPairs, answered_pairs
from workbench.automata.diagnosis.patching import PrefixPatching
from workbench.automata.diagnosis.tracking import SampledAnswers
from workbench.automata.diagnosis.verdict import StateDifference
from workbench.automata.experiments.planted import on_quotient, random_automaton, rotated, side_by_side
from workbench.errors import InputError
from workbench.models.conversion import to_upstream
from workbench.models.kinds import config_for
from workbench.subject import Subject
from workbench.task import accuracy
from workbench.training.loop import train

QUICK = {"effort": 0.1}
GRU = {"kind": "gru", "n_layers": 1, "d_model": 16}, {"steps": 200, "optimizer": "adamw", "lr": 0.02}


def planted(name, method, length=16):
    automaton = load(name) if isinstance(name, str) else name
    return rotated(construct(automaton, method, length, "cpu"), seed=0), Simulation(automaton, length)


@pytest.fixture(scope="module")
def scan():
    return diagnose(*planted("S3", "scan"), **QUICK)


@pytest.fixture(scope="module")
def cascade():
    return diagnose(*planted("D8", "krohn-rhodes"), effort=0.3)


def test_a_scan_doubles_its_span_with_heads_at_fixed_offsets(scan):
    assert scan.mechanism == "scan"
    assert scan.parts["spans"][0] == [1, 2, 4, 8, 16]
    assert scan.heads["role"].tolist() == [f"fixed offset {2**layer}" for layer in range(4)]
    assert scan.heads["confirmed"].all()


def test_a_cascade_is_flat_with_a_counter_per_level(cascade):
    assert cascade.mechanism == "flat"
    roles = ["uniform counter", "fixed offset 1", "uniform counter", "dispensable"]
    assert cascade.heads["role"].tolist() == roles
    assert cascade.heads["confirmed"].tolist() == [True, True, True, False]


def test_probes_find_each_level_of_a_cascade_at_its_layer(cascade):
    last = cascade.probes[cascade.probes["position"] == 16].set_index(["label", "depth"])
    for label, depth in (("cascade level 0", 1), ("cascade level 1", 3)):
        assert last["score"][label, depth] == 1
        assert (
            max(last["score"][label, depth - 1], *last.loc[(label, depth), ["shuffled", "untrained"]]) < 0.8
        )


def test_a_probe_of_a_count_is_not_titled_as_an_accuracy(cascade):
    counts = replace(cascade, probes=cascade.probes[cascade.probes["label"] == "count of 1"])
    assert "state with 100% accuracy" in cascade.plot("probes").layout.title.text.replace("<br>", " ")
    assert "%" not in counts.plot("probes").layout.title.text


def test_a_middle_position_of_a_scan_decides_only_the_answer_that_fetches_its_span(scan):
    table = scan.middle_patching
    followed = table[table["do"] > 0]
    assert set(zip(followed["patched"], followed["position"], strict=True)) == {(8, 16)}
    assert followed["do"].equals(followed["should"])
    assert {trace.x[0] for trace in scan.plot("middle").data} == {9, 13}


def test_shuffling_changes_an_exact_model_as_it_changes_the_truth(scan):
    state = scan.shuffling.set_index("view").loc["state"]
    assert state["model_changes"] == state["truth_changes"] > 0.4
    latest = diagnose(*planted(from_table([[0, 1], [0, 1]]), "scan"), **QUICK)
    assert latest.shuffling["truth_changes"].tolist() == [0]


def test_a_head_that_only_resembles_a_role_is_not_confirmed():
    # These heads seek the latest visit to a residue, which is often, and not always, a fixed way back.
    found = heads.head_roles(Subject(*planted("grid4", "gridworld"), effort=0.5))
    tried = found[found["layer"] == 1].dropna(subset="idealised")
    assert len(tried) and not tried["confirmed"].any()


def test_guesses_are_scored_on_sequences_that_they_were_not_fitted_to():
    symbols, truth = np.random.default_rng(0).integers(10, size=(2, 64, 50))
    record = SampledAnswers(torch.from_numpy(symbols), truth, truth, np.ones(truth.shape))
    assert (record.guesses(np.arange(10)) == truth).mean() == pytest.approx(0.1, abs=0.02)


def test_a_memory_cell_attends_to_the_latest_write():
    found = diagnose(*planted("flipflop", "krohn-rhodes"), **QUICK)
    assert found.mechanism == "flat"
    assert found.heads.loc[0, ["role", "confirmed"]].tolist() == ["latest write", True]


@pytest.mark.parametrize(
    ("name", "method", "length", "mechanism"),
    [
        ("flipflop", "scan", 20, "scan"),
        ("grid4", "scan", 8, "scan"),
        ("grid5", "gridworld", 20, "flat"),
        # Its memory cells pass a difference down in steps, which must not be taken for growing spans.
        ("grid5", "krohn-rhodes", 16, "flat"),
        ("dyck2-2", "krohn-rhodes", 16, "flat"),
    ],
)
def test_automata_with_resets(name, method, length, mechanism):
    assert diagnose(*planted(name, method, length), **QUICK).mechanism == mechanism


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200, 208))
def test_random_automata_never_get_a_wrong_name(seed):
    for method, mechanism in (("scan", "scan"), ("krohn-rhodes", "flat")):
        assert diagnose(*planted(random_automaton(seed), method), **QUICK).mechanism == mechanism


@pytest.mark.parametrize("ending", ["1101", "011", "110100"])
@pytest.mark.parametrize("method", ["krohn-rhodes", "scan"])
def test_a_look_up_of_the_last_few_symbols_is_not_sequential(ending, method):
    found = diagnose(*planted(wb.automata.from_regex(f"(0|1)*{ending}"), method), **QUICK)
    assert found.mechanism in ("flat", "undetermined")


def test_a_head_on_the_latest_wall_contact_is_recognised():
    model, task = planted("grid4", "gridworld")
    symbols = task.sample(20, device="cpu").tokens
    pattern, everywhere = torch.zeros(20, 16, 16), torch.ones(20, 16, dtype=torch.bool)
    for row, states in enumerate(task.automaton.run(symbols)):
        for query in range(16):
            pattern[row, query, max([0] + [key for key in range(query + 1) if states[key] in (0, 3)])] = 1
    uniform = (torch.ones(16, 16).tril() / torch.arange(1, 17)[:, None]).expand(20, -1, -1)
    events = heads._events(Subject(model, task), symbols)
    for given, role in ((pattern, "latest wall contact"), (uniform, "uniform counter")):
        seen = Attending(given, symbols, everywhere, everywhere)
        matches = {name: seen.match(ideal) for name, ideal in heads._ideals(seen, events).items()}
        assert heads._nearest(matches) == (role, pytest.approx(1))


def test_indirect_labels_are_diagnosed_too():
    model, task = planted("C4", "scan")
    weights = model.state_dict()
    for name in ("unembed.W_U", "unembed.b_U"):
        weights[name] = torch.stack([weights[name][..., 1:].sum(-1), weights[name][..., 0]], -1)
    model = model.cfg.replace(d_vocab_out=2).build(weights=weights)
    assert diagnose(model, Simulation(task.automaton, 16, labels="start"), **QUICK).mechanism == "scan"


def test_mixed_says_which_part_is_which():
    halves = construct(load("C2"), "krohn-rhodes", 16), construct(load("C3"), "scan", 16)
    found = diagnose(side_by_side(*halves), Simulation("C2xC3", 16), **QUICK)
    means = dict(zip(found.parts["part"], found.parts["mechanism"], strict=True))
    assert found.mechanism == "mixed"
    assert means["the state within the 2-state quotient"] == "scan"
    assert means["the state within the 3-state quotient"] == "flat"
    assert sorted(classes.count("{") for classes in found.parts["classes"] if classes) == [2, 3]
    assert "borderline" not in found.reason


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("S4", abelian_classes(load("S4"))),
        ("C12", np.arange(12) % 4),
        ("grid3xC2", np.arange(6) // 2),
        ("flipflop", np.array([0, 1, 0])),
    ],
)
def test_finds_the_planted_quotient(name, classes):
    model, task = on_quotient(load(name), classes, "krohn-rhodes", 32), Simulation(name, 32)
    found = diagnose(model, task, **QUICK)
    assert (found.mechanism, found.quotient) == ("quotient", tuple(classes))


def test_a_model_that_misses_only_a_rare_state_tracks_a_quotient():
    # A flip-flop whose last state, never written, is taken for its first.
    automaton = from_table([[0, 0, 1], [1, 0, 1], [2, 0, 1]], start=2, probabilities=[0.5, 0.25, 0.25])
    model = on_quotient(automaton, np.array([0, 1, 0]), "krohn-rhodes", 64)
    found = diagnose(model, Simulation(automaton, 64), **QUICK)
    assert found.accuracy > 0.98
    assert (found.mechanism, found.quotient) == ("quotient", (0, 1, 0))
    assert found.reason.endswith("{0, 2} {1}")


@pytest.mark.parametrize(("leaping", "borderline"), [(0, False), (13, True), (22, True), (45, False)])
def test_a_share_of_leaps_near_a_threshold_is_called_borderline(leaping, borderline):
    pairs = InputPairs(torch.zeros(48, 16), torch.zeros(48, 16), 1, np.zeros(2))
    prefixes, spans = np.arange(1, 16), np.tile([[1], [4], [8]], 48)
    spans[1:, :leaping] = 15
    spread = PrefixPatching(pairs, prefixes, prefixes[:, None] >= spans[:, None])
    assert spread.leaps == leaping / 48
    assert StateDifference("all", pairs, None, spread).borderline == borderline


def test_a_model_of_the_sign_ignores_order_and_is_predicted():
    s3 = load("S3")
    model, task = on_quotient(s3, abelian_classes(s3), "krohn-rhodes", 32), Simulation(s3, 32)
    found = diagnose(model, task, **QUICK)
    shuffled = found.shuffling.set_index("view").loc["state"]
    assert shuffled["model_changes"] == 0 < 0.4 < shuffled["truth_changes"]
    by_view = found.by_position.pivot(index="position", columns="view", values="accuracy")
    assert (by_view["abelian class"] == 1).all()
    assert by_view["state"].loc[16:].mean() == pytest.approx(1 / 3, abs=0.03)
    tokens = task.sample(100, seed=5, device="cpu").tokens
    assert (found.predict(tokens) == model(tokens).argmax(-1)).float().mean() > 0.6


def test_a_recurrent_model_is_sequential_and_expected_to_hold():
    task = Simulation("C3", 16)
    found = wb.diagnose(train(task, *GRU, progress=False).model, task)
    assert found.mechanism == "sequential"
    assert found.forecast.table["accuracy"].min() > 0.95
    assert "decides 100%" in found.plot().layout.title.text


@pytest.mark.parametrize("name", ["parity", "flipflop", "S3", "dyck"])
@pytest.mark.parametrize("kind", ["transformer", "gru"])
def test_an_untrained_model_has_no_mechanism(name, kind):
    task = Simulation(name, 16)
    found = diagnose(config_for(task, {"kind": kind, "n_layers": 1}).build(0), task, **QUICK)
    assert found.mechanism == "undetermined"
    assert "not learned" in found.reason


def test_a_model_that_always_says_sink_has_learned_nothing():
    contains_11 = from_table([[0, 1], [0, 2], [2, 2]])
    task = Simulation(contains_11, 128)
    model = config_for(task, {"n_layers": 1}).build(0)
    with torch.no_grad():
        model.b_U[2] = 100
    assert accuracy(model, task, 100) > 0.95
    assert diagnose(model, task, **QUICK).mechanism == "undetermined"


@pytest.mark.parametrize(
    ("table", "length", "cause"),
    [
        ([[0, 1], [0, 1]], 16, "no memory"),
        ([[0]], 16, "no memory"),
        ([[0, 1], [1, 0]], 1, "no memory"),
        ([[0, 1], [1, 0]], 3, "look alike"),
        ([[0, 1], [2, 3], [0, 1], [2, 3]], 16, "look alike"),
    ],
)
def test_where_all_algorithms_coincide_none_is_named(table, length, cause):
    found = diagnose(*planted(from_table(table), "scan", length), **QUICK)
    assert found.mechanism == "undetermined"
    assert cause in str(found)
    assert all(found.plot(view).data for view in found.views())


@pytest.mark.parametrize("name", ["grid9", "dyck2-2", "flipflop"])
def test_pairs_are_legal_and_differ_only_in_opening_and_answer(name):
    model, task = planted(name, "krohn-rhodes")
    found = answered_pairs(Subject(model, task, **QUICK))
    assert found
    for pairs in found:
        states = task.automaton.run(pairs.base), task.automaton.run(pairs.source)
        assert pairs.base[:, pairs.opening :].equal(pairs.source[:, pairs.opening :])
        assert (states[0][:, -1] != states[1][:, -1]).all()
        assert (np.stack(states) != task.automaton.sink).all()


def test_the_result_prints_serialises_and_draws(scan):
    saved = json.loads(json.dumps(scan.to_json(), allow_nan=False))
    assert (saved["mechanism"], saved["parts"][0]["spans"]) == ("scan", [1, 2, 4, 8, 16])
    assert "(fixed offset" in str(scan)
    assert list(scan.plot().data[0].y) == [1, 2, 4, 8, 16]
    assert all(scan.plot(view).layout.title.text for view in scan.views())
    with pytest.raises(InputError, match="did you mean 'heads'"):
        scan.plot("head")


def test_a_symbol_name_stays_text():
    automaton = from_table([[0, 1], [1, 0]], symbols=["a", "<b>"])
    found = diagnose(*planted(automaton, "scan", 8), **QUICK)
    assert "<b>" not in found._repr_html_()
    assert not any("<b>" in str(found.plot(view).to_dict()) for view in found.views())


def test_a_sweep_row():
    row = measure(*planted("parity", "krohn-rhodes"))
    assert (row["mechanism"], row["spans"]) == ("flat", "1 16 16")
    assert (row["skewed_accuracy"], row["skewed_forecast"], row["forecast_error"]) == (1, 1, 0)


@pytest.mark.parametrize(
    ("task", "cause"), [(Simulation("parity", 9), "holds only 8"), (Simulation("C3", 8), "3 classes")]
)
def test_a_model_that_does_not_fit_the_task_is_refused(task, cause):
    with pytest.raises(InputError, match=cause):
        diagnose(construct(load("parity"), "scan", 8), task)


@pytest.mark.parametrize("instrument", [diagnose, extract])
def test_an_upstream_model_keeps_its_limit_on_length(instrument):
    with pytest.raises(InputError, match="holds only 8"):
        instrument(to_upstream(construct(load("parity"), "scan", 8)), Simulation("parity", 9))
