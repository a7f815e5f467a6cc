import itertools
import os
from types import SimpleNamespace

import pytest
import scipy.linalg  # noqa: F401
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import workbench as wb
from workbench import threads
from workbench.findings import Chapter
from workbench.report.build import build_report
from workbench.studies import Study


def settings():
    blas = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
    return torch.get_num_threads(), blas


@pytest.fixture
def machine(monkeypatch):
    """A user allows 4 threads. Every tenth operation stalls if they outnumber the free cores."""
    machine, readings = SimpleNamespace(free=4, now=0.0), itertools.count()

    def clock():
        stalls = torch.get_num_threads() > machine.free and next(readings) % 20 == 1
        machine.now += 0.02 if stalls else 0.0009
        return machine.now

    monkeypatch.setattr(threads, "time", SimpleNamespace(perf_counter=clock, monotonic=lambda: machine.now))
    threads._free.cache_clear()
    before = torch.get_num_threads()
    with threadpool_limits(2, "blas"):
        torch.set_num_threads(4)
        yield machine
    torch.set_num_threads(before)
    threads._free.cache_clear()


@pytest.mark.parametrize(("free", "used"), [(8, 4), (4, 4), (3, 2), (1, 1), (0, 1)])
def test_threads_follow_the_free_cores_and_come_back_even_after_an_error(machine, free, used):
    machine.free, before = free, (settings(), dict(os.environ), torch.get_rng_state().tolist())
    with pytest.raises(KeyboardInterrupt), threads.free_threads():
        assert settings() == (used, before[0][1] if used == 4 else {1})
        raise KeyboardInterrupt
    assert (settings(), dict(os.environ), torch.get_rng_state().tolist()) == before


def test_a_verdict_is_kept_for_a_few_seconds_only(machine):
    used = []
    for machine.free, machine.now in ((1, 0), (4, 1), (4, 10)):
        with threads.free_threads():
            used.append(torch.get_num_threads())
    assert used == [1, 1, 4]


def test_a_diagnosis_its_later_evidence_and_a_chapter_use_the_free_cores(machine, monkeypatch, tmp_path):
    machine.free, seen = 1, set()

    class Watched(torch.nn.Embedding):
        def forward(self, tokens):
            seen.add(torch.get_num_threads())
            return super().forward(tokens)

    def chapter():
        seen.add(torch.get_num_threads())
        return Chapter("rasp", "Title", "Summary", ())

    task = wb.automata.Simulation(wb.automata.load("parity"), 4)
    model, found = Watched(len(task.vocab), task.n_classes), []
    monkeypatch.setenv("PROBES_CACHE", str(tmp_path / "cache"))
    for work in (
        lambda: found.append(wb.diagnose(model, task, effort=0.1)),
        lambda: found[0].results.items(),
        lambda: (
            monkeypatch.setattr(Study, "part", lambda *_: chapter)
            or build_report(["rasp"], None, tmp_path / "out")
        ),
    ):
        seen.clear()
        work()
        assert (seen, torch.get_num_threads()) == ({1}, 4)
