from .loading import load
from .machine import TuringMachine
from .running import Outcome, run
from .tracing import Trace, trace
from .weights import construct, construct_universal, largest_exact_window, stored_in

__all__ = [
    "Outcome",
    "Trace",
    "TuringMachine",
    "construct",
    "construct_universal",
    "largest_exact_window",
    "load",
    "run",
    "stored_in",
    "trace",
]
