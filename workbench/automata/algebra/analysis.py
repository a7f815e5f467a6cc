"""What an automaton's semigroup says about it, and the depth of transformer that follows."""

import html
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.automata.algebra.cascade import Cascade
from workbench.automata.algebra.groups import Group
from workbench.automata.algebra.holonomy import cascade
from workbench.automata.algebra.semigroup import Semigroup, TooLarge, row_keys, transition_semigroup
from workbench.automata.algebra.skeleton import strong_components
from workbench.automata.automaton import Automaton, require_automaton
from workbench.errors import InputError

if TYPE_CHECKING:
    import plotly.graph_objects as go

FORMAT_VERSION = 1
MAX_NAMED_ELEMENTS = 256


@dataclass(frozen=True, eq=False, repr=False)
class Algebra:
    """The result of `analyse`."""

    automaton: Automaton
    semigroup: Semigroup
    subgroups: tuple[Group, ...]
    """The maximal subgroups, smallest first. Those that words carry onto one another are listed once."""
    cascade: Cascade | None
    """Its Krohn–Rhodes cascade, unless it is not solvable or the cascade is past a limit."""
    why_no_cascade: str | None

    @property
    def subgroup_orders(self) -> list[int]:
        return sorted({group.order for group in self.subgroups})

    @property
    def is_group(self) -> bool:
        return self.subgroups[-1].order == len(self.semigroup)

    @property
    def commutative(self) -> bool:
        generators = self.semigroup.of_token[list(self.semigroup.generators)]
        products = self.semigroup.by_generator[generators]
        return bool((products == products.T).all())

    @property
    def aperiodic(self) -> bool:
        """Whether every subgroup is trivial, so that nothing has to be counted."""
        return self.subgroup_orders == [1]

    @property
    def solvable(self) -> bool:
        return all(group.solvable for group in self.subgroups)

    @property
    def promised_depth(self) -> str:
        """How deep a transformer must be to simulate T steps, by the theorems of Liu et al. (2022)."""
        if not self.solvable:
            return "⌈log₂ T⌉ layers; no constant depth unless TC⁰ = NC¹"
        if self.commutative:
            return "constant: token counts decide the state"
        return "constant: memory cells alone" if self.aperiodic else "constant: counters and memory cells"

    def cayley_table(self) -> pd.DataFrame:
        """Row, then column. An element is named by a word that performs it."""
        if (size := len(self.semigroup)) > MAX_NAMED_ELEMENTS:
            raise InputError(
                f"the semigroup has {size:,} elements; a named Cayley table's limit is {MAX_NAMED_ELEMENTS}"
            )
        symbols = self.automaton.symbols
        gap = "" if all(len(symbol) == 1 for symbol in symbols) else " "
        names = [gap.join(symbols[token] for token in self.semigroup.word(e)) for e in range(size)]
        for token, element in reversed(list(enumerate(self.semigroup.of_token))):
            names[element] = symbols[token]
        return pd.DataFrame(np.array(names)[self.semigroup.cayley_table()], index=names, columns=names)

    def to_json(self) -> dict[str, Any]:
        automaton, levels = self.automaton, self.cascade.levels if self.cascade else None
        return {
            "format_version": FORMAT_VERSION,
            "name": automaton.name,
            "states": automaton.n_states,
            "symbols": automaton.n_symbols,
            "start": automaton.states[automaton.start],
            "semigroup_size": len(self.semigroup),
            "idempotents": len(self.semigroup.idempotents),
            "subgroup_orders": self.subgroup_orders,
            "subgroups": list(dict.fromkeys(group.name for group in self.subgroups)),
            "group": self.is_group,
            "commutative": self.commutative,
            "aperiodic": self.aperiodic,
            "solvable": self.solvable,
            "promised_depth": self.promised_depth,
            "cascade": levels and [{"kind": level.kind, "sizes": list(level.sizes)} for level in levels],
            "cascade_layers": self.cascade and self.cascade.depth,
            "why_no_cascade": self.why_no_cascade,
            "state_names": list(automaton.states),
            "symbol_names": list(automaton.symbols),
            "notices": list(automaton.notices),
        }

    def facts(self) -> dict[str, str]:
        """The result in words, a line per heading."""
        found, elements = self.to_json(), len(self.semigroup)
        kinds = {"a group": "group", **{kind: kind for kind in ("commutative", "aperiodic", "solvable")}}
        facts = {
            "automaton": f"{found['name']}: {found['states']:,} states, {found['symbols']:,} symbols, "
            f"starting in {found['start']}",
            "symbols": textwrap.shorten(", ".join(found["symbol_names"]), 200, placeholder=" …"),
            "semigroup": f"{elements:,} elements, {found['idempotents']:,} of them idempotent",
            "subgroups": ", ".join(found["subgroups"]),
            "it is": ", ".join(("" if found[key] else "not ") + kind for kind, key in kinds.items()),
            "depth": self.promised_depth,
        }
        if self.cascade is None:
            return facts | {"cascade": f"none: {self.why_no_cascade}"}
        facts["cascade"] = self.cascade.size
        return facts | {f"level {number}": repr(level) for number, level in enumerate(self.cascade.levels)}

    def plot(self) -> "go.Figure":
        """The Cayley table as a picture."""
        from workbench.automata.drawings.cayley import cayley_figure

        return cayley_figure(self.automaton.name, self.cayley_table(), self.semigroup.cayley_table())

    def __repr__(self) -> str:
        return "\n".join(f"{heading:<10} {fact}" for heading, fact in self.facts().items())

    def _repr_html_(self) -> str:
        rows = (
            f'<tr><th>{heading}</th><td style="text-align:left">{html.escape(fact)}</td></tr>'
            for heading, fact in self.facts().items()
        )
        return f"<table>{''.join(rows)}</table>"


