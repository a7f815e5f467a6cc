"""All that is worth learning from a few minutes on a GPU: `python -m benchmarks.gpu`, or `make gpu`.

Each job is a process, so that a crash or a hang costs only that job. This file needs nothing installed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
STUDIES = ("counting", "automata", "binding", "turing", "decompiler", "rasp")
EXAMPLE = ("data/example/palindromes.safetensors", "--task", "data/example/palindromes.py:Palindromes")
REHEARSED = ("test_inputs", "test_gru")
# Others' warnings are only shown. Ours, that a graph was given up, fails the test.
PYTEST = ("-m", "pytest", "-v", "-m", "gpu", "--rehearse", "--tb=short", "-p", "no:cacheprovider")
WARNINGS = ("-W", "default", "-W", "error:training goes on without a CUDA graph")
# The share of the time by which each step must end. What one leaves goes to the next.
ENDS = {"versions": 0.12, "tests": 0.36, "benchmarks": 0.6, "findings": 1.0}
VERSIONS = """
import sys, torch, importlib.metadata as about, workbench.devices as devices, workbench.report.cache as cache
print(devices.describe_device(devices.resolve_device()), "Python " + sys.version.split()[0], sep="; ")
print(f"CUDA {torch.version.cuda}; cuDNN {torch.backends.cudnn.version()}")
print(*(f"{name} {about.version(name)}" for name in cache.LIBRARIES), sep="; ")
"""


@dataclass
class Job:
    name: str
    arguments: tuple[str, ...]
    device: str
    outcome: str = "not started in time"
    seconds: float = 0.0
    printed: str = ""
    errors: str = ""

    def run(self, environment: Mapping[str, str], deadline: float) -> None:
        if (started := time.monotonic()) >= deadline:
            return
        with tempfile.TemporaryDirectory() as cache:
            own = {**environment, "WORKBENCH_DEVICE": self.device, "PROBES_CACHE": cache}
            # Files, since a child's child could hold a pipe open past the deadline.
            files = Path(cache, "printed"), Path(cache, "errors")
            with files[0].open("wb") as out, files[1].open("wb") as err:
                command, left = [sys.executable, *self.arguments], deadline - started
                try:
                    done = subprocess.run(command, cwd=ROOT, env=own, stdout=out, stderr=err, timeout=left)
                    self.outcome = f"failed with status {done.returncode}" if done.returncode else "passed"
                except subprocess.TimeoutExpired:
                    self.outcome = "timed out"
            self.printed, self.errors = (file.read_text("utf-8", "replace").strip() for file in files)
        self.seconds = time.monotonic() - started
        print(f"{self.name} on {self.device}: {self.outcome}, {self.seconds:.0f} s", flush=True)


def steps(device: str, scratch: Path) -> dict[str, list[Job]]:
    """A rehearsal on the CPU takes every step, with a part of its work. The CPU's findings come last."""
    whole = device != "cpu"
    marked = [path for path in (ROOT / "tests").rglob("test_*.py") if b"mark.gpu" in path.read_bytes()]
    files = [str(path.relative_to(ROOT)) for path in sorted(marked) if whole or path.stem in REHEARSED]
    timed = ("-m", "benchmarks", "--quick", *(() if whole else ("recurrent",)))
    findings = []
    for side, where in enumerate((device, "cpu")):
        findings.append(Job("diagnosis", ("-m", "workbench", "diagnose", *EXAMPLE, "--json"), where))
        for study in STUDIES if whole else STUDIES[-1:]:
            out = str(scratch / f"{study}-{side}")
            findings.append(Job(f"report {study}", ("-m", "workbench.report", study, "--out", out), where))
    return {
        "versions": [Job("versions", ("-c", VERSIONS), device)],
        "tests": [Job(file, (*PYTEST, *WARNINGS, file), device) for file in files],
        "benchmarks": [Job("benchmarks", timed, device)],
        "findings": findings,
    }


def figures(job: Job) -> dict[str, Any]:
    """What a diagnosis or a chapter found, by name."""
    if job.outcome != "passed":
        return {}
    if job.name == "diagnosis":
        return dict(_leaves(json.loads(job.printed)))
    found = {}
    for number, row in enumerate(json.loads(Path(job.arguments[-1], "results.json").read_bytes()), 1):
        found[f"{number}. verdict"] = row["verdict"]
        found |= {f"{number}. {check['quantity']}": check["value"] for check in row["checks"]}
    return found


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(part, f"{name}.{key}".lstrip("."))
    else:
        yield name, value


