import re

import numpy as np
import pytest
import torch
from torch import nn

from probes.intervals import Estimate
from workbench.automata import Simulation, construct, diagnose, extract, load
from workbench.automata.algebra.quotients import abelian_classes
from workbench.automata.diagnosis import measure
from workbench.automata.diagnosis.error_curve import ErrorCurve
from workbench.automata.diagnosis.forecast import skewed
from workbench.automata.diagnosis.pairs import answered_pairs
from workbench.automata.experiments.planted import on_quotient
from workbench.diagnosis.evidence.shifts import status_of
from workbench.errors import InputError
from workbench.failures.predictor import Match
from workbench.subject import Subject
from workbench.task import accuracy

PARITY = Simulation("parity", 32)


class FlawedParity(nn.Module):
    """Right, except where `flaw(count of ones, position)` holds. It counts the tokens that it is shown."""

    def __init__(self, flaw):
        super().__init__()
        self.flaw, self.lead, self.read = flaw, nn.Parameter(torch.ones(())), 0

    def forward(self, tokens):
        self.read += tokens.numel()
        ones, places = tokens.cumsum(1), torch.arange(1, tokens.shape[1] + 1)
        return self.lead * nn.functional.one_hot((ones + self.flaw(ones, places)) % 2, 2)


def lost_among_many_ones(ones, places):
    return (2 * ones - places > 2.5 * places.sqrt()) & (places % 2 == 0)


def test_forecasts_the_side_on_which_a_model_breaks_without_running_it():
    model = FlawedParity(lost_among_many_ones)
    found = diagnose(model, PARITY, effort=0.3)
    read = model.read
    forecasts = {name: found.forecast.accuracy(task) for name, task in skewed(PARITY).items()}
    assert model.read == read
    for name, task in skewed(PARITY).items():
        assert forecasts[name] == pytest.approx(accuracy(model, task, 500), abs=0.1)
    assert forecasts["Pr(1) = 0.05"] > 0.98 > 0.75 > forecasts["Pr(1) = 0.95"]
    assert found.forecast.summary().endswith("(Pr(1) = 0.95)")


def test_predict_gives_the_mistakes_under_new_probabilities_without_running_the_model():
    model = FlawedParity(lost_among_many_ones)
    found, batch = diagnose(model, PARITY, effort=0.3), PARITY.vary(probabilities=[0.2, 0.8]).sample(300, 5)
    answers, read = model(batch.tokens).argmax(-1), model.read
    assert min(Match.of(batch.targets, answers, found.predict(batch.tokens))) > 0.98
    assert (found.forecast.chances(batch.tokens) > 0.5).mean() == pytest.approx(
        (answers != batch.targets).numpy().mean(), abs=0.01
    )
    assert model.read == read
    assert (found.forecast.mistakes.tolist(), found.forecast.repeats.tolist()) == ([1, 0], [1, 1])


@pytest.mark.parametrize(("lost_from", "status"), [(33, "agrees"), (10**6, "contradicted")])
def test_a_length_is_measured_first_and_its_forecast_is_marked(lost_from, status):
    model = FlawedParity(lambda ones, places: ones * (places >= lost_from))
    found = diagnose(model, PARITY, effort=0.1)
    row = found.shifts.set_index("shift").loc["length 128"]
    assert (row["measured"], row["status"]) == (
        pytest.approx(accuracy(model, PARITY.vary(length=128)), abs=0.02),
        status,
    )
    assert re.search(
        rf"length 128: {row['measured']:.1%}.* \(the forecast, {row['forecast']:.1%},", str(found)
    )
    assert ("is contradicted" in str(found)) == (status == "contradicted")
    between, far = PARITY.vary(length=100), PARITY.vary(length=129)
    assert found.forecast.accuracy(between) == pytest.approx(accuracy(model, between), abs=0.03)
    assert np.isnan(found.forecast.accuracy(between.vary(probabilities=[0.1, 0.9])))
    assert np.isnan(found.forecast.accuracy(far)) and "up to length 128" in found.forecast.why_not(far)


@pytest.mark.parametrize(
    ("forecast", "measured", "status"),
    [
        (0.92, Estimate(0.9, 0.89, 0.91), "agrees"),
        (0.94, Estimate(0.9, 0.89, 0.91), "contradicted"),
        (0.92, Estimate(0.9, 0.8, 0.95), "unchecked"),
        (0.94, Estimate(0.9, 0.8, 0.95), "unchecked"),
        (0.9, None, "unchecked"),
        (np.nan, Estimate(0.9, 0.89, 0.91), ""),
    ],
)
def test_a_forecast_agrees_only_with_a_close_and_precise_measurement(forecast, measured, status):
    assert status_of(forecast, measured) == status


