from .algebra.analysis import analyse
from .algebra.holonomy import cascade
from .automaton import Automaton, from_table
from .constructions import construct
from .diagnosis import diagnose
from .diagnosis.extraction import extract
from .loading import load
from .readers.regex import from_regex
from .task import Simulation

__all__ = [
    "Automaton",
    "Simulation",
    "analyse",
    "cascade",
    "construct",
    "diagnose",
    "extract",
    "from_regex",
    "from_table",
    "load",
]
