"""Gather the evidence on a model: all of it for a diagnosis, and what decides for a row of a sweep."""

from dataclasses import replace
from itertools import product
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from workbench.automata.algebra.quotients import abelian_classes
from workbench.automata.diagnosis import in_symbols
from workbench.automata.diagnosis.extrapolation import Extrapolation
from workbench.automata.diagnosis.forecast import ShiftForecast, skewed
from workbench.automata.diagnosis.heads import head_roles
from workbench.automata.diagnosis.in_symbols import Simulator
from workbench.automata.diagnosis.readouts import probe_table, shuffling
from workbench.automata.diagnosis.result import Diagnosis
from workbench.automata.diagnosis.tracking import Classes, SampledAnswers, accuracy_by_position, spell_classes
from workbench.automata.diagnosis.verdict import StateDifference, Verdict, decide
from workbench.automata.task import Simulation
from workbench.failures.survey import Survey
from workbench.subject import Subject

_SWEEP_EFFORT = 0.5
_FIRST_NAMES = {"should": itemgetter("expected"), "do": itemgetter("followed")}
"""Two columns under the names that the first release gave them."""


def diagnose(model: nn.Module, task: Simulation, *, seed: int = 0, effort: float = 1.0) -> Diagnosis:
    """Name the mechanism: flat, scan, sequential, quotient, mixed or undetermined.

    `task` should be the one that the model was trained on. `effort` scales the number of sequences used.
    """
    return examine(Subject.of(model, task, seed, effort))


def examine(subject: Subject, with_shifts: bool = True) -> Diagnosis:
    subject = in_symbols.checked(subject)
    task, record = subject.task, SampledAnswers.of(subject)
    verdict = decide(subject, record)
    of_states = _views(task, verdict)
    of_answers = of_states if task.is_direct else {"label": np.arange(task.n_classes)}
    probed = of_states if task.is_direct else {"label": np.array(task.classes), **of_states}
    middles = [part.middle.assign(part=part.name, **_FIRST_NAMES) for part in verdict.parts]
    survey = Survey.of(subject) if with_shifts else Survey({}, {}, {})
    return Diagnosis(
        mechanism=verdict.mechanism,
        reason=verdict.reason,
        accuracy=record.accuracy(np.arange(task.n_classes)),
        quotient=None if verdict.quotient is None else tuple(verdict.quotient.tolist()),
        parts=_parts_table(task, verdict.parts),
        by_position=accuracy_by_position(record, of_answers),
        prefix_patching=_prefix_table(verdict.parts),
        middle_patching=pd.concat(middles, ignore_index=True) if middles else pd.DataFrame(),
        probes=probe_table(subject, probed),
        shuffling=shuffling(subject, of_answers),
        heads=head_roles(subject),
        forecast=ShiftForecast.of(subject, Extrapolation.of(subject, record, verdict.mechanism), survey),
        subject=subject,
    )


def mechanism(subject: Subject) -> str:
    subject = in_symbols.checked(subject)
    return decide(subject, SampledAnswers.of(subject)).mechanism


def measure(model: nn.Module, task: Simulation) -> dict[str, Any]:
    """A sweep's columns: the mechanism, its spans by layer, and the audit of its forecast."""
    subject = in_symbols.checked(Subject.of(model, task, effort=_SWEEP_EFFORT))
    record = SampledAnswers.of(subject)
    verdict = decide(subject, record)
    spans = [" ".join(map(str, part.spread.typical_spans)) for part in verdict.parts if part.spread]
    forecast = Extrapolation.of(subject, record, verdict.mechanism)
    usual = float((record.margins > 0).mean())
    return {"mechanism": verdict.mechanism, "spans": " / ".join(spans)} | audit(subject, forecast, usual)


def audit(subject: Simulator, forecast: Extrapolation, usual: float) -> dict[str, float]:
    """Means over the skewed token probabilities. `unchanged_error` is that of expecting `usual` accuracy."""
    shifts, rows = skewed(subject.task).values(), []
    for shifted in shifts:
        other = replace(subject, task=shifted)
        symbols = in_symbols.draw(
            other, in_symbols.rows(other, 0.2 / len(shifts), shifted.length, least=64, most=512), stream=8
        )
        actual = float(
            (in_symbols.answers(other, symbols) == in_symbols.truth(other, symbols)).float().mean()
        )
        expected = forecast.accuracy(shifted)
        rows.append([actual, expected, abs(expected - actual), abs(usual - actual)])
    names = "skewed_accuracy", "skewed_forecast", "forecast_error", "unchanged_error"
    return dict(zip(names, np.mean(rows, 0).round(4).tolist(), strict=True)) if rows else {}


def _views(task: Simulation, verdict: Verdict) -> dict[str, Classes]:
    """The state, and the quotients of it that are worth looking at."""
    views, abelian = {"state": np.arange(task.automaton.n_states)}, abelian_classes(task.automaton)
    if 0 < abelian.max() < len(abelian) - 1:
        views["abelian class"] = abelian
    if verdict.quotient is not None and not np.array_equal(verdict.quotient, abelian):
        views["tracked class"] = verdict.quotient
    return views


def _parts_table(task: Simulation, parts: list[StateDifference]) -> pd.DataFrame:
    rows = [
        (p.name, p.mechanism, p.pairs.window, len(p.pairs.base), p.follows)
        + ((p.spread.leaps, p.spread.typical_spans) if p.spread else (np.nan, None))
        + (p.evidence, spell_classes(task.automaton, p.pairs.untouched) if p.pairs.untouched.any() else "")
        for p in parts
    ]
    columns = ["part", "mechanism", "window", "pairs", "follows", "leaps", "spans", "evidence", "classes"]
    return pd.DataFrame(rows, columns=columns)


def _prefix_table(parts: list[StateDifference]) -> pd.DataFrame:
    rows = [
        (part.name, depth, prefix, spread.restored[depth, step].mean())
        for part in parts
        if (spread := part.spread)
        for depth, (step, prefix) in product(range(len(spread.restored)), enumerate(spread.prefixes))
    ]
    return pd.DataFrame(rows, columns=["part", "depth", "prefix", "restored"])
