"""Any run gets a page: its study's where that applies, and otherwise the general diagnosis."""

import json
import sys
from pathlib import Path

import pytest

import workbench as wb
from workbench.arguments import exit_status
from workbench.automata import Simulation, construct, load
from workbench.errors import Unsupported
from workbench.report.__main__ import main
from workbench.user_code import load_task

TASKS = """
from dataclasses import replace
import torch
import workbench as wb

class Copy(wb.Task):
    length: int = 4
    vocab = property(lambda self: ["a", "b", "c"])
    n_classes = property(lambda self: 3)

    def draw(self, n, generator):
        print("drawing")
        tokens = torch.randint(3, (n, self.length), generator=generator, device=generator.device)
        return wb.Batch(tokens, tokens)

class Flipped(wb.automata.Simulation):
    def draw(self, n, generator):
        batch = super().draw(n, generator)
        return replace(batch, targets=1 - batch.targets)
"""
SMALL = {"n_layers": 1, "d_model": 8, "n_heads": 1}


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    Path("tasks.py").write_text(TASKS)


def report(*arguments):
    return exit_status(main, list(arguments))


def page():
    (stored,) = json.loads(Path("report/bundle.json").read_bytes())["pages"]
    return stored


def test_a_run_on_a_user_s_task_gets_the_general_diagnosis(capsys):
    wb.train(load_task("tasks.py:Copy")(), SMALL, {"steps": 60, "lr": 0.03}, out="run", progress=False)
    capsys.readouterr()
    assert report("--run", "run") == 2
    assert "--task FILE.py:" in capsys.readouterr().err and not Path("report").exists()
    assert report("--run", "run", "--task", "tasks.py:Copy") == 0
    assert capsys.readouterr().out.splitlines() == [str(Path("report/index.html"))]
    assert page()["title"] == "run on Copy" and "100" in page()["summary"]
    assert "It was trained for 60 steps" in page()["body"]


def test_a_subclass_of_a_built_in_task_is_scored_by_its_own_targets():
    task = load_task("tasks.py:Flipped")("parity", 8)
    wb.save_run(construct(load("parity"), "scan", 8), task, "run")
    assert report("--run", "run", "--task", "tasks.py:Flipped") == 0
    assert page()["title"] == "run on Flipped" and "guess" in page()["summary"]


def test_a_run_that_its_study_cannot_read_still_gets_a_page(monkeypatch, capsys):
    def refuse(run):
        raise Unsupported("it has no attention")

    monkeypatch.setattr("workbench.automata.chapter.run_chapter", refuse)
    wb.save_run(construct(load("parity"), "scan", 8), Simulation("parity", 8), "run")
    assert report("--run", "run") == 0
    assert "it has no attention" in capsys.readouterr().err
    assert page()["title"] == "run on Simulation"


@pytest.mark.parametrize(
    ("diverged_at", "said"), [(None, "This run is unfinished"), (6, "This run diverged")]
)
def test_the_page_first_says_that_training_did_not_end(diverged_at, said):
    run = wb.save_run(construct(load("parity"), "scan", 8), Simulation("parity", 8), "run")
    run.record.replace(accuracy=None, diverged_at=diverged_at).write(Path("run"))
    assert report("--run", "run") == 0
    assert page()["summary"].startswith(said) and "Its test accuracy" not in page()["body"]


def test_a_task_without_a_run_is_refused(capsys):
    assert report("--task", "tasks.py:Copy") == 2
    assert "pass --run RUN" in capsys.readouterr().err
