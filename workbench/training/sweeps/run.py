"""Running a sweep: hand out what is not settled yet, and keep the tables current."""

import multiprocessing
import shutil
import warnings
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import pandas as pd
from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from workbench.errors import InputError
from workbench.files import Damaged, new_folder, read_versioned, require_own_folder
from workbench.training.record import CONFIG, Record
from workbench.training.sweeps.cluster import Cluster
from workbench.training.sweeps.jobs import SEEDS_TOGETHER, Job, Measure, is_settled, read_result
from workbench.training.sweeps.local import LocalWorkers
from workbench.training.sweeps.parcels import parcel
from workbench.training.sweeps.plan import Plan
from workbench.training.sweeps.results import (
    FORMAT_VERSION,
    MANIFEST,
    RESULTS,
    RUNS,
    SUMMARY,
    Sweep,
    read_sweep,
)
from workbench.training.sweeps.reuse import reusing


def run_sweep(
    plan: Plan,
    out: Path,
    device: str,
    scheduler: str | None,
    workers: int | None,
    measure: Measure | None,
    command: str | None,
) -> Sweep:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        # This is a worker, importing a script that has no main guard. The sweep that started it says so.
        raise SystemExit(1)
    if workers is not None and (workers < 1 or scheduler):
        raise InputError("--workers takes a positive number, and applies only without --scheduler")
    # A task that cannot be sent is refused before anything is written.
    parcel(plan.cells[0])
    started, root = _is_started(out), out / RUNS
    with closing(Cluster(scheduler, device) if scheduler else LocalWorkers(device, workers)) as pool:
        if not started:
            with new_folder(out) as folder:
                _Rows(plan, command).sweep().write(folder)
        root.mkdir(exist_ok=True)
        try:
            lock = FileLock(root / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"another sweep is running in {out}") from None
        with lock:
            plan = reusing(plan, root)
            jobs, rows = _jobs(plan, root, measure, command, pool.batches_seeds), _Rows(plan, command)
            unsettled = {name for job in jobs for name in job.run_names}
            for name in unsettled:
                _clear_if_unreadable(root / name)
            rows.read(root, [name for name in rows.by_name if name not in unsettled])
            rows.sweep().write(out)
            with tqdm(total=sum(len(job.seeds) for job in jobs), unit="run", smoothing=0) as bar:
                for job in pool.run(jobs, root):
                    rows.read(root, job.run_names)
                    rows.sweep().write(out)
                    bar.update(len(job.seeds))
    return read_sweep(out)


def _is_started(out: Path) -> bool:
    """Whether `out` holds a sweep. Its tables may be damaged or missing, since all are written anew."""
    is_ours = (out / RUNS).is_dir() and sum(
        (out / name).is_file() for name in (MANIFEST, RESULTS, SUMMARY)
    ) > 1
    if not is_ours and not require_own_folder(out, MANIFEST, "a sweep"):
        return False
    with suppress(Damaged) if is_ours else nullcontext():
        read_versioned(out / MANIFEST, "a sweep folder", FORMAT_VERSION, "choose a new or empty folder")
    return True


def _clear_if_unreadable(folder: Path) -> None:
    """Without its record, nothing says what a run's weights are."""
    try:
        Record.read(folder)
    except Damaged:
        if folder.is_dir():
            warnings.warn(f"{folder / CONFIG} is missing or damaged: training that run again", stacklevel=2)
            shutil.rmtree(folder)


def _jobs(plan: Plan, root: Path, measure: Measure | None, command: str | None, batched: bool) -> list[Job]:
    jobs = []
    for cell in plan.cells:
        seeds = tuple(seed for seed in cell.seeds if not is_settled(root, cell, seed, measure))
        size = SEEDS_TOGETHER if batched and not cell.recipe.follows_accuracy else 1
        jobs += [
            Job(cell, seeds[start : start + size], measure, command) for start in range(0, len(seeds), size)
        ]
    return jobs


class _Rows:
    """The table's rows in the file's order, each pending until its result is read."""

    def __init__(self, plan: Plan, command: str | None) -> None:
        self._plan, self._command, self._columns = plan, command, plan.columns()
        self.by_name = {
            cell.run_name(seed): {"run": cell.run_name(seed), "case": cell.case}
            | {column: cell.setting(*key) for column, key in self._columns.items()}
            | {"seed": seed, "status": "pending"}
            for cell in plan.cells
            for seed in cell.seeds
        }
        self._results: dict[str, dict[str, object]] = {}

    def read(self, root: Path, names: list[str]) -> None:
        for name in names:
            if result := read_result(root, name):
                self._results[name] = result["columns"]

    def sweep(self) -> Sweep:
        table = pd.DataFrame([row | self._results.get(name, {}) for name, row in self.by_name.items()])
        return Sweep(table, ("case", *self._columns), self._command, self._plan.text)
