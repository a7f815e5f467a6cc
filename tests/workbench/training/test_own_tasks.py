import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench import user_code
from workbench.__main__ import main
from workbench.arguments import exit_status
from workbench.user_code import load_object, load_task

TASKS = '''\
from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
import workbench as wb
from factors import FACTOR, times

print("loading")


@dataclass
class Span:
    size: int

    @functools.cached_property
    def names(self):
        return names(self.size)


@functools.cache
def names(size):
    return (*names(size - 1), str(size - 1)) if size else ()


class Multiples(wb.Task):
    modulus: int = 3
    """Answers are taken modulo this."""
    seed: int = 0

    @property
    def vocab(self) -> tuple[str, ...]:
        return Span(self.modulus).names

    @property
    def n_classes(self) -> int:
        return self.modulus

    def draw(self, n, generator):
        tokens = torch.randint(self.modulus, (n, self.length), generator=generator, device=generator.device)
        return wb.Batch(tokens, times(tokens, FACTOR) % self.modulus)


class Zeros(wb.counting.Counting):
    kind = "counting"

    def draw(self, n, generator):
        batch = super().draw(n, generator)
        return wb.Batch(batch.tokens, batch.targets * 0 + 1)


class Broken(Multiples):
    def draw(self, n, generator):
        return {}["tokens"]


class Incomplete(wb.Task):
    pass


five = Multiples(length=4, modulus=5)


def make():
    return five


def needy(length):
    return Multiples(length=length)


if __name__ == "__main__":
    raise SystemExit("a script")
'''
SWEEP = """
task = { length = 4, modulus = [3, 5] }
model = { n_layers = 1, d_model = 16 }
recipe = { steps = 50, warmup = 0 }
"""
QUICK = "--n-layers 1 --d-model 16 --steps 50 --warmup 0 --out r"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    # A colon, as in every Windows path.
    folder = tmp_path / ("code" if os.name == "nt" else "C:code")
    folder.mkdir()
    (folder / "tasks.py").write_text(TASKS)
    (folder / "factors.py").write_text("FACTOR = 2\ndef times(x, factor):\n    return x * factor\n")
    (folder / "grid.toml").write_text(SWEEP)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return folder


def run(command):
    return exit_status(main, command.split())


def test_a_class_an_instance_and_a_function_each_name_a_task(folder, capsys):
    kind, five, made = (load_task(f"{folder}/tasks.py:{name}") for name in ("Multiples", "five", "make"))
    assert five == made == kind(length=4, modulus=5)
    assert capsys.readouterr() == ("", "loading\n")


def test_each_file_gets_its_own_neighbours(folder, tmp_path):
    (tmp_path / "random.py").write_text("import random\nfrom factors import FACTOR\nr = random.Random")
    (tmp_path / "factors.py").write_text("FACTOR = 7")
    assert (load_object("tasks.py:FACTOR"), load_object(f"{tmp_path}/random.py:FACTOR")) == (2, 7)
    assert load_object(f"{tmp_path}/random.py:r") is sys.modules["random"].Random


@pytest.mark.parametrize(
    ("source", "reference", "message"),
    [
        ("", "tasks.py", "FILE.py:NAME"),
        ("", "absent.py:Task", "cannot read absent.py"),
        ("", "tasks.py:Multiple", "did you mean 'Multiples'"),
        ("", "tasks.py:Span", "the class Span, which is not a task"),
        ("", "tasks.py:FACTOR", "type int, which is not a task"),
        ("", "tasks.py:Incomplete", "define draw and n_classes and vocab"),
        ("", "tasks.py:needy", "(line 69) is called with no arguments"),
        ("", "tasks.py:Broken", "tasks.py, line 55: KeyError: 'tokens'"),
        ("x = 1\ny = (\n", "bad.py:x", "bad.py, line 2: SyntaxError"),
        ("\nraise ValueError('two\\nlines')", "bad.py:x", "bad.py, line 2: ValueError: two lines"),
        ("import absent", "bad.py:x", "line 1: ModuleNotFoundError"),
        ("import sys\nsys.exit(0)", "bad.py:x", "line 2: the file exits"),
        ("import factors\nfactors.times(None, 2)", "bad.py:x", "factors.py, line 3: TypeError"),
        ("def x():\n    pass", "bad.py:x", "returns an object of type NoneType"),
        ("\0\0", "bad.py:x", "bad.py is not Python source"),
    ],
)
def test_a_faulty_file_gets_one_line(folder, capsys, source, reference, message):
    (folder / "bad.py").write_text(source)
    assert run(f"train {reference} --length 4 --out r") == 2
    out, err = capsys.readouterr()
    (line,) = err.removeprefix("loading\n").splitlines()
    assert message in line
    assert not out and not (folder / "r").exists()


