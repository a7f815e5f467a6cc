"""Automata: their algebra, transformers that simulate them exactly, and the shortcuts that training finds."""

from importlib import import_module
from typing import Any

# Names are imported on first use, so that reading an automaton does not load torch.
_HOMES = {
    "Automaton": "automaton",
    "Simulation": "task",
    "analyse": "algebra.analysis",
    "cascade": "algebra.holonomy",
    "construct": "constructions",
    "diagnose": "diagnosis",
    "extract": "diagnosis.extraction",
    "from_regex": "readers.regex",
    "from_table": "automaton",
    "load": "loading",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
