"""From evidence to a name, in a fixed order: not learned, quotient, sequential, then scan, flat or mixed."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from workbench.automata.automaton import Automaton
from workbench.automata.diagnosis.in_symbols import Simulator
from workbench.automata.diagnosis.pairs import InputPairs, answered_pairs
from workbench.automata.diagnosis.patching import PrefixPatching, middle_patching, prefix_patching
from workbench.automata.diagnosis.tracking import (
    LEARNED_SKILL,
    Classes,
    SampledAnswers,
    find_quotient,
    name_quotient,
    spell_classes,
)

Mechanism = Literal["flat", "scan", "sequential", "quotient", "mixed", "undetermined"]
FOLLOWS, IGNORES = 0.85, 0.5
FLAT_LEAPS, SCAN_LEAPS, SCAN_STEP = 0.5, 0.25, 0.7
_SHORTEST_SCAN = 8
_MEANS = {
    "flat": "uses a constant-depth shortcut",
    "scan": "uses a parallel scan, in which each layer joins longer stretches of the input",
    "sequential": "works step by step, carrying the state from one position to the next",
}


@dataclass(frozen=True, eq=False)
class StateDifference:
    """The evidence on one kind of difference between states."""

    name: str
    pairs: InputPairs
    middle: pd.DataFrame
    spread: PrefixPatching | None
    recurs: bool = False
    """Whether the model can feed its state back: by a recurrence, a scratchpad, or a layer for each step."""

    @property
    def follows(self) -> float:
        return float(self.middle["followed"].sum() / self.middle["expected"].sum())

    @property
    def mechanism(self) -> Mechanism:
        # A leap comes first: a memory cell, too, can take one patched position for its latest write.
        if self.spread is not None and self.spread.leaps > SCAN_LEAPS:
            return "flat" if self.spread.leaps >= FLAT_LEAPS else "undetermined"
        # A look-up of the last few symbols follows a patch too, but over no more steps than it has layers.
        if self.follows >= FOLLOWS and self.recurs:
            return "sequential"
        if self.spread is None or self.pairs.window < _SHORTEST_SCAN or self.follows > IGNORES:
            return "undetermined"
        # Falling just short of a leap is no evidence of a scan.
        gradual = np.diff(self.spread.typical_spans).max() <= SCAN_STEP * self.pairs.window
        return "scan" if gradual else "undetermined"

    @property
    def borderline(self) -> bool:
        """Whether the share of pairs that leap is within two standard errors of a threshold."""
        if self.spread is None:
            return False
        leaps, pairs = self.spread.leaps, self.spread.restored.shape[-1]
        margin = 2 * (leaps * (1 - leaps) / pairs) ** 0.5
        return bool(min(abs(leaps - FLAT_LEAPS), abs(leaps - SCAN_LEAPS)) < margin)

    @property
    def evidence(self) -> str:
        if self.mechanism == "sequential" or self.spread is None:
            return (
                "Patching one middle position with another input's activations changes "
                f"{self.follows:.0%} of the later answers to that input's"
            )
        window, direct = self.pairs.window, f"{self.spread.leaps:.0%} of the input pairs that we patched"
        if self.mechanism == "flat":
            return (
                f"One attention layer carries the first symbols to position {window}, or nearly, in "
                f"{direct}; a parallel scan would need {math.ceil(math.log2(window))}"
            )
        return (
            "Layer by layer, the first symbols reach positions "
            f"{', '.join(map(str, self.spread.typical_spans[1:]))}. One layer takes them all the way, as a "
            f"constant-depth shortcut would, in {direct}"
        )


@dataclass(frozen=True, eq=False)
class Verdict:
    mechanism: Mechanism
    reason: str
    quotient: Classes | None = None
    parts: list[StateDifference] = field(default_factory=list)


def decide(subject: Simulator, record: SampledAnswers) -> Verdict:
    task = subject.task
    exact = np.arange(task.n_classes)
    accuracy, skill = record.accuracy(exact), record.skill(exact)
    if np.isnan(skill):
        return Verdict("undetermined", "the position and the latest symbol give the answer, with no memory")
    if not record.tracks(exact):
        # With indirect labels an answer names no state, so there are no confused states to join.
        if task.is_direct and (classes := find_quotient(record, task.automaton)) is not None:
            name, share = name_quotient(task.automaton, classes), record.accuracy(classes)
            reason = (
                f"the model tracks which group of states the automaton is in ({share:.1%} right), and not "
            )
            reason += f"the state itself ({accuracy:.1%})"
            reason += f". The groups form {name}: {spell_classes(task.automaton, classes)}"
            return Verdict("quotient", reason, classes)
        if skill < LEARNED_SKILL:
            guess = (record.guesses(exact) == record.truth).mean()
            needed = guess + LEARNED_SKILL * (1 - guess)
            reason = (
                f"the model has not learned the task. It is right {accuracy:.1%} of the time, guessing gets "
                f"{guess:.1%}, and naming an algorithm takes {needed:.1%}"
            )
            return Verdict("undetermined", reason)
    if not subject.anatomy.state_sites:
        return Verdict(
            "undetermined",
            "no residual stream or recurrent state was found to patch; name them with wb.adapt(streams=...)",
        )
    found = answered_pairs(subject)
    parts = [_part(subject, *named) for named in zip(_names(task.automaton, found), found, strict=True)]
    mechanism, reason = _combined(parts)
    if mechanism != "undetermined" and any(p.borderline or p.mechanism == "undetermined" for p in parts):
        reason += ". This is borderline: another seed or more effort may give another name"
    return Verdict(mechanism, reason, parts=parts)


def _part(subject: Simulator, name: str, pairs: InputPairs) -> StateDifference:
    spread = prefix_patching(subject, pairs)
    recurs = subject.anatomy.recurrent or subject.task.scratchpad
    if spread is not None and 2 * pairs.window > subject.task.length >= _SHORTEST_SCAN:
        recurs = recurs or bool(np.diff(spread.typical_spans).max() <= -(-pairs.window // 8))
    return StateDifference(name, pairs, middle_patching(subject, pairs), spread, recurs)


def _names(automaton: Automaton, found: list[InputPairs]) -> list[str]:
    """What each kind of pair differs in. Two quotients of one size are told apart by a number."""
    names = [
        f"the state within {name_quotient(automaton, p.untouched)}"
        if p.untouched.any()
        else "the whole state"
        for p in found
    ]
    return [f"{n} ({names[: i + 1].count(n)})" if names.count(n) > 1 else n for i, n in enumerate(names)]


def _combined(parts: list[StateDifference]) -> tuple[Mechanism, str]:
    if all(part.pairs.window < _SHORTEST_SCAN and part.mechanism == "undetermined" for part in parts):
        return "undetermined", (
            "the last few symbols decide every answer, so all algorithms look alike here. "
            "Try an automaton with a longer memory, or a longer input"
        )
    clear = [part for part in parts if part.mechanism != "undetermined"]
    if 2 * len(clear) < len(parts):
        unclear = next(part for part in parts if part.mechanism == "undetermined")
        return "undetermined", f"the evidence falls between the known algorithms. {unclear.evidence}"
    examples = {part.mechanism: part for part in reversed(clear)}
    if len(examples) == 1:
        part = clear[0]
        return part.mechanism, f"the model {_MEANS[part.mechanism]}. {part.evidence}"
    told = (f"for {p.name}, the model {_MEANS[means]} ({means})" for means, p in examples.items())
    return "mixed", "; ".join(told)
