"""Run folders: a model with its task, saved without pickles."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from probes import theme
from workbench.devices import Device, resolve_device
from workbench.errors import InputError
from workbench.files import csv_text, new_folder, require_own_folder, write_file
from workbench.models.base import HookedModel, ModelConfig
from workbench.models.kinds import config_type
from workbench.shipped import run_folder
from workbench.task import Task, accuracy
from workbench.training.recipe import Recipe
from workbench.training.record import CONFIG, Record

WEIGHTS, METRICS, CHECKPOINTS = "model.safetensors", "metrics.csv", "checkpoints"
METRIC_COLUMNS = ["step", "length", "loss", "accuracy", "seconds"]


@dataclass(frozen=True, repr=False)
class Run:
    """A model and its task, with the record of its training and a row of `metrics` per block of steps."""

    model: Any
    """One of our hooked models, or a user's module."""
    task: Task
    record: Record
    metrics: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=METRIC_COLUMNS))
    folder: Path | None = None

    @property
    def name(self) -> str:
        return self.folder.resolve().name if self.folder else self.record.task_kind

    def __repr__(self) -> str:
        score = "unfinished" if self.record.accuracy is None else f"accuracy {self.record.accuracy:.1%}"
        return f"Run({self.name!r}, {self.model.cfg.kind}, length {self.task.length}, {score})"

    def checkpoints(self) -> dict[int, HookedModel]:
        """The snapshots kept during training, by step."""
        files = sorted(self.folder.glob(f"{CHECKPOINTS}/*.safetensors")) if self.folder else []
        return {int(file.stem): self.model.cfg.build(weights=read_tensors(file)).eval() for file in files}

    def plot(self) -> go.Figure:
        """Training accuracy, and the curriculum's length as a share of the full one."""
        steps, share = self.metrics["step"], self.metrics["length"] / self.task.length
        figure = go.Figure(go.Scatter(x=steps, y=self.metrics["accuracy"], name="accuracy"))
        figure.add_scatter(x=steps, y=share, name="length / full length", line={"dash": "dot"})
        return theme.style(figure, f"Training of {theme.text(self.name)}", "step", "share")


def task_kind(task_type: type[Task]) -> str:
    # A subclass of one of our tasks is a task of its own, and must not reload as its parent.
    return vars(task_type).get("kind") or task_type.__name__


def with_settings(task: Task | type[Task], settings: Mapping[str, Any]) -> Task:
    """A task class filled with these settings, or a task with these changed."""
    if isinstance(task, type):
        return task(**settings)
    return task.replace(**settings) if settings else task


def describe(task: Task, config: ModelConfig, recipe: Recipe | None = None, **facts: Any) -> Record:
    return Record(
        task_kind=task_kind(type(task)),
        task=task.model_dump(mode="json"),
        model=config.model_dump(mode="json"),
        recipe=recipe.model_dump(mode="json") if recipe else None,
        **facts,
    )


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from None


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    write_file(path, save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}))


def read_metrics(folder: Path) -> pd.DataFrame:
    return (
        pd.read_csv(folder / METRICS) if (folder / METRICS).exists() else pd.DataFrame(columns=METRIC_COLUMNS)
    )


def write_metrics(folder: Path, metrics: pd.DataFrame) -> None:
    write_file(folder / METRICS, csv_text(metrics))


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
    weights = read_tensors(folder / WEIGHTS)
    if model is None:
        model = config_type(record.model.get("kind"))(**record.model, device=str(device)).build(
            weights=weights
        )
    else:
        model = copy.deepcopy(model).to(resolve_device(device))
        model.load_state_dict(weights)
    return Run(model.eval(), task, record, read_metrics(folder), folder)


def save_run(model: HookedModel, task: Task, out: str | Path) -> Run:
    """Save a model that was made some other way, such as a construction, as a new run folder."""
    out = Path(out)
    if require_own_folder(out, CONFIG, "a run"):
        raise InputError(f"{out} holds a run already; choose a new or empty folder")
    record = describe(task, model.cfg, accuracy=accuracy(model, task))
    with new_folder(out) as folder:
        record.write(folder)
        write_tensors(folder / WEIGHTS, model.state_dict())
    return Run(model, task, record, folder=out)
