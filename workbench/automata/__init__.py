"""Automata: their algebra, transformers that simulate them exactly, and the shortcuts that training finds."""

from workbench.lazy import lazy_exports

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
__getattr__, __dir__ = lazy_exports(__name__, _HOMES)