def test_our_own_faults_are_not_blamed_on_the_user(folder):
    load_task("tasks.py:five")
    with pytest.raises(ZeroDivisionError), user_code.reported():
        divmod(1, 0)


@pytest.mark.parametrize("name", ["Multiples --length 4 --modulus 5", "five"])
def test_a_files_task_trains_from_flags_and_reloads(folder, name):
    assert run(f"train tasks.py:{name} --task-seed 3 --seed 1 {QUICK}") == 0
    loaded = wb.load("r", task="tasks.py:Multiples", device="cpu")
    assert (loaded.task.modulus, loaded.task.seed, loaded.record.seed) == (5, 3, 1)
    assert loaded.model(torch.tensor([[0, 1, 3, 4]])).argmax(-1).tolist() == [[0, 2, 1, 3]]
    with pytest.raises(wb.InputError, match=r"--task FILE.py:Multiples.*task="):
        wb.load("r")


def test_train_takes_the_task_as_a_flag_too(folder):
    assert run(f"train --seed 1 --task tasks.py:five --task-seed 3 {QUICK}") == 0
    assert wb.load("r", task="tasks.py:Multiples").task.seed == 3


def test_a_subclass_is_scored_by_its_own_methods(folder):
    assert run(f"train tasks.py:Zeros --length 8 --regions 2 {QUICK}") == 0
    loaded = wb.load("r", task="tasks.py:Zeros")
    assert loaded.record.accuracy == wb.accuracy(loaded.model, loaded.task) == 1
    assert wb.accuracy(loaded.model, wb.counting.Counting(length=8, regions=2)) < 0.6
    with pytest.raises(wb.InputError, match="not built in"):
        wb.load("r")


def test_a_data_set_trains_from_the_command_line_and_reloads_without_its_file(folder):
    (folder / "sums.csv").write_text("input,output\n" + "".join(f"{n} + 1,{n % 2}\n" for n in range(10)))
    assert run("train examples sums.csv --answer class --test-share 0.2 --steps 2 --out r") == 0
    (folder / "sums.csv").unlink()
    assert len(wb.load("r").task.sequences("test")) == 2


def test_a_sweep_file_and_the_task_given_must_agree(folder):
    with pytest.raises(wb.InputError, match=r"needs a kind.*--task"):
        wb.sweep("grid.toml", "out")
    (folder / "grid.toml").write_text(SWEEP.replace("length", 'kind = "rasp", length'))
    with pytest.raises(wb.InputError, match="the task given is Multiples"):
        wb.sweep("grid.toml", "out", task="tasks.py:Multiples")


@pytest.mark.slow
def test_a_file_named_like_a_standard_module_sweeps_on_local_processes(folder):
    (folder / "tasks.py").rename("random.py")
    command = "-m workbench sweep grid.toml --task random.py:Multiples --out out --workers 1 --device cpu"
    environment = os.environ | {"PYTHONPATH": str(Path(wb.__file__).parents[1])}
    subprocess.run([sys.executable, *command.split()], check=True, env=environment)
    assert list(wb.read_sweep("out").table["accuracy"]) == [1, 1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_dask_workers_need_no_copy_of_the_task(folder):
    from distributed import LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **loopback) as cluster:
        from_file = load_task("tasks.py:Multiples")
        for file in folder.glob("*.py"):
            file.unlink()

        class Inline(from_file):
            def draw(self, n, generator):
                tokens = super().draw(n, generator).tokens
                return wb.Batch(tokens, tokens)

        for task in (from_file, Inline):
            table = wb.sweep("grid.toml", "out", task=task, scheduler=cluster.scheduler_address).table
            assert list(table["accuracy"]) == [1, 1]
            assert wb.load(f"out/runs/{table['run'][0]}", task).record.task_kind == task.__name__
