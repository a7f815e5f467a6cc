"""Turing machines, run by a one-layer transformer whose weights do not depend on the input or the space."""

from workbench.lazy import lazy_exports

_HOMES = {
    "CATALOGUE": "catalogue",
    "Outcome": "running",
    "Trace": "tracing",
    "TuringMachine": "machine",
    "construct": "weights",
    "construct_universal": "weights",
    "largest_exact_window": "weights",
    "load": "loading",
    "run": "running",
    "stored_in": "weights",
    "trace": "tracing",
}
__all__ = list(_HOMES)
__getattr__, __dir__ = lazy_exports(__name__, _HOMES)
