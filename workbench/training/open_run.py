"""One seed's run folder while it trains."""

import warnings
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from workbench.errors import InputError
from workbench.files import Damaged, new_folder, require_own_folder
from workbench.models.base import Weights
from workbench.task import Task
from workbench.training import run_files as files
from workbench.training.record import CONFIG, Record
from workbench.training.runs import with_defaults

LOCK = ".lock"


class OpenRun:
    """A run is resumable from its state file alone, which is replaced in one step and written last.

    Without one it starts from `weights`, where it goes on from a finished run, or else from the beginning.
    """

    def __init__(self, folder: Path | None, record: Record, task: Task) -> None:
        self.folder, self.record = folder, record
        self.metrics: list[list[float]] = []
        self.state: dict[str, Tensor] = {}
        self.weights: dict[str, Tensor] = {}
        self.snapshots: dict[int, Weights] = {}
        """The checkpoints of a run without a folder."""
        self._lock: FileLock | None = None
        if folder is None:
            return
        if not require_own_folder(folder, CONFIG, "a run"):
            with new_folder(folder) as fresh:
                record.write(fresh)
        found = Record.read(folder)
        # A run that failed before its first save holds nothing to protect.
        begun = found.accuracy is not None or (folder / files.WEIGHTS).exists()
        if begun and (difference := record.difference(with_defaults(found, task))):
            raise InputError(f"{folder} holds another run ({difference}); choose a new or empty folder")
        final = self._read(folder / files.WEIGHTS) if found.accuracy is not None else {}
        if final and not record.is_longer(found):
            self.record = found
            return
        self._lock = FileLock(folder / LOCK, timeout=0)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(f"another process is training in {folder}") from None
        if begun:
            self._resume(folder, found, final)
        self.record.write(folder)

    @property
    def finished(self) -> bool:
        return self.record.accuracy is not None

    @property
    def step(self) -> int:
        return int(self.metrics[-1][0]) if self.metrics else self.record.continued_from

    def save(self, weights: Weights, state: dict[str, Tensor]) -> None:
        if self.folder:
            table = files.metrics_table(self.metrics)
            files.write_tensors(self.folder / files.WEIGHTS, weights)
            files.write_metrics(self.folder, table)
            metrics = torch.tensor(table.to_numpy(float))
            files.write_tensors(self.folder / files.STATE, state | {"metrics": metrics})

    def snapshot(self, weights: Weights, step: int) -> None:
        if self.folder:
            (self.folder / files.CHECKPOINTS).mkdir(exist_ok=True)
            files.write_tensors(files.checkpoint_path(self.folder, step), weights)
        else:
            self.snapshots[step] = weights

    def end(self, *, accuracy: float | None = None, diverged_at: int | None = None) -> None:
        self.record = self.record.replace(accuracy=accuracy, diverged_at=diverged_at)
        if self.folder:
            self.record.write(self.folder)
            (self.folder / files.STATE).unlink(missing_ok=True)

    def close(self) -> None:
        if self._lock and self.folder:
            self._lock.release()
            if self.finished:
                (self.folder / LOCK).unlink(missing_ok=True)

    def _resume(self, folder: Path, found: Record, final: dict[str, Tensor]) -> None:
        """Take up the latest of what is whole: the final weights, the state, or those it went on from."""
        start, state = found.continued_from, folder / files.STATE
        try:
            rows = files.read_metrics(folder, found).to_numpy(float).tolist()
        except Damaged:
            rows = []
        if final:
            start = int(rows[-1][0]) if rows else found.stopped_at or (found.recipe or {})["steps"]
        self.record = self.record.replace(continued_from=start, note=found.note)
        if final:
            self.snapshot(final, self.step)
        elif found.accuracy is None and found.diverged_at is None and state.exists():
            self.state = self._read(state)
        if self.state:
            self.metrics = self.state.pop("metrics").tolist()
            return
        self.weights = self._read(files.checkpoint_path(folder, start)) if start else {}
        self.record = self.record.replace(continued_from=start if self.weights else 0)
        self.metrics = [row for row in rows if row[0] <= self.record.continued_from]
        later = [path for step, path in files.checkpoint_paths(folder).items() if step > self.step]
        if found.diverged_at is not None and not self.weights:
            later += [folder / files.WEIGHTS, folder / files.METRICS]
        for path in (state, *later):
            path.unlink(missing_ok=True)

    def _read(self, path: Path) -> dict[str, Tensor]:
        try:
            return files.read_tensors(path)
        except Damaged as error:
            warnings.warn(f"{error}: training again to rebuild it", stacklevel=2)
            return {}
