"""One seed's run folder while it trains."""

from pathlib import Path

import pandas as pd
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from workbench.errors import InputError
from workbench.files import new_folder, require_own_folder
from workbench.models.base import Weights
from workbench.training import runs
from workbench.training.record import CONFIG, Record

STATE, LOCK = "training.safetensors", ".lock"


class OpenRun:
    """A run is resumable from its state file alone, which is replaced in one step and written last."""

    def __init__(self, folder: Path | None, record: Record) -> None:
        self.folder, self.record = folder, record
        self.metrics: list[list[float]] = []
        self.state: dict[str, Tensor] = {}
        self._lock: FileLock | None = None
        if folder is None:
            return
        if not require_own_folder(folder, CONFIG, "a run"):
            with new_folder(folder) as fresh:
                record.write(fresh)
        found = Record.read(folder)
        # A run that failed before its first save holds nothing to protect.
        begun = found.accuracy is not None or (folder / runs.WEIGHTS).exists()
        if begun and (difference := record.difference(found)):
            raise InputError(f"{folder} holds another run ({difference}); choose a new or empty folder")
        self.record = found if found.accuracy is not None else record
        if not self.finished:
            self._resume(folder)

    @property
    def finished(self) -> bool:
        return self.record.accuracy is not None

    @property
    def step(self) -> int:
        return int(self.metrics[-1][0]) if self.metrics else 0

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.metrics, columns=runs.METRIC_COLUMNS).astype({"step": int, "length": int})

    def save(self, weights: Weights, state: dict[str, Tensor]) -> None:
        if self.folder:
            self._write_model(self.folder, weights)
            metrics = torch.tensor(self.metrics, dtype=torch.float64)
            runs.write_tensors(self.folder / STATE, state | {"metrics": metrics})

    def snapshot(self, weights: Weights) -> None:
        if self.folder:
            (self.folder / runs.CHECKPOINTS).mkdir(exist_ok=True)
            runs.write_tensors(self.folder / runs.CHECKPOINTS / f"{self.step:08}.safetensors", weights)

    def finish(self, weights: Weights, accuracy: float) -> None:
        self.record = self.record.replace(accuracy=accuracy)
        if self.folder:
            self._write_model(self.folder, weights)
            self.record.write(self.folder)
            (self.folder / STATE).unlink(missing_ok=True)

    def close(self) -> None:
        if self._lock and self.folder:
            self._lock.release()
            if self.finished:
                (self.folder / LOCK).unlink(missing_ok=True)

    def _resume(self, folder: Path) -> None:
        self._lock = FileLock(folder / LOCK, timeout=0)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(f"another process is training in {folder}") from None
        self.record.write(folder)
        if (folder / STATE).exists():
            self.state = runs.read_tensors(folder / STATE)
            self.metrics = self.state.pop("metrics").tolist()

    def _write_model(self, folder: Path, weights: Weights) -> None:
        runs.write_tensors(folder / runs.WEIGHTS, weights)
        runs.write_metrics(folder, self.table())
