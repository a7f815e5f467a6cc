"""Symbol binding: how a network holds which symbol stood where, by tensor product decomposition."""

from importlib import import_module
from typing import Any

# Names are imported on first use, so that the task alone does not load the instruments.
_HOMES = {
    "Binding": "task",
    "construct": "construction",
    "decompose": "decomposition",
    "decompose_tokens": "tokenwise",
    "rebuild_gate": "gate",
    "redraw": "one_hot",
    "swap_filler": "surgery",
    "try_update_rules": "rules",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
