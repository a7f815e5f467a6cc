"""Run folders: a model with its task, saved without pickles."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import torch
from pydantic_core import PydanticSerializationError, PydanticUndefined, to_jsonable_python
from torch import nn

from probes import theme
from workbench.devices import Device, resolve_device
from workbench.errors import InputError
from workbench.files import Damaged, new_folder, require_own_folder
from workbench.models.base import HookedModel, ModelConfig, Weights
from workbench.models.kinds import CONFIGS, config_type
from workbench.shipped import run_folder
from workbench.task import Task, accuracy
from workbench.training import run_files as files
from workbench.training.advice import advice
from workbench.training.modules import (
    MODULE,
    adapted_as,
    dtype_of,
    model_settings,
    require_module,
    seeded,
    weights_of,
    with_weights,
)
from workbench.training.planning import is_built_in
from workbench.training.recipe import Recipe
from workbench.training.record import CONFIG, Record


@dataclass(frozen=True, repr=False)
class Run:
    """A model and its task, with the record of its training and a row of `metrics` per block of steps."""

    model: Any
    """One of our hooked models, or a user's module."""
    task: Task
    record: Record
    metrics: pd.DataFrame = field(default_factory=lambda: files.metrics_table([]))
    folder: Path | None = None
    _snapshots: Mapping[int, Weights] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.folder.resolve().name if self.folder else self.record.task_kind

    @property
    def caveat(self) -> str | None:
        """One sentence if the run diverged or is unfinished, and otherwise None."""
        record, step = self.record, int(self.metrics["step"].iloc[-1]) if len(self.metrics) else None
        if record.accuracy is not None:
            return None
        saved = "its last save" if step is None else f"step {step:,}"
        if record.diverged_at is not None:
            return (
                f"This run diverged by step {record.diverged_at:,}, and its weights are from {saved}; "
                "train it again with a lower rate."
            )
        steps = (record.recipe or {}).get("steps", 0)
        where = (
            "before its final evaluation" if step == steps else f"at {saved}, short of its {steps:,} steps"
        )
        remedy = "; the same command resumes it" if self.folder else ""
        return f"This run is unfinished: it stopped {where}{remedy}."

    @property
    def advice(self) -> str | None:
        """What to try if the run finished without learning its task, and otherwise None."""
        return advice(self.record, self.metrics)

    def __repr__(self) -> str:
        state = "unfinished" if self.record.diverged_at is None else "diverged"
        score = state if self.record.accuracy is None else f"accuracy {self.record.accuracy:.1%}"
        kind = self.record.model.get("class", self.record.model["kind"])
        return f"Run({self.name!r}, {kind}, length {self.task.length}, {score})"

    def checkpoints(self) -> dict[int, Any]:
        """The snapshots kept during training, by step. A damaged one is left out, with a warning."""
        kept = dict(self._snapshots)
        for step, path in (files.checkpoint_paths(self.folder) if self.folder else {}).items():
            try:
                kept[step] = files.read_tensors(path)
            except Damaged as error:
                warnings.warn(f"{error}, and is left out: restore it from a copy, or delete it", stacklevel=2)
        if self.record.model["kind"] == MODULE or not isinstance(self.model, HookedModel):
            return {step: with_weights(self.model, weights) for step, weights in kept.items()}
        # A model takes its weights' memory, and an edit to it must not reach the run's.
        return {
            step: self.model.cfg.build(
                weights={name: x.detach().clone() for name, x in weights.items()}
            ).eval()
            for step, weights in kept.items()
        }

    def length_at(self, step: int) -> int:
        """The length that the run was training on at a step. Without metrics, the task's."""
        later = self.metrics["length"][self.metrics["step"] >= step]
        return int(later.iloc[0]) if len(later) else self.task.length

    def plot(self) -> go.Figure:
        """Accuracy, on held-out inputs too if there are any, and the length as a share of the full one."""
        steps, share = self.metrics["step"], self.metrics["length"] / self.task.length
        held_out, figure = "test_accuracy" in self.metrics, go.Figure()
        for column in ["train_accuracy", "test_accuracy"] if held_out else ["accuracy"]:
            figure.add_scatter(x=steps, y=self.metrics[column], name=column.replace("_", " "))
        if not held_out and (share < 1).any() and files.FULL_LENGTH in self.metrics:
            full = self.metrics[files.FULL_LENGTH]
            figure.add_scatter(x=steps, y=full, name="accuracy at full length", connectgaps=True)
        if not held_out or (share < 1).any():
            figure.add_scatter(x=steps, y=share, name="length / full length", line={"dash": "dot"})
        return theme.style(figure, f"Training of {theme.text(self.name)}", "step", "share")


def task_kind(task_type: type[Task]) -> str:
    # A subclass of one of our tasks is a task of its own, and must not reload as its parent.
    kind, inherited = vars(task_type).get("kind"), [vars(base).get("kind") for base in task_type.__mro__[1:]]
    return kind if kind and kind not in inherited else task_type.__name__


def with_settings(task: Task | type[Task], settings: Mapping[str, Any]) -> Task:
    """A task class filled with these settings, or a task with these changed."""
    if isinstance(task, type):
        return task(**settings)
    return task.replace(**settings) if settings else task


