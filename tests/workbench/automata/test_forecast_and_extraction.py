import pytest
import torch
from torch import nn

from workbench.automata import Simulation, construct, diagnose, extract, load
from workbench.automata.algebra.quotients import abelian_classes
from workbench.automata.diagnosis.forecast import skewed
from workbench.automata.experiments.planted import on_quotient
from workbench.errors import InputError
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
    assert found.forecast.summary().endswith("at length 128")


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


def test_stops_on_a_network_that_is_not_regular():
    found = extract(FlawedParity(lambda ones, places: 2 * ones > places), PARITY, rounds=3, effort=0.2)
    assert not found.converged
    assert found.counterexample == (1,)
