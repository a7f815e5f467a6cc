"""RASP (Weiss, Goldberg and Yahav 2021): write a program, compile it, and test whether a model runs it."""

from importlib import import_module
from typing import Any

from workbench.rasp import library
from workbench.rasp.language import (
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
from workbench.rasp.tables import Refused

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
    "indices",
    "length",
    "library",
    "select",
    "selector_width",
    "tokens",
    "where",
    "zip_map",
]

# These need torch, which writing and running a program does not.
_HOMES = {
    "Compiled": "compiler.compiled",
    "Hypothesis": "diagnosis",
    "Rasp": "task",
    "check": "diagnosis",
    "compile": "compiler.compiled",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
