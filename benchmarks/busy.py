"""Diagnosing and reporting while other processes take every core: `python -m benchmarks.busy`."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from joblib import cpu_count

ROOT = Path(__file__).parents[1]
BUSY_TARGET, IDLE_TARGET, REPEATS, LONGEST_SECONDS = 1.5, 1.1, 3, 600
# Importing takes seconds and uses no threads, so timing it would flatter every ratio.
PROGRAM = """
import sys, time, transformer_lens, workbench as wb
from workbench.__main__ import main
started = time.perf_counter()
status = {work}
print(time.perf_counter() - started)
sys.exit(status)
"""


def spin() -> None:
    deadline, parent = time.monotonic() + LONGEST_SECONDS, multiprocessing.parent_process()
    while parent and parent.is_alive() and time.monotonic() < deadline:
        sum(range(10**6))


@contextmanager
def every_core_taken() -> Iterator[None]:
    spinners = [multiprocessing.Process(target=spin, daemon=True) for _ in range(cpu_count())]
    for spinner in spinners:
        spinner.start()
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.terminate()
            spinner.join()


def seconds(work: str, checkout: Path = ROOT, **variables: str) -> float:
    """The time that the work takes in a new process, on the CPU and with an empty cache."""
    usual = {name: x for name, x in os.environ.items() if not name.endswith(("_NUM_THREADS", "_WAIT_POLICY"))}
    with tempfile.TemporaryDirectory() as folder:
        own = {"PYTHONPATH": str(checkout.resolve()), "PROBES_CACHE": f"{folder}/cache", "PYTHONUTF8": "1"}
        environment = usual | own | {"WORKBENCH_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""} | variables
        command = [sys.executable, "-c", PROGRAM.format(work=work)]
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, timeout=LONGEST_SECONDS
        )
    if done.returncode:
        sys.exit(done.stderr.decode())
    return float(done.stdout.split()[-1])


def idle(work: str, release: Path) -> tuple[float, float]:
    return seconds(work), seconds(work, release)


def busy(work: str) -> tuple[float, float]:
    with every_core_taken():
        return seconds(work), seconds(work, OMP_NUM_THREADS="1")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.busy", description=__doc__)
    parser.add_argument("--release", type=Path, metavar="DIR", help="a checkout to compare with when idle")
    parser.add_argument("--runs", nargs="*", default=["counting-64-robust"], help="shipped runs to diagnose")
    parser.add_argument("--studies", nargs="*", default=["rasp"], help="chapters of the report")
    given, works, missed = parser.parse_args(), {}, False
    for run in given.runs:
        works[f"diagnose {run}"] = f"main(['diagnose', {run!r}])"
        works[f"wb.diagnose, {run}"] = f"print(wb.diagnose((run := wb.load({run!r})).model, run.task))"
    works |= {f"report {study}": f"main(['report', {study!r}])" for study in given.studies}

    print("| Work | Machine | Compared with | Ours, s | Theirs, s | Ratio | At most |\n" + "|---" * 7 + "|")
    cases = [("idle | the release", partial(idle, release=given.release), IDLE_TARGET)] * bool(given.release)
    for case, pair, target in [*cases, ("busy | one thread", partial(busy), BUSY_TARGET)]:
        for name, work in works.items():
            ours, theirs = map(min, zip(*(pair(work) for _ in range(REPEATS)), strict=True))
            row = name, case, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}×", f"{target}×"
            print(f"| {' | '.join(row)} |", flush=True)
            missed |= ours / theirs > target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
