import os

import pytest
import torch

import workbench as wb
from workbench.__main__ import COMMANDS, main
from workbench.arguments import exit_status
from workbench.devices import resolve_device
from workbench.errors import InputError
from workbench.findings import Chapter
from workbench.studies import Study


def run(command):
    return exit_status(main, command.split())


def test_the_variable_is_what_auto_means_and_a_named_device_overrides_it(monkeypatch):
    monkeypatch.setenv("WORKBENCH_DEVICE", "meta")
    assert next(wb.load("parity-gru").model.parameters()).is_meta
    assert next(wb.load("parity-gru", device="cpu").model.parameters()).is_cpu


@pytest.mark.parametrize("value", ["gpu", "cuda:99"])
def test_a_bad_value_names_the_variable(value, monkeypatch, capsys):
    monkeypatch.setenv("WORKBENCH_DEVICE", value)
    assert run("diagnose parity-gru") == 2
    error = capsys.readouterr().err
    assert "WORKBENCH_DEVICE" in error
    assert value in error


@pytest.mark.parametrize("value", ["", "auto", "mps"])
def test_auto_keeps_float64_off_mps(value, monkeypatch):
    monkeypatch.setenv("WORKBENCH_DEVICE", value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [resolve_device("auto", kind).type for kind in (torch.float32, torch.float64)] == ["mps", "cpu"]
    with pytest.raises(InputError, match="float64"):
        resolve_device("mps", torch.float64)


def test_cpu_0_is_where_its_tensors_say_they_are():
    assert resolve_device("cpu:0") == torch.zeros(1, device="cpu:0").device


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_a_device(command, capsys):
    with pytest.raises(SystemExit):
        run("train counting --help" if command == "train" else f"{command} --help")
    assert "--device" in capsys.readouterr().out


def test_the_report_loads_its_models_on_the_device_and_caches_each_device_apart(
    monkeypatch, tmp_path, capsys
):
    seen = []

    def chapter():
        seen.append(next(wb.counting.construct(wb.counting.Counting(length=8)).parameters()))
        return Chapter("rasp", "Title", "Summary", ())

    monkeypatch.setattr(Study, "part", lambda *_: chapter)
    monkeypatch.setenv("PROBES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WORKBENCH_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)
    assert [run(f"report rasp {flag}") for flag in ("", "--device cpu:0", "--device meta")] == [0, 0, 0]
    assert [weight.device.type for weight in seen] == ["cpu", "meta"]
    assert os.environ["WORKBENCH_DEVICE"] == "cpu"
    assert run("report rasp --device gpu") == 2
    assert "error: unknown device 'gpu'" in capsys.readouterr().err
