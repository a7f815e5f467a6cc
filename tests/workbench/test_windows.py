"""What Windows refuses, emulated: characters outside its code page, and touching files that are in use."""

import ast
import errno
import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import probes
import workbench as wb
from workbench.__main__ import COMMANDS, main
from workbench.arguments import exit_status
from workbench.findings import Chapter, Section, Table
from workbench.pages import render
from workbench.report.bundle import add_pages
from workbench.shipped import DATA
from workbench.studies import TASK_KINDS
from workbench.training.sweeps import local
from workbench.training.sweeps.jobs import work

ROOT = Path(__file__).parents[2]
OPENS, STATED = r"(?<!os\.)\b(open|read_text|write_text)$", r"encoding=|'utf-8'|'[rwax+]+b'"
needs_maps = pytest.mark.skipif(sys.platform != "linux", reason="lists the mapped files")


@pytest.fixture
def piped(monkeypatch):
    """Call a function with both outputs in strict cp1252, and give what it returned and printed."""

    def call(function, *arguments):
        streams = [io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True) for _ in range(2)]
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", streams[0])
            patch.setattr(sys, "stderr", streams[1])
            try:
                returned = function(*arguments)
            except SystemExit as end:
                returned = end.code
        return returned, *(stream.buffer.getvalue().decode("cp1252") for stream in streams)

    return call


@pytest.mark.parametrize("command", [*COMMANDS, *(f"train {kind}" for kind in TASK_KINDS)])
def test_help_survives_a_pipe(piped, command):
    status, printed, _ = piped(exit_status, main, [*command.split(), "--help"])
    assert (status, printed[:6]) == (0, "usage:")


def test_symbols_are_respelled_and_other_characters_escaped(piped):
    assert piped(exit_status, lambda _: print("é × −1 ≥ 猫"), []) == (0, f"é × -1 >= \\u732b{os.linesep}", "")
    status, _, error = piped(exit_status, main, ["猫"])
    assert (status, "unknown command '\\u732b'" in error) == (2, True)


def test_json_keeps_every_character(piped):
    command = ["automaton", "--regex", "(猫😀)*", "--json", "--cayley"]
    status, printed, _ = piped(exit_status, main, command)
    assert (status, "😀" in str(json.loads(printed))) == (0, True)


def test_importing_a_model_survives_a_pipe(piped):
    assert "attn_scale=sqrt(d_head)" in piped(wb.import_model, DATA / "example/palindromes.safetensors")[1]


def test_a_data_set_with_any_tokens_survives_a_pipe(piped):
    data = pd.DataFrame({"input": [f"猫 {n}" for n in range(10)], "output": ["a", "b"] * 5})
    assert "\\u732b" in piped(wb.Examples, data)[1]


def test_every_text_file_has_a_stated_encoding():
    unstated = []
    for path in (
        path for name in ("probes", "workbench", "benchmarks") for path in (ROOT / name).rglob("*.py")
    ):
        source = path.read_text("utf-8")
        for node in ast.walk(ast.parse(source)) if re.search(r"open\(|_text\(", source) else ():
            if isinstance(node, ast.Call) and re.search(OPENS, ast.unparse(node.func)):
                unstated += [] if re.search(STATED, ast.unparse(node)) else [ast.unparse(node)]
    assert unstated == []


