"""The figures of docs/failures.md: how well `predict` does, and an audit of printed accuracies."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import workbench as wb
from workbench.automata.diagnosis.forecast import skewed
from workbench.diagnosis.evidence.shifts import CONTRADICTED, UNCHECKED
from workbench.failures.predictor import Match
from workbench.failures.trials import joined
from workbench.files import write_json
from workbench.task import answers

PREDICTED = ("parity-100", "grid9-100", "d8-32", "flipflop-100", "a5-16")
LEAST_ON_PARITY, LEAST_MEAN = Match(0.95, 0.95), Match(0.55, 0.75)
TOLERANCE, STRETCHES = 0.05, (1.5, 3, 4, 6, 8)
_FRESH_SEED, _SEQUENCES = 987_654, 2000
# The variant of the task, the member that gives the figure, the figure, and how it is marked.
Figures = Iterator[tuple[str, wb.Task, str, float, str]]


def predictions() -> int:
    print("| Run | Mistakes | Matched | Predicted mistakes that are real |\n|---|---|---|---|")
    matches = []
    for name in PREDICTED:
        run = wb.load(name, device="cpu")
        assert isinstance(run.task, wb.automata.Simulation)
        batches = [task.sample(500, _FRESH_SEED, "cpu") for task in skewed(run.task).values()]
        batch = joined(batches)
        given, expected = (
            answers(run.model, run.task, batch),
            wb.diagnose(run.model, run.task).predict(batch.tokens),
        )
        matches.append(match := Match.of(batch.targets, given, expected))
        print(f"| `{name}` | {(given != batch.targets).sum():,} | {match.matched:.1%} | {match.real:.1%} |")
    mean = np.mean(matches, 0)
    print(f"| Mean | | {mean[0]:.1%} | {mean[1]:.1%} |")
    return int((np.less(matches[0], LEAST_ON_PARITY) | (mean < LEAST_MEAN)).any())


def _of_shifts(diagnosis: wb.Diagnosis, task: wb.Task) -> Figures:
    shifts = task.shifts()
    for row in diagnosis.shifts.dropna(subset="measured").itertuples():
        yield row.shift, shifts[row.shift], "shifts.measured", row.measured, ""
        yield row.shift, shifts[row.shift], "shifts.forecast", row.forecast, row.status


def _of_automaton(diagnosis: Any, task: Any) -> Figures:
    """At probabilities and lengths that the diagnosis did not try."""
    rng, size = np.random.default_rng(0), task.automaton.n_symbols
    odds = [rng.dirichlet(np.full(size, evenness)).round(4).tolist() for evenness in (2, 1, 1, 0.3, 0.3)]
    changes = [{"probabilities": one} for one in odds] + [{"length": int(k * task.length)} for k in STRETCHES]
    for change in [*changes, *({"probabilities": one, "length": 3 * task.length} for one in odds[:1])]:
        if (varied := task.vary(**change)).length <= diagnosis.forecast.longest:
            yield str(change), varied, "forecast.accuracy", diagnosis.forecast.accuracy(varied), ""


def _of_counting(diagnosis: Any, task: Any) -> Figures:
    changes = [{"density": x} for x in (0.1, 0.9)] + [
        {"length": int(k * task.length)} for k in (2, *STRETCHES[1:])
    ]
    for change in changes:
        if (forecast := diagnosis.forecast(**change)).accuracy is not None:
            yield str(change), task.vary(**change), "forecast().measured", forecast.measured, ""
            yield str(change), task.vary(**change), "forecast().accuracy", forecast.accuracy, forecast.status


def _audited(folder: Path) -> list[dict[str, Any]]:
    run, rows, truths = wb.load(folder, device="cpu"), [], dict[str, float]()
    diagnosis = wb.diagnose(run.model, run.task)
    further = _of_automaton if run.task.kind == "automaton" else _of_counting
    for shift, task, member, figure, status in (
        *_of_shifts(diagnosis, run.task),
        *further(diagnosis, run.task),
    ):
        if shift not in truths:
            truths[shift] = round(wb.accuracy(run.model, task, _SEQUENCES, _FRESH_SEED), 4)
        shown = None if math.isnan(figure) else round(figure, 4)
        facts = {"figure": shown, "status": status, "independent": truths[shift]}
        rows.append({"run": folder.name, "task": run.task.kind, "shift": shift, "member": member} | facts)
    return rows


def summarised(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each member that gives figures. The error is over those that are not marked."""
    given = rows["figure"].notna()
    marked = rows["status"].isin([CONTRADICTED, UNCHECKED])
    error = (rows["figure"] - rows["independent"]).abs().where(~marked)
    columns = {"figures": given, "NaN": ~given, "marked": marked, "over 5 points": error > TOLERANCE}
    by = [rows["task"], rows["member"]]
    return pd.DataFrame(columns).groupby(by).sum().assign(worst=error.groupby(by).max())


def audit(sweeps: list[Path], out: Path) -> int:
    folders = [folder for sweep in sweeps for folder in sorted(sweep.glob("runs/*/"))]
    rows = [row for folder in folders for row in _audited(folder)]
    commands = [
        f"python -m workbench sweep data/sweeps/forecasts-{name}.toml --out {name} --no-diagnosis"
        for name in (sweep.name for sweep in sweeps)
    ]
    commands.append(f"python -m benchmarks forecasts {' '.join(x.name for x in sweeps)} --out {out}")
    write_json(out, {"format_version": 1, "command": " && ".join(commands), "figures": rows})
    table = summarised(pd.DataFrame(rows))
    print(f"{len(folders)} models\n{table}")
    return int(table["over 5 points"].any())
