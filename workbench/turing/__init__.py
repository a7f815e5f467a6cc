"""Turing machines, run by a one-layer transformer whose weights do not depend on the input or the space."""

from importlib import import_module
from typing import Any

# Names are imported on first use, so that a malformed machine is refused before torch loads.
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
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
