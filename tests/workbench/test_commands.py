import json
import os
import subprocess
import sys

import pytest
import torch

import workbench as wb
from workbench.__main__ import main
from workbench.arguments import exit_status
from workbench.shipped import shipped_names
from workbench.studies import BY_TASK


def run(command):
    return exit_status(main, command.split())


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ("--help", "diagnose"),
        ("diagnose --help", "--html"),
        ("train counting --help", "--regions"),
        ("train automaton parity --lenght 8 --out unused", "--length"),
    ],
)
def test_help_and_a_misspelt_flag_load_nothing_heavy(words, answer):
    command = [sys.executable, "-X", "importtime", "-m", "workbench", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert answer in done.stdout + done.stderr
    assert not {"torch", "pandas", "numpy"} & set(done.stderr.split())


def test_a_reader_that_stops_early_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "workbench", "--help"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_train_turns_flags_into_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "train counting --length 12 --no-bos --positions rotary --d-model 8"
    command += " --steps 3 --lr 1e-2 --seed 4 --out r"
    assert run(command) == 0
    loaded = wb.load("r")
    assert loaded.task == wb.counting.Counting(length=12, bos=False)
    assert (loaded.model.cfg.positions, loaded.model.cfg.d_model) == ("rotary", 8)
    assert (loaded.record.seed, loaded.record.recipe["lr"]) == (4, 0.01)
    assert loaded.record.command == f"python -m workbench {command}"


@pytest.mark.parametrize("task", BY_TASK)
def test_every_task_has_help(task, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(f"train {task} --help")
    assert "--length" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "give a command"),
        ("diagnos x", "did you mean 'diagnose'"),
        ("diagnose counting-215", "did you mean 'counting-512'"),
        ("diagnose no/such/folder", "no run folder at"),
        ("diagnose .", "not a run folder"),
        ("train", "required"),
        ("train countin --out r", "did you mean 'counting'"),
        ("train counting", "--out"),
        ("train counting --lenght 9 --out r", "did you mean '--length'"),
        ("train counting --length many --out r", "length = 'many'"),
        ("train counting --length 7 --out r", "4 regions need a length of 8"),
        ("train counting --lr nan --out r", "finite"),
        ("train counting --seed -1 --out r", "a seed must be"),
        ("train counting --device gpu --out r", "unknown device"),
        (f"train counting --device cuda:{torch.cuda.device_count()} --out r", "is not available"),
        ("train counting --length 8 --answers-at queries --model encoder-decoder --out r", "outputs"),
        ("sweep none.toml --out r", "no sweep file"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run(command) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert not list(tmp_path.iterdir())


def test_zoo_lists_every_shipped_run(capsys):
    run("zoo --json")
    assert [row["name"] for row in json.loads(capsys.readouterr().out)] == shipped_names() != []


@pytest.mark.parametrize("name", shipped_names())
def test_a_shipped_run_names_its_command_and_scores_its_stated_accuracy(name):
    shipped = wb.load(name)
    assert shipped.record.command.startswith("python -m workbench ")
    stated = shipped.record.accuracy
    # Outputs within a sequence can fail together, so the margin counts sequences.
    margin = 4 * (stated * (1 - stated) / 500) ** 0.5 + 0.002
    assert wb.accuracy(shipped.model, shipped.task, 500, seed=123) == pytest.approx(stated, abs=margin)
