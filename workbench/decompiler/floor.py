"""The floor on agreement that each shorter program must clear, and the few inputs that guide the search."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from workbench.decompiler.cases import Cases, pieces
from workbench.decompiler.code import Code
from workbench.decompiler.running import Execution, Meter

# The search sees these inputs, so it may use only part of the allowance that holds on fresh ones.
_ALLOWED_SHARE = 0.4
# Fewer mistakes than these say nothing about the share that is kept.
_FEWEST_MISTAKES = 20


def mistakes_to_keep(agreement: float, mistakes: int) -> float:
    """The share that a program must make too: 90% at 99% agreement, and all of them at 100%."""
    return max(0, 1 - 10 * (1 - agreement)) if mistakes >= _FEWEST_MISTAKES else 0


@dataclass(eq=False)
class Floor:
    """`drawn` come from the task, and `hard` are inputs that the model gets wrong or nearly wrong."""

    drawn: Cases
    hard: Cases
    agreement: float
    n_working: int
    meter: Meter = field(default_factory=Meter)
    _turn: int = 0
    _missed: list[Cases] = field(default_factory=list)

    def working(self) -> Cases:
        """Drawn and hard inputs, other ones each time, and the latest on which a program went wrong."""
        n = self.n_working
        self._turn += 1
        shares = (self.drawn, n // 4), (self.hard, n // 2)
        parts = [
            cases[(self._turn * k + torch.arange(min(k, len(cases)))) % len(cases)] for cases, k in shares
        ]
        if self._missed:
            self._missed = [Cases.joined(self._missed[::-1])[: max(1, n // 4)]]
        return Cases.joined(parts + self._missed)

    def holds(self, code: Code) -> bool:
        allowed = _ALLOWED_SHARE * (1 - self.agreement) * len(self.drawn)
        if not self._within(code, self._drawn, allowed, False):
            return False
        if self.agreement == 1:
            return self._within(code, self._hard, 0, False)
        kept = mistakes_to_keep(self.agreement, mistakes := int(self.hard.mistakes.sum()))
        return not kept or self._within(code, self._hard, _ALLOWED_SHARE * (1 - kept) * mistakes, True)

    def _within(self, code: Code, parts: list[Cases], allowed: float, mistakes_only: bool) -> bool:
        for number, part in enumerate(parts):
            differs = part.differences(Execution(code, part.inputs, self.meter).logits)
            if differs.any():
                self._missed.append(part[differs.any(1).nonzero()[: max(1, self.n_working // 16), 0]])
            allowed -= int((differs & part.mistakes).sum() if mistakes_only else differs.any(1).sum())
            if allowed < 0:
                # The next program is likely to fail here too.
                parts.insert(0, parts.pop(number))
                return False
        return True

    @cached_property
    def _drawn(self) -> list[Cases]:
        return [self.drawn[rows] for rows in pieces(self.drawn.inputs)]

    @cached_property
    def _hard(self) -> list[Cases]:
        return [self.hard[rows] for rows in pieces(self.hard.inputs)]
