"""Each claim of the automata and Turing chapters, on planted data in which it is true, and false."""

import inspect
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from workbench.automata.chapter import claims as automata
from workbench.findings import Chapter, Finding, Section
from workbench.pages import render
from workbench.turing import claims as turing
from workbench.turing.experiments import SITES


def grid(**axes):
    return pd.DataFrame(product(*axes.values()), columns=list(axes))


def models(layers, errors=0, lengths=(8, 32, 128)):
    table = grid(automaton=["a", "b"], length=lengths)
    return table.assign(layers=layers(table.length), errors=errors * (table.index == 1))


def levels(first_layer):
    table = grid(level=range(3), layer=range(6))
    return table.assign(score=np.where(table.layer >= first_layer(table.level), 1, 0.5), shuffled=0.5)


def calibration(diagnosis, truths=("flat", "scan", "sequential", "undetermined"), each=15):
    table = grid(truth=truths, copy=range(each))
    return table.assign(diagnosis=diagnosis(table.truth))


def forecasts(error, unchanged, n=20):
    return pd.DataFrame({"forecast_error": [error] * n, "unchanged_error": unchanged})


def depths(*needed, tried=(1, 2, 3, 4)):
    """Each family's automata are learned from the depth that it needs."""
    least = {name: n for names, n in zip(automata.FAMILIES.values(), needed, strict=True) for name in names}
    table = grid(automaton=least, n_layers=tried)
    return table.assign(accuracy=np.where(table.n_layers >= table.automaton.map(least), 1, 0.6))


def reaches(longest):
    table = grid(group=["A5", "S5"], n_layers=[1, 2, 3], length=range(2, 9))
    return table.assign(accuracy=np.where(table.length <= longest(table.n_layers), 1, 0.6))


def sparse(transformer, recurrent):
    return pd.DataFrame({"transformer": [transformer, 1], "recurrent": [recurrent, 1]}, index=[1 / 16, 1])


def run(case, mechanism="flat", skewed=1.0, longer=1.0, usual=1.0):
    scores = dict.fromkeys(automata.SKEW_COLUMNS, skewed) | dict.fromkeys(automata.LENGTH_COLUMNS, longer)
    return {"case": case, "mechanism": mechanism} | scores | {"accuracy": usual}


def runs(*rows):
    return pd.DataFrame(rows)


def agreement(wrong_tokens=0, wrong_steps=0, steps=2000):
    return grid(steps=[steps], tokens=[10 * steps], wrong_tokens=[wrong_tokens], wrong_steps=[wrong_steps])


def probed(symbol, state, untrained=0.5):
    return grid(label=["scanned symbol", "next state"], site=SITES).assign(
        score=[*symbol, *state], untrained=untrained
    )


def sizes(digest="aaa", right=(True, True, True), lengths=(10, 100, 1000)):
    return pd.DataFrame({"input_length": lengths, "digest": list(digest), "right": right})


def costs(tokens):
    table = grid(machine=["a", "b"], space=[16, 64, 256])
    return table.assign(tokens_per_step=np.where(table.machine == "a", table.space / 2, tokens(table.space)))


def machines(names="ab", status="halted", wrong_steps=0):
    return pd.DataFrame({"machine": list(names), "status": status, "wrong_steps": wrong_steps})


BRITTLE = {"skewed": 0.8, "longer": 0.6}
STEADY_BUT_POOR = {"skewed": 0.7, "longer": 0.7, "usual": 0.7}
GUIDED, UNGUIDED = run("both", "sequential"), run("neither", **BRITTLE)
LOGARITHMIC, CONSTANT = np.log2, lambda length: 2 + 0 * length

