"""A worker's part of a sweep: train some seeds of a cell, score them, and write each run's result."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.devices import keep_freed_memory, resolve_device
from workbench.errors import InputError
from workbench.files import Damaged, read_versioned, write_json
from workbench.task import Task, accuracy
from workbench.training.graphs import between_captures
from workbench.training.loop import Diverged, train_together
from workbench.training.modules import seeded
from workbench.training.record import Record
from workbench.training.run_files import WEIGHTS, read_tensors
from workbench.training.runs import Run
from workbench.training.sweeps.plan import Cell
from workbench.training.sweeps.results import FORMAT_VERSION

Measure = Callable[[nn.Module, Task], dict[str, Any]]
SEEDS_TOGETHER = 32


@dataclass(frozen=True)
class Job:
    cell: Cell
    seeds: tuple[int, ...]
    measure: Measure | None
    command: str | None

    @property
    def run_names(self) -> list[str]:
        return [self.cell.run_name(seed) for seed in self.seeds]

    def record(self, root: Path, seed: int, columns: dict[str, Any]) -> None:
        result = {"shifts": self.cell.shifts, "diagnosed": self.measure is not None, "columns": columns}
        write_json(result_path(root, self.cell.run_name(seed)), {"format_version": FORMAT_VERSION, **result})

    def record_failure(self, root: Path, error: BaseException) -> None:
        """Mark as failed every seed that is not settled."""
        for seed in self.seeds:
            if not is_settled(root, self.cell, seed, self.measure):
                self.record(root, seed, {"status": "failed", "error": _one_line(error)})


def result_path(root: Path, run_name: str) -> Path:
    return root / f"{run_name}.json"


def read_result(root: Path, run_name: str) -> dict[str, Any] | None:
    """A run's row, or None if that is missing or damaged: scoring the run again rebuilds it."""
    try:
        result = read_versioned(result_path(root, run_name), "a sweep's runs", FORMAT_VERSION)
    except Damaged:
        return None
    return result if {"shifts", "diagnosed", "columns"} <= result.keys() else None


def is_settled(root: Path, cell: Cell, seed: int, measure: Measure | None) -> bool:
    """Whether a run needs no more work. One that diverged would do so again; one that failed might not."""
    folder, result = root / cell.run_name(seed), read_result(root, cell.run_name(seed))
    if result is None or result["columns"]["status"] != "finished":
        return result is not None and result["columns"]["status"] == "diverged" and folder.is_dir()
    try:
        read_tensors(folder / WEIGHTS)
        is_whole = Record.read(folder).accuracy is not None
    except Damaged:
        return False
    return is_whole and result["shifts"] == cell.shifts and bool(result["diagnosed"] or measure is None)


def work(jobs: Sequence[Job], root: Path, device: str) -> None:
    """Do jobs side by side: a GPU overlaps their small kernels, each job being on its own stream."""
    torch.set_num_threads(1)
    keep_freed_memory()
    if (resolved := resolve_device(device)).type == "cuda" and resolved.index is not None:
        torch.cuda.set_device(resolved)

    def train(job: Job) -> dict[int, Run | Diverged]:
        cell, folders = job.cell, {seed: root / job.cell.run_name(seed) for seed in job.seeds}
        # Not `resolved`: what "auto" means depends on the cell's dtype.
        return train_together(cell.task, cell.config, cell.recipe, folders, device, command=job.command)

    with ThreadPoolExecutor(len(jobs), initializer=torch.set_num_threads, initargs=(1,)) as threads:
        trainings = [threads.submit(train, job) for job in jobs]
    for job, training in zip(jobs, trainings, strict=True):
        try:
            for seed, outcome in training.result().items():
                # A Dask worker's other threads may still be training.
                with between_captures, seeded(0):
                    job.record(root, seed, _score(outcome, job))
        except Exception as error:
            job.record_failure(root, error)


def _score(run: Run | Diverged, job: Job) -> dict[str, Any]:
    if isinstance(run, Diverged):
        return {"status": "diverged", "error": str(run)}
    columns: dict[str, Any] = {"status": "finished", "steps": None, "seconds": None}
    if len(run.metrics):
        columns |= {
            "steps": int(run.metrics["step"].iloc[-1]),
            "seconds": float(run.metrics["seconds"].iloc[-1]),
        }
    columns |= {"hardware": run.record.hardware, "accuracy": run.record.accuracy}
    columns["sequence_accuracy"] = accuracy(run.model, run.task, whole=True)
    for name, changes in job.cell.shifts.items():
        try:
            columns[f"accuracy_{name}"] = accuracy(run.model, run.task.vary(**changes))
        except InputError:
            # Learned positions cannot read a longer input, so there is no figure to give.
            columns[f"accuracy_{name}"] = None
    try:
        return columns | (job.measure(run.model, run.task) if job.measure else {})
    except Exception as error:
        return columns | {"status": "failed", "error": f"diagnosis: {_one_line(error)}"}


def _one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
