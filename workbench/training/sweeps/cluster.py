"""Running jobs on a Dask cluster. Runs travel as bytes, so workers need not share a disk."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import cloudpickle
import torch

from workbench.devices import resolve_device
from workbench.errors import InputError
from workbench.files import new_folder, write_file
from workbench.training.sweeps.jobs import Job, result_path, work
from workbench.training.sweeps.parcels import parcel

CONNECT_SECONDS = 5
Files = dict[str, bytes]


class Cluster:
    def __init__(self, address: str, device: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise InputError(
                "a scheduler needs Dask: install this package with its `cluster` extra"
            ) from None
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
        self._device = device
        try:
            # The workers' hardware counts, not this machine's. A cluster that scales up may have none yet.
            kinds = set(self._client.run(_device_type, device).values())
        except InputError:
            self.close()
            raise
        self.batches_seeds = kinds == {"cuda"} if kinds else device.startswith("cuda")

    def run(self, jobs: Sequence[Job], root: Path) -> Iterator[Job]:
        """Yield each job once its results are in `root`. Dask gives a dead worker's jobs to another."""
        from distributed import as_completed

        submit = self._client.submit
        futures = {
            submit(_work_remotely, parcel(job), _pack(job, root), self._device, pure=False): job
            for job in jobs
        }
        for future in as_completed(futures, loop=self._client.loop):
            job = futures.pop(future)
            if future.cancelled():
                raise InputError("lost the Dask scheduler; the same command again picks up from here")
            if error := future.exception():
                job.record_failure(root, error)
            else:
                _unpack(future.result(), root)
            future.release()
            yield job

    def close(self) -> None:
        self._client.close()


def _device_type(device: str) -> str:
    return resolve_device(device).type


def _own_device(device: str) -> str:
    """Unless a GPU is named, the workers of one machine take its GPUs in turn."""
    from distributed import get_client, get_worker
    from distributed.comm import get_address_host

    if resolve_device(device) != torch.device("cuda") or torch.cuda.device_count() == 1:
        return device
    own = get_worker().address
    beside = [other for other in get_client().nthreads() if get_address_host(other) == get_address_host(own)]
    return f"cuda:{sorted(beside).index(own) % torch.cuda.device_count()}"


def _work_remotely(sent: bytes, files: Files, device: str) -> Files:
    job = cloudpickle.loads(sent)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        _unpack(files, root)
        work([job], root, _own_device(device))
        return _pack(job, root)


def _pack(job: Job, root: Path) -> Files:
    """Run folders without their locks, and then the results, which mark the runs as done."""
    paths = [path for name in job.run_names for path in (root / name).rglob("[!.]*")]
    paths += [result_path(root, name) for name in job.run_names]
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def _unpack(files: Files, root: Path) -> None:
    for top, names in groupby(files, key=lambda name: name.partition("/")[0]):
        if top in files:
            write_file(root / top, files[top])
            continue
        with new_folder(root / top) as folder:
            for name in names:
                path = folder / name.partition("/")[2]
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(files[name])
            # What is there is the earlier state of this run, which the worker carried on from.
            shutil.rmtree(root / top, ignore_errors=True)