@pytest.fixture
def windows(monkeypatch, tmp_path):
    """Refuse to move, replace or delete what is mapped or in `.held`, or a folder that holds such a file."""

    class Windows:
        held, refused = set(), []

    def guarded(function):
        def call(*paths, dir_fd=None):
            home = Path.cwd() if dir_fd is None else Path(f"/proc/self/fd/{dir_fd}").readlink()
            mapped = re.findall(f"{tmp_path}/.*", Path("/proc/self/maps").read_text("utf-8"))
            used = Windows.held | set(map(Path, mapped))
            for path in (Path(home, path) for path in paths):
                if any(file.is_relative_to(path) for file in used):
                    Windows.refused.append(path)
                    raise PermissionError(errno.EACCES, "The file is in use", str(path))
            return function(*paths, **{} if dir_fd is None else {"dir_fd": dir_fd})

        return call

    for name in ("rename", "replace", "unlink", "remove"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    return Windows


@needs_maps
def test_a_mapped_capture_is_cached_and_outlives_a_clear(windows, tmp_path):
    model, tokens = nn.Sequential(nn.Embedding(7, 3)), torch.arange(24).view(12, 2) % 7
    store = probes.Store(tmp_path, budget=0)
    first, second = (probes.capture(model, tokens, "0", store=store, key="table") for _ in range(2))
    assert (first.from_store, second.from_store, windows.refused) == (False, True, [])
    store.clear()
    assert len(store.entries()) == 1
    assert first["0"].equal(model(tokens)) and second["0"].equal(model(tokens))
    del first, second
    store.clear()
    assert not list(tmp_path.iterdir())


@needs_maps
def test_an_entry_in_use_that_cannot_be_replaced_costs_only_the_caching(windows, tmp_path):
    store, cpu = probes.Store(tmp_path, budget=0), torch.device("cpu")
    old, new = (
        store.collect(iter([{"x": torch.full((2, 2), value)}]), 2, cpu, "a" * 40, "model", str(value))["x"]
        for value in (1.0, 2.0)
    )
    assert (old.sum(), new.sum()) == (4, 8)
    del old, new
    store.clear()
    assert not list(tmp_path.iterdir())


@needs_maps
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_imported_model_lets_go_of_its_file(windows, tmp_path, dtype):
    path, state = tmp_path / "mine.safetensors", wb.load("parity-100", device="cpu").model.state_dict()
    save_file({name: weight.to(dtype).contiguous() for name, weight in state.items()}, path)
    model = wb.import_model(path, device="cpu")
    path.unlink()
    assert model.W_E.isfinite().all()


@needs_maps
def test_training_goes_on_while_its_metrics_are_open(windows, tmp_path):
    def train(steps):
        recipe = {"steps": steps, "block_steps": 2, "batch_size": 4}
        task = wb.counting.Counting(length=8, regions=2)
        return wb.train(task, {"d_model": 8, "d_mlp": 8}, recipe, out=tmp_path, device="cpu", progress=False)

    train(2)
    windows.held.add(metrics := tmp_path / "metrics.csv")
    with pytest.warns(UserWarning, match="metrics.csv is open in another program") as notices:
        train(6)
    assert (len(notices), list(pd.read_csv(metrics).step)) == (1, [2])
    assert list(wb.load(tmp_path).metrics.step) == [2, 4, 6]
    windows.held.clear()
    wb.load(tmp_path)
    assert list(pd.read_csv(metrics).step) == [2, 4, 6]
    assert not list(tmp_path.glob(".*"))


@needs_maps
def test_a_sweep_goes_on_while_its_tables_are_open(windows, tmp_path, monkeypatch):
    def in_this_process(self, jobs, root):
        for job in jobs:
            work([job], root, "cpu")
            yield job

    monkeypatch.setattr(local.LocalWorkers, "run", in_this_process)
    out = shutil.copytree(ROOT / "tests/workbench/training/formats/sweep-1-with-runs", tmp_path / "out")
    grid = tmp_path / "grid.toml"
    grid.write_text(wb.read_sweep(out).file.replace("[0, 1]", "[0, 1, 2]"), encoding="utf-8")
    windows.held |= {out / "results.csv", out / "summary.csv"}
    with pytest.warns(UserWarning, match="is open in another program"):
        table = wb.sweep(grid, out, device="cpu", diagnosis=False).table
    assert (list(table.status), len(pd.read_csv(out / "results.csv"))) == (["finished"] * 3, 2)
    windows.held.clear()
    wb.read_sweep(out)
    assert list(pd.read_csv(out / "results.csv").status) == ["finished"] * 3
    assert list(pd.read_csv(out / "summary.csv").finished) == [3]


@needs_maps
def test_a_report_is_written_while_its_tables_are_open(windows, tmp_path):
    def write(value, *names):
        tables = tuple(Table(name, pd.DataFrame({"x": [value]}), "Caption") for name in names)
        add_pages([render(Chapter("rasp", f"Title {value}", "", (Section("S", tables),)), "rasp")], tmp_path)

    write(1, "kept", "dropped")
    windows.held |= {tmp_path / "rasp-kept.csv", tmp_path / "rasp-dropped.csv"}
    with pytest.warns(UserWarning, match="rasp-kept.csv is open"):
        write(2, "kept")
    assert "Title 2" in (tmp_path / "rasp.html").read_text(encoding="utf-8")
    windows.held.clear()
    write(3, "kept")
    assert list(pd.read_csv(tmp_path / "rasp-kept.csv").x) == [3]