def analyse(automaton: Automaton) -> Algebra:
    """An automaton's semigroup, its maximal subgroups and, if it is solvable, its cascade."""
    require_automaton(automaton)
    semigroup = transition_semigroup(automaton)
    subgroups = maximal_subgroups(semigroup)
    if blocking := [group for group in subgroups if not group.solvable]:
        return Algebra(automaton, semigroup, subgroups, None, f"it contains {blocking[-1].obstacle()}")
    try:
        return Algebra(automaton, semigroup, subgroups, cascade(automaton), None)
    except TooLarge as error:
        return Algebra(automaton, semigroup, subgroups, None, str(error))


def maximal_subgroups(semigroup: Semigroup) -> tuple[Group, ...]:
    """The group around an idempotent is the elements with its image and its kernel, acting on that image."""
    elements, groups = semigroup.elements, {}
    images = np.zeros(elements.shape, dtype=bool)
    np.put_along_axis(images, elements, True, 1)
    numbers: dict[bytes, int] = {}
    image_of = np.array([numbers.setdefault(key, len(numbers)) for key in row_keys(np.packbits(images, 1))])
    order = image_of.argsort(kind="stable")
    with_image = np.split(order, np.flatnonzero(np.diff(image_of[order])) + 1)
    # Images that words carry onto one another have isomorphic groups.
    sources = np.arange(len(elements)).repeat(len(semigroup.generators))
    family = strong_components(image_of[sources], image_of[semigroup.by_generator.ravel()], len(numbers))
    for number in semigroup.idempotents:
        if (key := family[image_of[number]]) not in groups:
            unit, image = elements[number], np.flatnonzero(images[number])
            candidates = elements[with_image[image_of[number]]]
            members = candidates[(candidates[:, unit] == candidates).all(1)]
            renumbered = (images[number].cumsum() - 1).astype(elements.dtype)
            groups[key] = Group.generated_by(renumbered[members[:, image]])
    return tuple(sorted(groups.values(), key=lambda group: group.order))