def test_the_audit_runs_the_model_on_the_shifts():
    model = FlawedParity(lost_among_many_ones)
    row, usual = measure(model, PARITY), accuracy(model, PARITY, 500)
    shifted = np.array([accuracy(model, task, 500) for task in skewed(PARITY).values()])
    assert row["skewed_accuracy"] == pytest.approx(shifted.mean(), abs=0.01)
    assert row["unchanged_error"] == pytest.approx(abs(shifted - usual).mean(), abs=0.01)
    assert 0 < row["forecast_error"] < row["unchanged_error"] / 2


def test_near_misses_show_where_a_model_without_errors_will_fail():
    symbols = np.random.default_rng(0).integers(2, size=(500, 32))
    excess = (2 * symbols - 1).cumsum(1) / np.sqrt(np.arange(1, 33))
    risk = ErrorCurve.fit(symbols, np.where(excess > 2.2, 0.1, 1), blind_error=0.5)
    assert risk(np.ones((1, 32), dtype=int))[0, -1] > 0.3
    assert risk(np.zeros((1, 32), dtype=int))[0, -1] < 0.01


def test_patching_uses_only_pairs_that_the_model_answers_rightly():
    (pairs,) = answered_pairs(Subject(FlawedParity(lambda ones, _: ones % 8 == 0), PARITY))
    assert (torch.cat([pairs.base, pairs.source]).sum(1) % 8 != 0).all()


def test_an_exact_model_is_forecast_to_hold_as_far_as_it_can_read():
    found = diagnose(construct(load("parity"), "krohn-rhodes", 32), PARITY, effort=0.1)
    table, batch = found.forecast.table, PARITY.vary(probabilities=[0.1, 0.9]).sample(50)
    assert (table["accuracy"][table["readable"]] == 1).all()
    assert table["shift"][~table["readable"]].tolist() == ["length 64", "length 128"]
    assert found.predict(batch.tokens).equal(batch.targets)
    with pytest.raises(InputError, match="reads 32"):
        found.predict(PARITY.vary(length=33).sample(1).tokens)
    with pytest.raises(InputError, match="another automaton"):
        found.forecast.accuracy(Simulation("C3", 32))


@pytest.mark.parametrize(("name", "n_states"), [("D8", 8), ("grid5", 5), ("dyck2-2", 8)])
def test_extracts_the_target_from_an_exact_model(name, n_states):
    found = extract(construct(load(name), "scan", 16), Simulation(name, 16), effort=0.1)
    assert (found.automaton.n_states, found.agreement, found.counterexample) == (n_states, 1, None)
    assert found.equivalent and found.converged


def test_extracts_the_quotient_that_a_stuck_model_computes():
    s4 = load("S4")
    found = extract(on_quotient(s4, abelian_classes(s4), "scan", 16), Simulation(s4, 16), effort=0.1)
    assert found.automaton.table == ((0, 1, 1), (1, 0, 0))
    assert (found.agreement, found.equivalent, len(found.counterexample)) == (1, False, 1)


def test_finds_hidden_states_and_the_shortest_failure():
    found = extract(FlawedParity(lambda ones, _: ones % 6 == 5), PARITY, effort=0.2)
    assert (found.automaton.n_states, found.agreement, found.equivalent) == (6, 1, False)
    assert found.counterexample == (1,) * 5
    assert found.summary().endswith("1 1 1 1 1")


def test_finds_a_failure_that_random_inputs_miss():
    found = extract(FlawedParity(lambda ones, _: ones >= 29), PARITY, effort=0.2)
    assert found.equivalent
    assert found.counterexample == (1,) * 29


def test_agreement_is_scored_on_sequences_that_the_learner_never_saw():
    model = FlawedParity(lambda ones, places: (ones == 6) & (places == 6))
    found = [extract(model, PARITY, rounds=1, seed=seed, effort=0.02) for seed in range(12)]
    assert any(one.converged and one.agreement < 1 for one in found)


def test_stops_on_a_network_that_is_not_regular():
    found = extract(FlawedParity(lambda ones, places: 2 * ones > places), PARITY, rounds=3, effort=0.2)
    assert not found.converged
    assert found.counterexample == (1,)
