import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch

import workbench as wb
from workbench.__main__ import main
from workbench.shipped import DATA
from workbench.studies import task_type
from workbench.training.learner import Learner
from workbench.training.sweeps import cluster, local
from workbench.training.sweeps.jobs import work
from workbench.training.sweeps.plan import read_plan

FILE = """
seeds = [0, 1, 2]
[task]
kind = "counting"
length = 12
regions = 2
[model]
d_model = 8
positions = ["none", "learned"]
[recipe]
steps = 10
batch_size = 8
curriculum = "fixed"
[shifts]
longer = { length = 14 }
"""
LONGER = FILE.replace("steps = 10", "steps = 300")


def written(folder, text=FILE):
    (folder / "grid.toml").write_text(text, encoding="utf-8")
    return folder / "grid.toml"


@pytest.fixture
def in_process(monkeypatch):
    """Workers without the seconds that a new process takes to start."""

    def run(self, jobs, root):
        for job in jobs:
            work([job], root, "cpu")
            yield job

    monkeypatch.setattr(local.LocalWorkers, "run", run)


def sweep(file, out, **options):
    return wb.sweep(file, out, **{"device": "cpu", "diagnosis": False} | options)


def test_the_table_has_every_run_and_each_cells_median_and_best(tmp_path, in_process):
    result = sweep(written(tmp_path), tmp_path / "out")
    table = result.table
    assert list(zip(table["positions"], table["seed"], strict=True)) == [
        (positions, seed) for positions in ("none", "learned") for seed in range(3)
    ]
    run = wb.load(tmp_path / "out" / "runs" / table["run"][1])
    assert table["accuracy_longer"][1] == pytest.approx(
        wb.accuracy(run.model, run.task.vary(length=14)), abs=1e-5
    )
    assert table["accuracy_longer"][3:].isna().all()
    _, median, best = sorted(table["accuracy"][:3])
    assert list(result.cells.loc[0, ["median_accuracy", "best_accuracy"]]) == [median, best]
    assert "accuracy_longer is empty for 3 runs" in str(result)
    assert len(result.plot().data[0].x) == 6


def test_a_sweep_finds_an_automaton_beside_its_file_and_names_the_best_run(tmp_path, in_process, capsys):
    (tmp_path / "door.csv").write_text("state,wait,push\n->shut,shut,open\nopen,open,shut\n")
    text = """
    task = { kind = "automaton", automaton = "door.csv", length = 4 }
    model = { n_layers = 1, d_model = 16 }
    recipe.steps = [1, 150]
    cases = [{ name = "-2 layers" }]
    """
    assert (
        main(["sweep", str(written(tmp_path, text)), "--out", str(tmp_path / "out"), "--no-diagnosis"]) == 0
    )
    result = wb.read_sweep(tmp_path / "out")
    assert (result.best["steps"], result.best["case"]) == (150, "-2 layers")
    folder = capsys.readouterr().out.splitlines()[-1].split()[1]
    assert wb.load(folder).record.recipe["steps"] == 150


def test_failures_are_recorded_and_only_they_are_tried_again(tmp_path, in_process, monkeypatch):
    text = FILE.replace('["none", "learned"]', '"none"').replace(
        "steps = 10", "steps = 30\nlr = [1e-3, 1e30]"
    )
    trained, draw = [], Learner.draw

    def fails_once(self, *given):
        trained.append(self.seeds[0])
        if trained[-1] == 1 and trained.count(1) == 1:
            raise MemoryError("no room")
        return draw(self, *given)

    monkeypatch.setattr(Learner, "draw", fails_once)
    table = sweep(written(tmp_path, text), tmp_path / "out").table
    assert list(table["status"]) == ["finished", "failed", "finished"] + ["diverged"] * 3
    assert table["error"][1] == "MemoryError: no room"
    before = len(trained)
    assert list(sweep(tmp_path / "grid.toml", tmp_path / "out").table["status"][:3]) == ["finished"] * 3
    assert set(trained[before:]) == {1}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds =", "seed =", "did you mean 'seeds'"),
        ("d_model", "d_modle", "did you mean 'd_model'"),
        ("steps = 10", "Steps = 10", "did you mean 'steps'"),
        ("{ length", "{ lenght", "did you mean 'length'"),
        ('"counting"', '"countin"', "did you mean 'counting'"),
        ("d_model = 8", "d_model = 8\nn_heads = [1, 16]", "16 heads do not fit"),
        ("d_model = 8", "d_model = 100000", "the limit is"),
        ("d_model = 8", "d_model = []", "nothing to run"),
        ("d_model = 8", "d_model = ", "line 8"),
        (
            "d_model = 8",
            f"d_model = {list(range(8, 200))}\nd_mlp = {list(range(99))}",
            "more than 10,000 cells",
        ),
        ("[0, 1, 2]", "[" * 5000, "not valid TOML"),
    ],
    ids=range(11),
)
def test_a_bad_file_gets_one_line_before_anything_is_written(tmp_path, old, new, message):
    with pytest.raises(wb.InputError, match=message) as caught:
        sweep(written(tmp_path, FILE.replace(old, new)), tmp_path / "out")
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "out").exists()


