"""Symbol binding: how a network holds which symbol stood where, by tensor product decomposition."""

from workbench.lazy import lazy_exports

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
__getattr__, __dir__ = lazy_exports(__name__, _HOMES)
