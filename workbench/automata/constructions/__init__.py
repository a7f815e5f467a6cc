"""Transformers that simulate an automaton exactly, with weights set by construction."""

from numbers import Integral

from workbench.automata.automaton import Automaton, require_automaton
from workbench.automata.constructions.gridworld import gridworld
from workbench.automata.constructions.krohn_rhodes import krohn_rhodes
from workbench.automata.constructions.scan import scan
from workbench.devices import Device
from workbench.errors import InputError, unknown
from workbench.models.transformer import HookedTransformer

MAX_LENGTH = 16_384
CONSTRUCTIONS = {"scan": scan, "krohn-rhodes": krohn_rhodes, "gridworld": gridworld}


def construct(automaton: Automaton, method: str, length: int, device: Device = "auto") -> HookedTransformer:
    """A transformer whose output at each position is the automaton's state, on inputs up to `length`.

    `scan` takes any automaton and ⌈log₂ length⌉ layers. `krohn-rhodes` takes a solvable one and two
    layers per level of its cascade. `gridworld` takes a corridor and two layers.
    `model.subspaces` says where each variable lives in the residual stream.
    """
    require_automaton(automaton)
    build = CONSTRUCTIONS.get(str(method).lower().replace("_", "-").replace("–", "-"))
    if build is None:
        raise unknown("construction", method, CONSTRUCTIONS)
    if not isinstance(length, Integral) or not 1 <= length <= MAX_LENGTH:
        raise InputError(
            f"a construction's length is a whole number from 1 to {MAX_LENGTH:,}, not {length!r}"
        )
    return build(automaton, int(length), str(device)).eval()
