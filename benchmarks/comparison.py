"""Timing two ways of doing one piece of work."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from workbench.training.learner import Learner

REST = 0.25


@dataclass(frozen=True)
class Comparison:
    """Whoever makes one has checked that `ours` and `peer` compute the same thing."""

    work: str
    peer_name: str
    ours: Callable[[], object]
    peer: Callable[[], object]
    reach: float
    """The ratio that must be met on two cores."""
    flops: float | None = None
    """Matrix-multiply operations in one call of `ours`, if that is what bounds it."""
    learners: tuple[Learner, ...] = ()
    """Their CUDA graphs are freed once both sides are timed."""

    def seconds(self, device: torch.device, rounds: int = 7) -> tuple[float, float]:
        """Median time of ours and of the peer. They take turns, so that a busy machine slows both."""
        timers = [timer(self.ours, device), timer(self.peer, device)]
        ours, peer = zip(*([time_it() for time_it in timers] for _ in range(rounds)), strict=True)
        for learner in self.learners:
            learner.release()
        return statistics.median(ours), statistics.median(peer)


def timer(work: Callable[[], object], device: torch.device) -> Callable[[], float]:
    """Warm `work` up, and return a function that times enough calls of it to fill a third of a second."""

    def time_calls(calls: int) -> float:
        # OpenBLAS's threads spin for a while after a call, which would slow whichever side comes next.
        time.sleep(REST)
        started = time.perf_counter()
        for _ in range(calls):
            work()
        # Reading a value waits for the work queued before it, on any device.
        torch.zeros((), device=device).item()
        return (time.perf_counter() - started) / calls

    time_calls(1)
    calls = max(1, round(1 / 3 / time_calls(1)))
    return lambda: time_calls(calls)
