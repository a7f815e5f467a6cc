from .construction import construct
from .decomposition import decompose
from .gate import rebuild_gate
from .one_hot import redraw
from .rules import try_update_rules
from .surgery import swap_filler
from .task import Binding
from .tokenwise import decompose_tokens

__all__ = [
    "Binding",
    "construct",
    "decompose",
    "decompose_tokens",
    "rebuild_gate",
    "redraw",
    "swap_filler",
    "try_update_rules",
]
