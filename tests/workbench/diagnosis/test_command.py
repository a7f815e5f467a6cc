"""`python -m workbench diagnose` on a user's checkpoint, module and task file."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from workbench.__main__ import main
from workbench.arguments import exit_status
from workbench.shipped import DATA

TASK = ["--task", "palindromes.py:Palindromes", "--effort", "0.1"]
MODULE = """
import torch
print("loading")

def make():
    return torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 2))

def broken():
    raise RuntimeError("no weights")

def needy(width):
    return make()

def other():
    return {}
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DATA / "example" / "palindromes.py", tmp_path)
    torch.save(load_file(DATA / "example" / "palindromes.safetensors"), "mine.pt")
    Path("nets.py").write_text(MODULE)
    return lambda *arguments: (exit_status(main, list(arguments)), *capsys.readouterr())


def test_the_readmes_first_job_prints_what_the_readme_shows(run, tmp_path):
    readme = (DATA.parent / "README.md").read_text("utf-8")
    shutil.copytree(DATA / "example", tmp_path / "data" / "example")
    command = re.search(r"python -m workbench (diagnose (?:.*\\\n)*.*)", readme)[1].replace("\\\n", "")
    status, printed, _ = run(*shlex.split(command), "--device", "cpu")
    assert status == 0
    # The last digits, and so the line breaks, depend on the processor.
    shown = re.search(r"```text\n(.*?)```", readme, re.S)[1]
    varying = r"-?\d+\.\d+|[\d,]+(?=%|\s+(of the 42|terms|numbers|wrong answers))"
    ours, theirs = (re.sub(varying, "", text).split() for text in (printed, shown))
    assert ours == theirs and len(printed.splitlines()) <= 30
    details = run(*shlex.split(command)[:4], "--details", "--effort", "0.2")[1]
    assert "near misses: " in details and "near misses: " not in printed
    assert "Which parts matter" in Path("page.html").read_text("utf-8")


def test_json_stands_alone_and_a_wrong_setting_is_suspected(run):
    status, printed, notes = run("diagnose", "mine.pt", *TASK, "--json")
    assert (status, json.loads(printed)["accuracy"] > 0.99) == (0, True)
    assert "Assumed causal=True" in notes
    assert json.loads(run("diagnose", "mine.pt", *TASK, "--json", "--attn-scale", "1e4")[1])["warning"]


def test_a_function_that_returns_a_module(run):
    status, printed, notes = run("diagnose", "nets.py:make", *TASK)
    assert status == 0
    assert printed.startswith("The model scores no better than guessing")
    assert "loading" in notes


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["mine.pt"], "pass --task"),
        (["absent.pt", *TASK], "no such file"),
        (["nets.py", *TASK], "nets.py:FUNCTION"),
        (["nets.py:broken", *TASK], "line 9: RuntimeError: no weights"),
        (["nets.py:needy", *TASK], "no arguments"),
        (["nets.py:other", *TASK], "must return a torch.nn.Module"),
        (["nets.py:make", *TASK, "--no-causal"], "--causal applies only to a checkpoint"),
        (["mine.pt", *TASK, "--html", "."], "is a folder"),
        (["mine.pt", "--task", "raising.py:Palindromes"], "raising.py, line 13: ZeroDivisionError"),
        (["mine.pt", "--task", "long.py:Palindromes"], "21 tokens, and the model's context holds only 13"),
        (["mine.pt", "--task", "wide.py:Palindromes"], "10 tokens, and the model's vocabulary only 9"),
        (["mine.pt", "--task", "short.py:Palindromes"], "do not line up"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, cause):
    source = Path("palindromes.py").read_text()
    for name, old, new in (
        ("raising", "torch.randint(8,", "torch.randint(8 // 0,"),
        ("long", "= 12", "= 20"),
        ("wide", "abcdefgh", "abcdefghi"),
        ("short", "tokens, targets,", "tokens, targets[:, -1:],"),
    ):
        Path(f"{name}.py").write_text(source.replace(old, new))
    status, printed, notes = run("diagnose", *arguments)
    assert (status, printed) == (2, "")
    assert notes.splitlines()[-1].startswith("error: ")
    assert cause in notes.splitlines()[-1]
