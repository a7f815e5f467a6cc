"""The table of studies, and the entry points that dispatch on it. A study is imported when first used.

A study's folder offers what applies to it, under these names:

    task.TASK                        its `Task` class
    chapter.chapter()                its page of the report; `chapter(load)` to use others' runs
    chapter.run_chapter(run)         a page on a user's run
    diagnosis.examine(subject)       its `Diagnosis`; `Unsupported` if it cannot read the model or the task
    diagnosis.mechanism(subject)     the verdict as a short name, where `examine` is slow or wordy
    diagnosis.measure(model, task)   a dict of extra columns for sweep tables
    command.main(arguments)          its own command, if the table names one
"""

from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.errors import InputError, Unsupported, is_refusal, unknown
from workbench.user_code import load_task

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from workbench.devices import Device
    from workbench.diagnosis import Diagnosis
    from workbench.task import Task
    from workbench.training.runs import Run
    from workbench.training.sweeps.results import Sweep


@dataclass(frozen=True)
class Study:
    name: str
    task: str | None = None
    command: tuple[str, str] | None = None
    """The name and help line of its command."""

    def part(self, module: str, name: str) -> Any:
        """One of the things that a study may offer, or None."""
        path = f"workbench.{self.name}.{module}"
        return getattr(import_module(path), name, None) if find_spec(path) else None


STUDIES = {
    study.name: study
    for study in (
        Study("counting", task="counting"),
        Study("automata", task="automaton", command=("automaton", "print an automaton's algebra")),
        Study("rasp", task="rasp"),
        Study("turing", command=("turing", "run a Turing machine on a transformer")),
        Study("binding", task="binding"),
        Study("decompiler"),
    )
}
BY_TASK = {study.task: study for study in STUDIES.values() if study.task}
TASK_KINDS = (*BY_TASK, "examples")


def task_type(kind: str) -> "type[Task]":
    if kind not in TASK_KINDS:
        raise unknown("task", kind, TASK_KINDS)
    study = BY_TASK.get(kind)
    found: type[Task] = study.part("task", "TASK") if study else import_module("workbench.examples").Examples
    return found


def load(
    run: str | Path,
    task: "Task | type[Task] | str | None" = None,
    device: "Device" = "auto",
    model: "nn.Module | None" = None,
) -> "Run":
    """Open a run folder or a shipped run.

    For a task of your own, pass it, its class or "FILE.py:TASK" as `task`. For a module of your own, pass
    one of the same shape as `model`: a copy of it gets the saved weights.
    """
    task = load_task(task) if isinstance(task, str) else task
    from workbench.shipped import run_folder
    from workbench.training.record import Record

    kind = Record.read(run_folder(run)).task_kind
    if task is None and kind not in TASK_KINDS:
        raise InputError(
            f"{run} was trained on {kind!r}, which is not built in: "
            f"pass --task FILE.py:{kind}, or in Python load(run, task=...)"
        )
    from workbench.training.runs import load_run

    return load_run(run, task_type(kind) if task is None else task, device, model)


def zoo() -> "pd.DataFrame":
    """The shipped runs, with their accuracy and the command that made each."""
    import pandas as pd

    from workbench.shipped import DATA, shipped_names
    from workbench.training.record import Record

    records = {name: Record.read(DATA / "runs" / name) for name in shipped_names()}
    rows = [
        (name, BY_TASK[r.task_kind].name, r.accuracy, r.task["length"], r.model["kind"], r.command, r.note)
        for name, r in records.items()
    ]
    return pd.DataFrame(rows, columns=["name", "study", "accuracy", "length", "model", "command", "note"])


def diagnose(model: "nn.Module", task: "Task", seed: int = 0, effort: float = 1.0) -> "Diagnosis":
    """Measure any module on any task, and name its algorithm where one of the studies can.

    `effort` scales the number of sequences used. The model comes back as it was.
    """
    from workbench.diagnosis import Diagnosis
    from workbench.subject import Subject
    from workbench.threads import free_threads

    refusal = None
    with free_threads():
        subject: Subject[Task] = Subject.of(model, task, seed, effort)
        if task.kind in BY_TASK:
            try:
                found: Diagnosis = BY_TASK[task.kind].part("diagnosis", "examine")(subject)
                return found
            except ValueError as error:
                if not is_refusal(error):
                    raise
                refusal = str(error)
    return Diagnosis(subject=subject, refusal=refusal)


def sweep(
    file: str | Path,
    out: str | Path,
    *,
    task: "Task | type[Task] | str | None" = None,
    device: "Device" = "auto",
    scheduler: str | None = None,
    workers: int | None = None,
    diagnosis: bool = True,
    command: str | None = None,
) -> "Sweep":
    """Train every run of a sweep file that `out` does not hold yet, and tabulate them all.

    Runs go to `workers` local processes, or to the Dask cluster at `scheduler`. With a task of your own as
    `task` (it, its class or "FILE.py:TASK"), the file's `[task]` table holds that task's settings.
    """
    task = load_task(task) if isinstance(task, str) else task
    from workbench.training.sweeps.plan import read_plan
    from workbench.training.sweeps.run import run_sweep

    plan = read_plan(file, task_type, task)
    return run_sweep(
        plan, Path(out), str(device), scheduler, workers, _measure if diagnosis else None, command
    )


def _measure(model: "nn.Module", task: "Task") -> dict[str, Any]:
    method = BY_TASK[task.kind].part("diagnosis", "measure") if task.kind in BY_TASK else None
    with suppress(Unsupported):
        return method(model, task) if method else {}
    return {}
