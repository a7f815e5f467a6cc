from . import library
from .compiler.compiled import Compiled, compile
from .decompiled import from_program
from .diagnosis import Hypothesis, check
from .language import (
    Selector,
    SOp,
    aggregate,
    indices,
    length,
    select,
    selector_width,
    tokens,
    where,
    zip_map,
)
from .tables import Refused
from .task import Rasp

__all__ = [
    "Compiled",
    "Hypothesis",
    "Rasp",
    "Refused",
    "SOp",
    "Selector",
    "aggregate",
    "check",
    "compile",
    "from_program",
    "indices",
    "length",
    "library",
    "select",
    "selector_width",
    "tokens",
    "where",
    "zip_map",
]
