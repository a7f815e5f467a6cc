"""The oldest libraries that pyproject.toml allows. `UV_TORCH_BACKEND=cpu` saves downloading CUDA's."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Between them, these use every library that the packages import.
CORE = [
    "tests/probes/test_capture.py",
    "tests/probes/test_causal.py",
    "tests/probes/test_display.py",
    "tests/probes/test_linear.py",
    "tests/probes/test_store.py",
    "tests/workbench/automata/test_algebra.py",
    "tests/workbench/automata/test_forecast_and_extraction.py",
    "tests/workbench/automata/test_readers.py",
    "tests/workbench/automata/test_showing.py",
    "tests/workbench/counting/test_diagnosis.py",
    "tests/workbench/diagnosis/test_command.py",
    "tests/workbench/models/test_importing.py",
    "tests/workbench/test_commands.py",
    "tests/workbench/test_examples.py",
    "tests/workbench/test_report.py",
]


def run(*command):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, encoding="utf-8", errors="replace"
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]


@pytest.mark.slow
def test_the_core_tests_pass_with_the_lowest_versions():
    if shutil.disk_usage(tempfile.gettempdir()).free < 15e9:
        pytest.skip("installing another torch needs 15 GB of disk")
    # Pytest would keep its own temporary folder, and this one takes gigabytes.
    with tempfile.TemporaryDirectory() as folder:
        uv = [sys.executable, "-m", "uv", "--quiet"]
        python = Path(folder, "Scripts/python.exe" if os.name == "nt" else "bin/python")
        tools = [f"{name}=={version(name)}" for name in ("pytest", "psutil")]
        run(*uv, "venv", "--python", sys.executable, folder)
        lowest = ["--resolution", "lowest-direct", "--requirements", "pyproject.toml"]
        run(*uv, "pip", "install", "--python", python, *lowest, *tools)
        # Old libraries use what their newer dependencies have deprecated.
        run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-W", "ignore::DeprecationWarning", *CORE)
