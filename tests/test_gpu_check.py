import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu
from benchmarks.gpu import Job

ROOT = Path(__file__).parents[1]


def diagnosis(device, **found):
    return Job("diagnosis", ("-c", f"print({json.dumps(found)!r})"), device)


def checked(monkeypatch, out, tests, findings):
    jobs = {
        "versions": [Job("versions", ("-c", "print('torch 9')"), "cuda")],
        "tests": tests,
        "benchmarks": [Job("benchmarks", ("-c", "print('3.5×')"), "cuda")],
        "findings": findings,
    }
    monkeypatch.setattr(gpu, "steps", lambda *_: jobs)
    monkeypatch.setattr(sys, "argv", ["gpu", "--out", str(out)])
    return gpu.main(), (out / "summary.md").read_text("utf-8")


@pytest.mark.slow
def test_the_later_steps_run_after_a_crash_and_a_hang(monkeypatch, tmp_path):
    monkeypatch.setitem(gpu.ENDS, "tests", 0.008)
    tests = [
        Job("crash", ("-c", "raise SystemExit('an assert on the device')"), "cuda"),
        Job("hang", ("-c", "import time; time.sleep(600)"), "cuda"),
    ]
    findings = [diagnosis(device, accuracy=0.5) for device in ("cuda", "cpu")]
    status, page = checked(monkeypatch, tmp_path, tests, findings)
    assert status == 1 and "- crash on cuda: failed with status 1\n- hang on cuda: timed out\n\n" in page
    assert all(part in page for part in ("torch 9", "3.5×", "| accuracy | 0.5 | 0.5 |"))
    assert "an assert on the device" in (tmp_path / "log.txt").read_text("utf-8")


@pytest.mark.parametrize(
    ("change", "different"),
    [({"accuracy": 0.901}, None), ({"accuracy": 0.8}, "accuracy"), ({"mechanism": "flat"}, "mechanism")],
)
def test_findings_may_differ_from_the_cpus_only_by_rounding(monkeypatch, tmp_path, change, different):
    found = {"accuracy": 0.9, "mechanism": "scan"}
    findings = [diagnosis("cuda", **found | change), diagnosis("cpu", **found)]
    status, page = checked(monkeypatch, tmp_path, [], findings)
    assert status == bool(different)
    assert (f"differs from the CPU's in {different}" if different else "Every job passed") in page


def test_a_gpu_gets_every_marked_test_and_every_study(tmp_path):
    from workbench.studies import STUDIES

    jobs = gpu.steps("cuda", tmp_path)
    folders = {Path(job.name).parent.as_posix() for job in jobs["tests"]}
    assert folders >= {"tests/gpu", "tests/probes", "tests/workbench/models"} and "tests" not in folders
    names = ["diagnosis", *(f"report {study}" for study in STUDIES)]
    expected = {(name, device) for name in names for device in ("cuda", "cpu")}
    assert {(job.name, job.device) for job in jobs["findings"]} == expected


@pytest.mark.slow
def test_the_rehearsal_passes_beside_a_broken_pytest_plugin(tmp_path):
    (plugin := tmp_path / "stranger-1.dist-info").mkdir()
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: stranger\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[pytest11]\nstranger = no_such_module\n")
    command = ["make", "gpu", "DEVICE=cpu", f"PYTHON={sys.executable}", f"OUT={tmp_path}", "WHEELS="]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    page = (tmp_path / "summary.md").read_text("utf-8")
    assert done.returncode == 0, page + (tmp_path / "log.txt").read_text("utf-8")
    parts = (
        "transformer-lens",
        "2 passed",
        "torch.nn.GRU",
        "| accuracy | 0.99",
        "| reproduced | reproduced |",
    )
    assert [part for part in parts if part not in page] == []
