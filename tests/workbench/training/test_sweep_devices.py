import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from workbench.training.sweeps import cluster, local
from workbench.training.sweeps.jobs import work

GRID = """
seeds = [0]
task = { kind = "automaton", automaton = "parity", length = 4 }
model = { n_layers = 1, d_model = 8, n_heads = 1, dtype = "float64" }
recipe = { steps = 2, batch_size = 4 }
"""


@pytest.fixture
def grid(tmp_path):
    (path := tmp_path / "grid.toml").write_text(GRID)
    return path


@pytest.mark.parametrize("device", ["cpu:0", "auto"])
def test_a_float64_cell_trains_on_the_cpu_of_a_mac(grid, device, monkeypatch):
    def run(self, jobs, root):
        work(jobs, root, self._devices[0])
        yield from jobs

    monkeypatch.setattr(local.LocalWorkers, "run", run)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    table = wb.sweep(grid, grid.parent / "out", device=device, diagnosis=False).table
    assert list(table.status) == ["finished"] and table.hardware[0].endswith("CPU")


def test_the_workers_of_a_machine_take_its_gpus_in_turn(monkeypatch):
    distributed = pytest.importorskip("distributed")
    addresses = [f"tcp://{host}:{port}" for port in (1, 2, 3) for host in ("first", "second")]
    worker = SimpleNamespace()
    monkeypatch.setattr(distributed, "get_client", lambda: SimpleNamespace(nthreads=lambda: addresses))
    monkeypatch.setattr(distributed, "get_worker", lambda: worker)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    chosen = []
    for worker.address in addresses:
        chosen.append(cluster._own_device("auto"))
    assert chosen == ["cuda:0", "cuda:0", "cuda:1", "cuda:1", "cuda:0", "cuda:0"]
    assert [cluster._own_device(named) for named in ("cuda:1", "cpu")] == ["cuda:1", "cpu"]


@pytest.mark.slow
def test_a_script_with_no_main_guard_is_told_so(grid):
    (script := grid.parent / "script.py").write_text("import workbench as wb\nwb.sweep('grid.toml', 'out')\n")
    done = subprocess.run([sys.executable, script], cwd=grid.parent, capture_output=True, text=True)
    assert done.returncode and '__name__ == "__main__"' in done.stderr.splitlines()[-1]
    assert "another sweep" not in done.stderr
    assert list(wb.read_sweep(grid.parent / "out").table.status) == ["pending"]