def test_a_list_valued_setting_is_told_from_an_axis(tmp_path):
    text = 'task = { kind = "automaton", automaton = "parity", probabilities = [0.9, 0.1] }'
    with pytest.raises(wb.InputError, match=r"write \[\["):
        read_plan(written(tmp_path, text), task_type)
    (cell,) = read_plan(written(tmp_path, text.replace("[", "[[").replace("]", "]]")), task_type).cells
    assert cell.task.probabilities == (0.9, 0.1)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    clean = read_plan(written(tmp_path), task_type)
    assert read_plan(written(tmp_path, "\ufeff" + FILE.replace("\n", "\r\n")), task_type) == clean


def test_a_missing_device_or_scheduler_is_refused_first(tmp_path, monkeypatch):
    with pytest.raises(wb.InputError, match="is not available"):
        sweep(written(tmp_path), tmp_path / "out", device=f"cuda:{torch.cuda.device_count()}")
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    with closing(socket.socket()) as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(wb.InputError, match="cannot reach a Dask scheduler"):
            sweep(written(tmp_path), tmp_path / "out", scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(DATA.glob("sweeps/*.toml")), ids=lambda file: file.stem)
def test_a_shipped_sweep_file_is_valid_and_is_the_one_recorded(file):
    plan = read_plan(file.stem, task_type)
    assert plan.cells
    if file.with_suffix("").is_dir():
        assert len(wb.read_sweep(file.stem).table) == sum(len(cell.seeds) for cell in plan.cells)


def test_a_version_1_sweep_still_opens():
    result = wb.read_sweep(Path(__file__).parent / "formats" / "sweep-1")
    assert list(result.cells["positions"]) == ["none", "learned"]
    assert list(result.cells["finished"]) == [3, 3]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def start(stack, *words, **options):
    process = stack.enter_context(subprocess.Popen([sys.executable, "-m", *map(str, words)], **options))
    stack.callback(process.kill)
    return process


def comparable(folder):
    return pd.read_csv(folder / "results.csv").drop(columns="seconds")


@pytest.fixture(scope="module")
def local_sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    sweep(written(folder, LONGER), folder / "out", workers=2)
    return folder / "out"


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_local_table(local_sweep, tmp_path, monkeypatch):
    with ExitStack() as stack:
        with closing(socket.socket()) as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        address = f"tcp://127.0.0.1:{port}"
        loopback = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        start(stack, "dask", "scheduler", "--port", port, *loopback)
        workers = {}
        for disk in (tmp_path / "a", tmp_path / "b"):
            disk.mkdir()
            with monkeypatch.context() as own:
                own.setenv("TMPDIR", str(disk))
                workers[disk] = start(
                    stack, "dask", "worker", address, "--nthreads", 1, "--no-nanny", *loopback
                )
        wait_for(lambda: all(any(disk.iterdir()) for disk in workers))
        command = (
            "workbench",
            "sweep",
            written(tmp_path, LONGER),
            "--out",
            tmp_path / "out",
            "--no-diagnosis",
        )
        client = start(stack, *command, "--device", "cpu", "--scheduler", address)
        wait_for(lambda: any((tmp_path / "a").glob("tmp*/*/training.safetensors")))
        workers[tmp_path / "a"].kill()
        assert client.wait(300) == 0
    pd.testing.assert_frame_equal(comparable(tmp_path / "out"), comparable(local_sweep))
    for weights in local_sweep.glob("runs/*/model.safetensors"):
        assert (tmp_path / "out" / weights.relative_to(local_sweep)).read_bytes() == weights.read_bytes()


@pytest.mark.slow
def test_a_killed_sweep_loses_no_finished_run_and_repeats_none(local_sweep, tmp_path, in_process):
    file, out = written(tmp_path, LONGER), tmp_path / "out"
    with ExitStack() as stack:
        options = ("--out", out, "--workers", 1, "--device", "cpu", "--no-diagnosis")
        process = start(stack, "workbench", "sweep", file, *options)
        wait_for(
            lambda: len(list(out.glob("runs/*.json"))) >= 2 and any(out.glob("runs/*/training.safetensors"))
        )
        children = psutil.Process(process.pid).children()
        process.kill()
        wait_for(lambda: not any(is_alive(child) for child in children), 30)
    done = {
        path: path.stat().st_mtime_ns
        for run in out.glob("runs/*.json")
        for path in run.with_suffix("").iterdir()
    }
    assert 2 <= len(list(out.glob("runs/*.json"))) < 6
    sweep(file, out)
    assert {path: path.stat().st_mtime_ns for path in done} == done
    pd.testing.assert_frame_equal(comparable(out), comparable(local_sweep))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
