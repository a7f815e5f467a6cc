"""`compare`: open runs, check that they share a task, and measure each."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from workbench.devices import Device
from workbench.diagnosis.comparison import KEYS, Comparison, Measure, follow
from workbench.diagnosis.head_matching import matched_heads
from workbench.diagnosis.result import UNDETERMINED
from workbench.errors import InputError, is_refusal
from workbench.studies import BY_TASK, load
from workbench.subject import Subject
from workbench.task import Task, accuracy
from workbench.threads import free_threads
from workbench.training.runs import Run, task_kind
from workbench.training.sweeps.results import MANIFEST, RUNS, read_sweep

Source = Run | str | Path
_SEQUENCES, _TOKENS, _EFFORT = 1000, 2**14, 0.1


@free_threads()
def compare(
    runs: Source | Iterable[Source] | Mapping[str, Source],
    measure: Measure | Mapping[str, Measure] | None = None,
    checkpoints: bool = False,
    *,
    task: Task | type[Task] | str | None = None,
    device: Device = "auto",
) -> Comparison:
    """Measure runs of one task, at their ends or at every checkpoint, and match their heads.

    Args:
        runs: runs, run folders, shipped names or sweep folders; or a dict that names them.
        measure: `measure(model, task)` gives a number, a name or a dict of those; or a dict of such
            functions. The default is the mechanism, if a study covers the task. Accuracy is always taken.
        task: a task of your own, for opening folders, as in `load`.
    """
    opened = _opened(runs, task, device)
    _require_one_task(opened)
    if measure is None:
        measure = {"mechanism": _mechanism} if next(iter(opened.values())).task.kind in BY_TASK else {}
    functions = measure if isinstance(measure, Mapping) else {_name_of(measure): measure}
    if not all(map(callable, functions.values())):
        raise InputError("measure must be a function of (model, task), or a dict of such functions")

    def columns(model: nn.Module, task: Task) -> dict[str, Any]:
        found = {"accuracy": accuracy(model, task, max(128, min(_SEQUENCES, _TOKENS // task.length)))}
        for name, function in functions.items():
            given = function(model, task)
            named = given if isinstance(given, Mapping | pd.Series) else {name: given}
            found |= {str(column): _one_value(column, value) for column, value in named.items()}
        return found

    return Comparison(follow(opened, columns, checkpoints), matched_heads(opened, checkpoints))


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "measure").replace("<lambda>", "measure")


def _one_value(column: str, value: Any) -> Any:
    if column in KEYS:
        raise InputError(f"a measure cannot be called {column!r}, which is a column already: rename it")
    with suppress(AttributeError, ValueError, RuntimeError):
        value = value.item()
    if not isinstance(value, int | float | str | None):
        raise InputError(f"the measure {column!r} gave a {type(value).__name__}: return one number or name")
    return value


def _mechanism(model: nn.Module, task: Task) -> str:
    study, subject = BY_TASK[task.kind], Subject[Task].of(model, task, effort=_EFFORT)
    try:
        if quick := study.part("diagnosis", "mechanism"):
            return str(quick(subject))
        return str(study.part("diagnosis", "examine")(subject).mechanism)
    except ValueError as error:
        if not is_refusal(error):
            raise
    return UNDETERMINED


def _opened(runs: Any, task: Any, device: Device) -> dict[str, Run]:
    def each(source: Any) -> list[Run]:
        if isinstance(source, Run):
            return [source]
        if not isinstance(source, str | Path):
            raise InputError(f"compare takes runs or their folders, and not a {type(source).__name__}")
        if not (Path(source) / MANIFEST).exists():
            return [load(source, task, device)]
        table = read_sweep(source).table
        return [
            load(Path(source) / RUNS / run, task, device)
            for run in table["run"][table["status"] == "finished"]
        ]

    if isinstance(runs, Mapping):
        groups = {name: each(source) for name, source in runs.items()}
        named = [
            (f"{name}/{run.name}" if own[1:] else str(name), run)
            for name, own in groups.items()
            for run in own
        ]
    else:
        sources = runs if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
        found = [run for source in sources for run in each(source)]
        names = [run.name if run.folder else f"seed {run.record.seed}" for run in found]
        if len(set(names)) < len(names):
            names = [str(run.folder or name) for name, run in zip(names, found, strict=True)]
        if len(set(names)) < len(names):
            names = [f"{number}: {name}" for number, name in enumerate(names)]
        named = list(zip(names, found, strict=True))
    if not named:
        raise InputError("there is no finished run to compare")
    return dict(named)


def _require_one_task(runs: Mapping[str, Run]) -> None:
    def facts(run: Run) -> dict[str, Any]:
        return {"task": task_kind(type(run.task)), **run.task.model_dump(mode="json")}

    (first, ours), *others = ((name, facts(run)) for name, run in runs.items())
    for name, theirs in others:
        if setting := next((key for key in ours if ours[key] != theirs.get(key)), None):
            both = [
                x.get("name", "one") if isinstance(x, dict) else x
                for x in (ours[setting], theirs.get(setting))
            ]
            how = f"is {both[0]!s:.40} and {both[1]!s:.40}" if both[0] != both[1] else "differs"
            raise InputError(
                f"{first} and {name} are runs on different tasks (the {setting} {how}): "
                "compare runs of one task"
            )
