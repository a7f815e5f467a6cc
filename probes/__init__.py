"""Instruments for any torch model: capture, linear probes, causal tests, attention and values.

Names load on first use, so importing the package is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from probes import theme
    from probes.activations import Activations, capture
    from probes.linear.probing import linear_probe, probe_all
    from probes.linear.results import Probe, ProbeTable
    from probes.result import Result
    from probes.sites import edit, list_sites
    from probes.store import Store
    from probes.untrained import untrained_copy

__all__ = [
    "Activations",
    "Probe",
    "ProbeTable",
    "Result",
    "Store",
    "capture",
    "edit",
    "linear_probe",
    "list_sites",
    "probe_all",
    "theme",
    "untrained_copy",
]

_EXPORTS = {
    "activations": ("Activations", "capture"),
    "linear.probing": ("linear_probe", "probe_all"),
    "linear.results": ("Probe", "ProbeTable"),
    "result": ("Result",),
    "sites": ("edit", "list_sites"),
    "store": ("Store",),
    "untrained": ("untrained_copy",),
}


def __getattr__(name: str) -> Any:
    if name == "theme":
        return importlib.import_module("probes.theme")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"probes.{module}"), name)
    raise AttributeError(f"module 'probes' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