# A claim's arguments where it is true, then in each way of being false or untestable.
PLANTED = {
    automata.cascades_exist: [[True, True], [True, False], []],
    automata.logarithmic_depth: [
        models(LOGARITHMIC),
        models(LOGARITHMIC, errors=1),
        models(lambda length: 7 + 0 * length),
        models(lambda length: length // 8),
        models(LOGARITHMIC, lengths=[128]),
    ],
    automata.constant_depth: [
        models(CONSTANT),
        models(CONSTANT, errors=1),
        models(LOGARITHMIC),
        models(CONSTANT, lengths=[100, 120]),
    ],
    automata.gridworld_depth: [models(CONSTANT), models(CONSTANT, errors=1), models(LOGARITHMIC)],
    automata.levels_appear: [
        levels(lambda k: 2 * k),
        levels(lambda k: 0),
        levels(lambda k: 2 * k + 1),
        levels(lambda k: 99),
    ],
    automata.diagnosis_is_right: [
        calibration(lambda truth: truth),
        calibration(lambda truth: "undetermined"),
        calibration(lambda truth: truth.replace("scan", "flat")),
        calibration(lambda truth: "flat", truths=["flat"], each=60),
        calibration(lambda truth: truth, each=2),
    ],
    automata.forecast_is_useful: [
        forecasts(0.02, 0.1),
        forecasts(0.046, 0.046),
        forecasts(0.045, 0.046),
        forecasts(0, 0),
        forecasts(0.02, 0.1, n=3),
    ],
    automata.shortcuts_are_found: [
        (depths(1, 2, 3, 4), 16),
        (depths(9, 9, 9, 9), 16),
        (depths(16, 16, 16, 16, tried=[4, 16]), 16),
        (depths(1, 2, 3, 4).query("automaton != 'S5'"), 16),
    ],
    automata.algebra_needs_depth: [
        depths(1, 2, 3, 4),
        depths(1, 1, 1, 1),
        depths(4, 3, 2, 1),
        depths(1, 3, 2, 4),
        depths(1, 2, 3, 4).assign(
            accuracy=lambda table: table.groupby("automaton").accuracy.transform("mean")
        ),
    ],
    automata.length_needs_depth: [reaches(lambda n: 2**n), reaches(lambda n: 8), reaches(lambda n: 1)],
    automata.indirect_labels_suffice: [pd.Series({"a": 1, "b": 0.995}), pd.Series({"a": 0.9, "b": 0.6})],
    automata.sparse_labels_hurt: [sparse(0.5, 1), sparse(1, 1), sparse(0.99, 0.5)],
    automata.recurrence_needs_few_labels: [sparse(0.5, 1), sparse(0.5, 0.5), sparse(1, 1)],
    automata.shortcuts_break: [
        runs(run("transformer", **BRITTLE), run("recurrent")),
        runs(run("transformer"), run("recurrent")),
        runs(run("transformer"), run("recurrent", **BRITTLE)),
        runs(run("transformer", **STEADY_BUT_POOR)),
    ],
    automata.recurrence_holds: [
        runs(run("transformer", **BRITTLE), run("recurrent")),
        runs(run("transformer", **BRITTLE), run("recurrent", **BRITTLE)),
        runs(run("transformer", **BRITTLE), run("recurrent", **STEADY_BUT_POOR)),
        runs(run("transformer"), run("recurrent")),
    ],
    automata.guidance_works: [
        (runs(GUIDED, UNGUIDED), 0),
        (runs(run("both", **BRITTLE), UNGUIDED), 0),
        (runs(run("both"), UNGUIDED), 0.3),
        (runs(GUIDED, run("neither", skewed=0.98, longer=0.98, usual=0.98)), 0),
    ],
    automata.stepwise_models_hold: [
        runs(GUIDED, run("scratchpad", "sequential"), UNGUIDED),
        runs(GUIDED, GUIDED, run("scratchpad", "sequential", longer=0.64), UNGUIDED),
        runs(GUIDED, run("scratchpad", "sequential", longer=np.nan), UNGUIDED),
        runs(GUIDED, run("neither")),
        runs(run("both"), UNGUIDED),
    ],
    turing.simulation_is_exact: [
        (agreement(), 1),
        (agreement(wrong_tokens=1), 1),
        (agreement(wrong_steps=1), 1),
        (agreement(steps=0), 1),
        (agreement(), 2),
    ],
    turing.parts_have_roles: [
        probed([0.5, 1, 1], [0.5, 0.5, 1]),
        probed([0.5, 0.5, 0.5], [0.5, 0.5, 0.5]),
        probed([1, 1, 1], [1, 1, 1]),
        probed([0.5, 1, 1], [0.5, 1, 1]),
        probed([0.5, 1, 1], [0.5, 0.5, 1], untrained=1),
    ],
    turing.size_is_constant: [
        sizes(),
        sizes("abc"),
        sizes(right=[True, True, False]),
        sizes(lengths=[8, 9, 10]),
    ],
    turing.softmax_is_exact: [
        pd.DataFrame({"window": [9, 500], "exact": True}),
        pd.DataFrame({"window": [9, 500], "exact": [True, False]}),
        pd.DataFrame({"window": [1, 3], "exact": True}),
    ],
    turing.cost_is_linear: [
        costs(lambda s: s + 1),
        costs(lambda s: s**2 / 1000),
        costs(lambda s: s * np.log(s) / 10),
        costs(lambda s: 1),
    ],
    turing.weights_are_universal: [
        machines(),
        machines(wrong_steps=[0, 1]),
        machines(status=["halted", "out of steps"]),
        machines("a"),
    ],
}


@pytest.mark.parametrize("claim", PLANTED, ids=lambda claim: claim.__name__)
def test_a_claim_is_reproduced_where_it_is_true_and_not_where_it_is_false(claim):
    true, *false = (claim(*data) if isinstance(data, tuple) else claim(data) for data in PLANTED[claim])
    assert true.verdict == "reproduced"
    assert {finding.verdict for finding in false} <= {"not reproduced", "not tested at this scale"}
    assert any(finding.tested and finding.verdict == "not reproduced" for finding in false)
    page = render(Chapter("study", "", "", (Section("", tuple(false)),)), "page")
    assert "nan" not in page.body


def test_runs_too_small_to_decide_give_no_verdict_either_way():
    undecided = [
        automata.length_needs_depth(reaches(lambda n: np.minimum(n, 2))),
        automata.algebra_needs_depth(depths(1, 2, 3, 4), mixed=0.2),
        automata.shortcuts_break(runs(run("transformer", **STEADY_BUT_POOR))),
    ]
    assert {finding.verdict for finding in undecided} == {"not tested at this scale"}


@pytest.mark.parametrize("module", [automata, turing])
def test_every_finding_is_made_by_a_claim_that_has_planted_data(module):
    claims = {
        function
        for _, function in inspect.getmembers(module, inspect.isfunction)
        if inspect.signature(function).return_annotation is Finding
    }
    assert claims == {claim for claim in PLANTED if inspect.getmodule(claim) is module}
    sources = [path.read_text(encoding="utf-8") for path in Path(module.__file__).parent.rglob("*.py")]
    assert sum(source.count("Finding(") for source in sources) == len(claims)