def describe(
    task: Task, model: ModelConfig | nn.Module, recipe: Recipe | None = None, **facts: Any
) -> Record:
    try:
        settings = task.model_dump(mode="json")
    except PydanticSerializationError as error:
        raise InputError(
            f"the task's settings cannot be saved ({error}): use numbers, text and tuples"
        ) from None
    return Record(
        task_kind=task_kind(type(task)),
        task=settings,
        task_sample=task_sample(task),
        model=model_settings(model),
        recipe=recipe.model_dump(mode="json") if recipe else None,
        **facts,
    )


def task_sample(task: Task) -> str | None:
    """A checksum of what a user's task draws, unless that is not repeatable."""
    found = set()
    for _ in range(0 if is_built_in(task) else 2):
        with seeded(0):
            batch = task.for_training().draw(64, torch.Generator().manual_seed(0))
        found.add(files.checksum({"tokens": batch.tokens, "targets": batch.targets}))
    return found.pop() if len(found) == 1 else None


def with_defaults(record: Record, task: Task) -> Record:
    """A record with the defaults of any settings that were added since it was written."""
    owners = {"task": type(task), "model": CONFIGS.get(record.model.get("kind", "")), "recipe": Recipe}
    filled = {}
    for group, owner in owners.items():
        if owner and (saved := getattr(record, group)):
            added = {
                name: f.default
                for name, f in owner.model_fields.items()
                if name not in saved and not f.exclude
            }
            filled[group] = saved | to_jsonable_python(
                {n: x for n, x in added.items() if x is not PydanticUndefined}
            )
    return record.replace(**filled)


def load_run(
    name: str | Path, task: Task | type[Task], device: Device = "auto", model: nn.Module | None = None
) -> Run:
    """Open a run folder or a shipped run. A task class is filled from the saved settings."""
    folder = run_folder(name)
    record = Record.read(folder)
    if isinstance(task, type):
        if record.task_kind not in map(task_kind, task.__mro__):
            raise InputError(
                f"{name} was trained on {record.task_kind}, not on {task_kind(task)}: "
                "to score it on another task, pass an instance of that task"
            )
        task = task(**record.task)
    weights = _read_weights(folder, record)
    if model is not None:
        model = with_weights(adapted_as(model, record.model), weights).to(
            resolve_device(device, dtype_of(model))
        )
        _confirm_score(model, task, record)
    elif record.model.get("kind") == MODULE:
        kind = record.model.get("class")
        raise InputError(
            f"{name} holds the weights of a {kind}, and not its code: "
            f"open it in Python with load(run, model={kind}(...)), and for a command, "
            "name a function that returns that model, as FILE.py:FUNCTION"
        )
    else:
        config = config_type(record.model.get("kind"))(**record.model, device=str(device))
        model = config.build(weights=weights).eval()
    return Run(model, task, record, _read_metrics(folder, record), folder)


def _confirm_score(model: nn.Module, task: Task, record: Record) -> None:
    """Weights also fit a module that computes something else, such as one with another number of heads."""
    if record.model.get("kind") != MODULE or record.accuracy is None:
        return
    now = describe(task, model)
    if (now.task_kind, now.task, now.task_sample) != (record.task_kind, record.task, record.task_sample):
        return
    with seeded(0):
        score = accuracy(model, task)
    # A task that is not repeatable draws other sequences, which moves the score by chance.
    if abs(score - record.accuracy) > (0.01 if now.task_sample or is_built_in(task) else 0.07):
        raise InputError(
            f"with the saved weights this module scores {score:.1%}, and the one saved scored "
            f"{record.accuracy:.1%}: pass a module with the same code and settings"
        )


def _read_weights(folder: Path, record: Record) -> dict[str, torch.Tensor]:
    if record.diverged_at is not None and not (folder / files.WEIGHTS).exists():
        raise InputError(f"{folder} diverged before any weights were saved: train it again with a lower rate")
    try:
        return files.read_tensors(folder / files.WEIGHTS)
    except Damaged as error:
        state = "unfinished " * (record.accuracy is None)
        again = (
            f"train the {state}run again with the same command" if record.recipe else "save the model again"
        )
        raise Damaged(f"{error}: {again}, or restore the file from a copy") from None


def _read_metrics(folder: Path, record: Record) -> pd.DataFrame:
    if record.accuracy is None:
        with suppress(Damaged):
            return files.metrics_table(files.read_tensors(folder / files.STATE)["metrics"].tolist())
    try:
        return files.read_metrics(folder, record)
    except Damaged as error:
        warnings.warn(
            f"{error}, so the run has no metrics: restore it from a copy, or delete it", stacklevel=2
        )
        return files.metrics_table([])


def save_run(model: nn.Module, task: Task, out: str | Path) -> Run:
    """Save a model that was made some other way, such as a construction, as a new run folder."""
    out = Path(out)
    require_module(model)
    if require_own_folder(out, CONFIG, "a run"):
        raise InputError(f"{out} holds a run already; choose a new or empty folder")
    with seeded(0):
        record = describe(task, model, accuracy=accuracy(model, task))
    with new_folder(out) as folder:
        record.write(folder)
        files.write_tensors(folder / files.WEIGHTS, weights_of(model))
    return Run(model, task, record, folder=out)
