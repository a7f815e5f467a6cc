"""What the algebra of the catalogue, or of a user's automaton, says about depth."""

import pandas as pd

from workbench.automata.algebra.analysis import analyse
from workbench.automata.algebra.cascade import Cascade
from workbench.automata.algebra.semigroup import TooLarge
from workbench.automata.automaton import Automaton, from_table
from workbench.automata.chapter import claims
from workbench.automata.drawings.states import drawable
from workbench.automata.loading import load
from workbench.findings import Figure, Section, Table

CATALOGUE = ("parity", "C3", "C2^3", "flipflop", "grid9", "dyck", "D6", "D8", "Q8", "A4", "S4", "A5", "S5")


def shell_game() -> Automaton:
    """A ball under one of three cups. It mixes a reset with a group that does not commute."""
    table = [[1, 1, 0], [2, 0, 0], [0, 2, 0]]
    cups, moves = ["left", "middle", "right"], ["rotate", "swap", "reset"]
    return from_table(table, states=cups, symbols=moves, name="the shell game")


def algebra_section() -> Section:
    found = [analyse(load(name)) for name in CATALOGUE]
    rows = [
        {
            "automaton": algebra.automaton.name,
            "states": algebra.automaton.n_states,
            "symbols": algebra.automaton.n_symbols,
            "semigroup": len(algebra.semigroup),
            "idempotents": len(algebra.semigroup.idempotents),
            "largest subgroup": algebra.subgroups[-1].name,
            "commutative": "yes" if algebra.commutative else "no",
            "solvable": "yes" if algebra.solvable else "no",
            "cascade levels": str(len(algebra.cascade.levels)) if algebra.cascade else "none",
        }
        for algebra in found
    ]
    checked = [
        algebra.cascade is not None and algebra.cascade.check() for algebra in found if algebra.solvable
    ]
    example = analyse(shell_game())
    return Section(
        "The algebra says how deep a transformer must be",
        (
            "Each word maps an automaton's states to states, and these maps form its transition semigroup. "
            "If every group inside it is solvable, the automaton is a cascade of modular counters and memory "
            "cells, and attention computes either at all positions at once. If not, no constant depth "
            "suffices unless TC⁰ = NC¹, and a scan of logarithmic depth is the shortcut that remains.",
            Table(
                "algebra",
                pd.DataFrame(rows),
                "No identity is adjoined. Dyck has 31 stacks and a sink. Groups use generator tokens.",
            ),
            claims.cascades_exist(checked),
            "The shell game needs both kinds of part. Counters multiply up the shuffles, and since a reset "
            "cannot clear them, a memory cell stores where the ball would have had to start.",
            _state_graph(example.automaton, "shell-game"),
            *_levels(example.cascade, "shell-game"),
        ),
    )


def own_algebra_section(automaton: Automaton) -> Section:
    """The state graph, algebra and cascade of a user's automaton, as far as the limits allow."""
    graph = (_state_graph(automaton, "automaton"),) if drawable(automaton) else ()
    notices = tuple(f"On reading it: {notice}." for notice in automaton.notices)
    try:
        algebra = analyse(automaton)
    except TooLarge as error:
        return Section("The automaton", (*notices, *graph, f"Its algebra was not worked out: {error}."))
    facts = [item for item in algebra.facts().items() if not item[0].startswith("level")]
    table = Table("algebra", pd.DataFrame(facts, columns=["property", "value"]), "No identity is adjoined.")
    return Section("The automaton", (*notices, *graph, table, *_levels(algebra.cascade, "automaton")))


def _state_graph(automaton: Automaton, name: str) -> Figure:
    moves = [
        (automaton.states[source], symbol, automaton.states[target])
        for source, row in enumerate(automaton.table)
        for symbol, target in zip(automaton.symbols, row, strict=True)
    ]
    data = pd.DataFrame(moves, columns=["source", "symbol", "target"])
    return Figure(f"{name}-states", automaton.plot(), data, "The arrow from nowhere marks the start state.")


def _levels(cascade: Cascade | None, name: str) -> tuple[Figure, ...]:
    if cascade is None:
        return ()
    caption = (
        "A level's input depends on the token and on the levels above it. "
        "Beside each arrow is the number of cases that those levels tell apart."
    )
    return (Figure(f"{name}-cascade", cascade.plot(), cascade.table, caption),)