def differences(ours: Mapping[str, Any], cpus: Mapping[str, Any]) -> list[str]:
    """Rounding moves the numbers. It should move no verdict, nor a diagnosis's accuracy by a point."""
    decisive = [name for name in {**ours, **cpus} if name.endswith(("verdict", "mechanism"))]
    moved = abs(ours.get("accuracy", 0) - cpus.get("accuracy", 0)) > 0.01
    return [name for name in decisive if ours.get(name) != cpus.get(name)] + ["accuracy"] * moved


def _row(*cells: Any) -> str:
    shown = (
        f"{x:.4g}" if isinstance(x, float) else " ".join(str(x).replace("|", "/").split()) for x in cells
    )
    return f"| {' | '.join(shown)} |"


def summary(jobs: Mapping[str, list[Job]]) -> tuple[str, list[str]]:
    """The page, and what went wrong."""
    every, half = [job for step in jobs.values() for job in step], len(jobs["findings"]) // 2
    faults = [f"{job.name} on {job.device}: {job.outcome}" for job in every if job.outcome != "passed"]
    lines = [jobs["versions"][0].printed, "", "| Job | Device | Outcome | Seconds |", "|---" * 4 + "|"]
    for job in every:
        counts = job.printed.rpartition("\n")[2].strip("= ") if job in jobs["tests"] else ""
        lines.append(
            _row(job.name, job.device, f"{job.outcome} {counts and f'({counts})'}", round(job.seconds))
        )
    lines += ["", "## Benchmarks", "", jobs["benchmarks"][0].printed]
    for job, reference in zip(jobs["findings"][:half], jobs["findings"][half:], strict=True):
        ours, cpus = figures(job), figures(reference)
        if ours and cpus and (different := differences(ours, cpus)):
            faults.append(f"{job.name} differs from the CPU's in {', '.join(different)}")
        lines += ["", f"## {job.name.capitalize()}", "", _row("Figure", job.device, "cpu"), "|---" * 3 + "|"]
        lines += [_row(name, ours.get(name, ""), cpus.get(name, "")) for name in ours | cpus]
    verdict = [f"- {fault}" for fault in faults] or ["Every job passed, and the findings are the CPU's."]
    return "\n".join([f"# Checks on {every[0].device}", "", *verdict, "", *lines, ""]), faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or mps; cpu for a rehearsal")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", help="for summary.md and log.txt")
    parser.add_argument("--minutes", type=float, default=7.75, help="for everything")
    parser.add_argument("--wheels", type=Path, help="a folder from `make wheels`, to use for this run alone")
    given, started = parser.parse_args(), time.monotonic()
    given.out.mkdir(parents=True, exist_ok=True)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with tempfile.TemporaryDirectory() as scratch:
        if wheels := sorted(given.wheels.glob("*.whl")) if given.wheels else []:
            install = ("-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile", "--target")
            subprocess.run([sys.executable, *install, f"{scratch}/site", *wheels], timeout=60, check=False)
        path = os.pathsep.join(filter(None, [str(ROOT), f"{scratch}/site", os.environ.get("PYTHONPATH")]))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        switches = ("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "HF_HUB_OFFLINE", "PYTHONUNBUFFERED", "PYTHONUTF8")
        environment |= dict.fromkeys([*switches, "OMP_NUM_THREADS"], "1") | {"PYTHONPATH": path}
        jobs = steps(given.device, Path(scratch))
        (given.out / "log.txt").write_bytes(b"")
        for step, share in ENDS.items():
            with ThreadPoolExecutor(min(cores, 12)) as pool:
                deadline = started + 60 * given.minutes * share
                running = [pool.submit(job.run, environment, deadline) for job in jobs[step]]
            with (given.out / "log.txt").open("a", encoding="utf-8") as log:
                for job, future in zip(jobs[step], running, strict=True):
                    ending = future.exception() or ""
                    print(
                        f"==== {job.name} on {job.device}",
                        job.printed,
                        job.errors,
                        ending,
                        sep="\n",
                        file=log,
                    )
            # After every step, in case the machine is taken away.
            page, faults = summary(jobs)
            (given.out / "summary.md").write_text(page, encoding="utf-8")
    print(*faults, given.out / "summary.md", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
