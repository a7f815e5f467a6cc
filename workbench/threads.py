"""One operation waits for its slowest thread, so use no more threads than there are free cores."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from threading import RLock

import torch
from threadpoolctl import threadpool_limits

_TRIAL_SECONDS, _STALL_SECONDS, _TRUSTED_SECONDS = 0.04, 0.001, 3
_ADJUSTING = RLock()


@contextmanager
def free_threads() -> Iterator[None]:
    """Run with as many of torch's threads as get a core, and then put every setting back."""
    with ExitStack() as stack:
        allowed = torch.get_num_threads()
        # The settings are the whole process's, so one Python thread at a time may change them.
        if allowed > 1 and _ADJUSTING.acquire(blocking=False):
            stack.callback(_ADJUSTING.release)
            stack.callback(torch.set_num_threads, allowed)
            torch.set_num_threads(_free(allowed, time.monotonic() // _TRUSTED_SECONDS))
            if torch.get_num_threads() < allowed:
                # SciPy has a BLAS of its own, and only one that is loaded can be limited.
                import scipy.linalg  # noqa: F401

                stack.enter_context(threadpool_limits(1, "blas"))
        yield


@lru_cache(maxsize=1)
def _free(threads: int, period: float) -> int:
    """Halve the threads until they run without stalls. A second trial forgives a moment's load."""
    while threads > 1 and _stalls(threads) and _stalls(threads):
        threads //= 2
    return threads


def _stalls(threads: int) -> bool:
    """Whether small operations on this many threads lose over a quarter of their time to waiting."""
    torch.set_num_threads(threads)
    # Torch gives a thread no fewer elements than these.
    values, seconds, lost = torch.zeros(threads * 2**15, device="cpu"), 0.0, 0.0
    while seconds < _TRIAL_SECONDS:
        started = time.perf_counter()
        values.add_(1)
        taken = time.perf_counter() - started
        seconds, lost = seconds + taken, lost + taken * (taken > _STALL_SECONDS)
    return lost > seconds / 4
