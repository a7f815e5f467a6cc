"""Running jobs on this machine: a process per core, or per GPU."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import torch
from joblib import cpu_count

from workbench.devices import resolve_device
from workbench.errors import InputError
from workbench.training.graphs import STREAMS
from workbench.training.sweeps.jobs import Job, work
from workbench.training.sweeps.parcels import parcel

JOBS_PER_GPU = 6


class LocalWorkers:
    def __init__(self, device: str, workers: int | None) -> None:
        resolved = resolve_device(device)
        self.batches_seeds = resolved.type == "cuda"
        if self.batches_seeds:
            indices = range(torch.cuda.device_count()) if resolved.index is None else [resolved.index]
            self._devices = [f"cuda:{index}" for index in indices]
            self._jobs_at_once = min(max(1, workers // len(indices)), STREAMS) if workers else JOBS_PER_GPU
        else:
            self._devices = [device] * (workers or (cpu_count() if resolved.type == "cpu" else 1))
            self._jobs_at_once = 1

    def run(self, jobs: Sequence[Job], root: Path) -> Iterator[Job]:
        """Yield each job once its results are in `root`."""
        size = self._jobs_at_once
        waiting = deque(jobs[start : start + size] for start in range(0, len(jobs), size))
        context = multiprocessing.get_context("spawn")
        lifeline, holder = context.Pipe(duplex=False)

        # A pool each, because a process that crashes takes its whole pool with it.
        def new_pool() -> ProcessPoolExecutor:
            return ProcessPoolExecutor(1, context, initializer=_follow_parent, initargs=(lifeline,))

        idle = [(new_pool(), device) for device in self._devices[: len(waiting)]]
        busy: dict[Future[None], tuple[ProcessPoolExecutor, str, Sequence[Job]]] = {}
        with lifeline, holder:
            if any(started.exception() for started in [pool.submit(os.getpid) for pool, _ in idle]):
                raise InputError(
                    "the sweep's workers could not start. Each imports the main script, so that must be "
                    'a file, with wb.sweep under `if __name__ == "__main__":`'
                )
            while waiting or busy:
                while waiting and idle:
                    (pool, device), bundle = idle.pop(), waiting.popleft()
                    busy[pool.submit(_work, parcel(bundle), root, device)] = pool, device, bundle
                for future in wait(busy, return_when=FIRST_COMPLETED).done:
                    pool, device, bundle = busy.pop(future)
                    if error := future.exception():
                        for job in bundle:
                            job.record_failure(root, error)
                    idle.append((new_pool() if isinstance(error, BrokenProcessPool) else pool, device))
                    yield from bundle
            for pool, _ in idle:
                pool.shutdown()

    def close(self) -> None:
        """Nothing outlives `run`."""


def _work(jobs: bytes, root: Path, device: str) -> None:
    work(cloudpickle.loads(jobs), root, device)


def _follow_parent(lifeline: Connection) -> None:
    """End this worker when the sweep ends, however it does. A run's last save is always whole."""

    def watch() -> None:
        multiprocessing.connection.wait([lifeline])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
