"""The built-in machines."""

from collections.abc import Mapping
from types import MappingProxyType

from workbench.turing.formats import bbchallenge, turingmachine_io
from workbench.turing.machine import TuringMachine

_PROGRAMS = {
    # Adds one to a binary number.
    "increment": """
        input: '1011'
        blank: _
        start state: skip
        table:
          skip: {[0, 1]: R, _: {L: carry}}
          carry: {1: {write: 0, L}, [0, _]: {write: 1, S: done}}
          done:
    """,
    # Moves the second number's digits into the first, last digit first. o and i are finished 0 and 1.
    "addition": """
        input: '1011+110'
        blank: _
        start state: skip
        table:
          skip: {[0, 1, o, i, +]: R, _: {L: take}}
          take: {0: {write: _, L: bring 0}, 1: {write: _, L: bring 1}, +: {write: _, L: tidy}}
          bring 0: {[0, 1]: L, +: {L: add 0}}
          bring 1: {[0, 1]: L, +: {L: add 1}}
          add 0: {[o, i]: L, [0, _]: {write: o, R: skip}, 1: {write: i, R: skip}}
          add 1: {[o, i]: L, [0, _]: {write: i, R: skip}, 1: {write: o, L: carry}}
          carry: {1: {write: 0, L}, [0, _]: {write: 1, R: skip}}
          tidy: {o: {write: 0, L}, i: {write: 1, L}, [0, 1]: L, _: {R: done}}
          done:
    """,
    # Erases matching ends. It takes a letter at either end, so that no crossing is wasted.
    "palindrome": """
        input: abbabba
        blank: _
        start state: take first
        table:
          take first: {a: {write: _, R: a right}, b: {write: _, R: b right}, _: {S: accept}}
          a right: {[a, b]: R, _: {L: last is a}}
          b right: {[a, b]: R, _: {L: last is b}}
          last is a: {a: {write: _, L: take last}, b: {S: reject}, _: {S: accept}}
          last is b: {b: {write: _, L: take last}, a: {S: reject}, _: {S: accept}}
          take last: {a: {write: _, L: a left}, b: {write: _, L: b left}, _: {S: accept}}
          a left: {[a, b]: L, _: {R: first is a}}
          b left: {[a, b]: L, _: {R: first is b}}
          first is a: {a: {write: _, R: take first}, b: {S: reject}, _: {S: accept}}
          first is b: {b: {write: _, R: take first}, a: {S: reject}, _: {S: accept}}
          accept:
          reject:
    """,
}
# The longest-running machines of their size (Radó 1962; Lin and Radó 1965; Brady 1983 and 1988).
_BUSY_BEAVERS = {
    "bb2": "1RB1LB_1LA1RZ",
    "bb3": "1RB1RZ_1LB0RC_1LC1LA",
    "bb4": "1RB1LB_1LA0LC_1RZ1LD_1RD0RA",
    "bb2x3": "1RB2LB1RZ_2LA2RB1LB",
}

CATALOGUE: Mapping[str, TuringMachine] = MappingProxyType(
    {name: turingmachine_io.parse(text, name) for name, text in _PROGRAMS.items()}
    | {name: bbchallenge.parse(text, name) for name, text in _BUSY_BEAVERS.items()}
)
"""The built-in machines by name."""
