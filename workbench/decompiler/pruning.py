"""The second pass: cut what costs least, first whole edges and then single terms."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from workbench.decompiler.algebra import expanded, tidied
from workbench.decompiler.cases import Cases
from workbench.decompiler.code import Code
from workbench.decompiler.cutting import Cut, applied, cuts_of, refitted
from workbench.decompiler.floor import Floor
from workbench.decompiler.running import Execution

MOST_EXPANDED = 200
# Shares of the budget at which each stage stops.
_EDGES, _TERMS, _ANSWERS, _LADDER = 0.4, 0.75, 0.82, 1.0
_REFIT_STEPS, _NEGLIGIBLE, _SMALL = 20, 1e-7, 100
Loss = Callable[[Execution, Cases, Execution], float]


@dataclass(eq=False)
class Pruner:
    """`harm` is what each cut added to the loss when it was last tried, for the terms that it saved."""

    floor: Floor
    budget: float
    report: Callable[[str, int], None]
    harm: dict[Cut, float] = field(default_factory=dict)

    def above_the_floor(self, code: Code) -> list[Code]:
        """Ever shorter programs that keep the agreement, from the whole model down."""
        rungs = self._descent(tidied(code), "cutting edges", _EDGES, _divergence, patience=3)
        if rungs[-1].terms <= MOST_EXPANDED:
            rungs[-1] = expanded(rungs[-1])
            self.harm.clear()
        rungs += self._descent(rungs[-1], "cutting terms", _TERMS, _divergence, patience=10)[1:]
        # What only sets the model's confidence matters to the divergence, and to no answer.
        last = replace(self, harm={})
        return rungs + last._descent(rungs[-1], "cutting terms", _ANSWERS, _disagreement, patience=4)[1:]

    def below_the_floor(self, code: Code) -> list[Code]:
        """Shorter programs still, each with a half or two thirds of the terms of the last."""
        rungs = []
        while code.terms > 2:
            target = code.terms * 2 // (3 if code.terms < _SMALL else 4)
            shorter = self._shortened(code, self.floor.working(), _divergence, target, math.inf, set(), None)[
                0
            ]
            if shorter.terms >= code.terms:
                break
            code = expanded(shorter) if shorter.terms <= _SMALL else shorter
            # Small programs are cheap to refit, and some of them climb back over the floor.
            for _ in range(3 if code.terms <= _SMALL // 4 else 1):
                if self._has_time(_LADDER) and not self.floor.holds(code):
                    code = refitted(code, self.floor.working(), self.floor.meter, _REFIT_STEPS // 2)
            rungs.append(code)
            self.report("building the ladder", code.terms)
        return rungs

    def _descent(self, code: Code, stage: str, share: float, loss: Loss, patience: int) -> list[Code]:
        """Take many cuts at once. If the floor breaks, refit; if it still does, step back and take fewer."""
        rungs, stride, barred, failures = [code], math.inf, set[Cut](), 0
        while failures < patience and self._has_time(share):
            self.report(stage, code.terms)
            cases = self.floor.working()
            shorter, taken = self._shortened(code, cases, loss, code.terms // 2, stride, barred, share)
            if not taken:
                break
            if not (holds := self.floor.holds(shorter)):
                shorter = refitted(shorter, self.floor.working(), self.floor.meter, _REFIT_STEPS)
                holds = self.floor.holds(shorter)
            if holds:
                code, stride, failures = shorter, len(taken) * 3 // 2 + (not failures), max(0, failures - 1)
                rungs.append(code)
            elif len(taken) > 1:
                stride = max(1, len(taken) // 3)
            else:
                stride, failures = 1, failures + 1
                barred.add(taken[0])
        return rungs

    def _shortened(
        self,
        code: Code,
        cases: Cases,
        loss: Loss,
        target: int,
        most: float,
        barred: set[Cut],
        share: float | None,
    ) -> tuple[Code, list[Cut]]:
        """Greedy cuts down to a size. A cut is tried anew only when its old harm is the least.

        With no share of the budget to stop at, the old harms decide alone once the budget is spent.
        """
        run, taken, tried = Execution(code, cases.inputs, self.floor.meter), list[Cut](), set[Cut]()
        now, possible = loss(run, cases, run), set(cuts_of(code)) - barred
        queue = sorted(
            (self.harm.get(cut, -1.0 if self._has_time(_LADDER) else 1.0), cut) for cut in possible
        )
        while queue and run.code.terms > target and len(taken) < most and self._has_time(share or math.inf):
            if (cut := heapq.heappop(queue)[1]) not in possible:
                continue
            trial = Execution(applied(cut, run), cases.inputs, self.floor.meter, run)
            saved = run.code.terms - trial.code.terms
            if not trial.code.terms or (saved <= 0 and cut.kind in ("merge", "linear")):
                continue
            if self._has_time(_LADDER):
                new = loss(trial, cases, run)
                self.harm[cut] = harm = max(new - now, 0) / max(saved, 1) ** 0.5
                if queue and cut not in tried and harm > 1.5 * max(queue[0][0], 0) + _NEGLIGIBLE:
                    tried.add(cut)
                    heapq.heappush(queue, (harm, cut))
                    continue
                now = new
            run, possible, tried = trial, possible & set(cuts_of(trial.code)), set()
            taken.append(cut)
        return run.code, taken

    def _has_time(self, share: float) -> bool:
        return self.floor.meter.work < share * self.budget


def _divergence(run: Execution, cases: Cases, before: Execution) -> float:
    """The logits may be scaled back to their former size, so that a part which only amplifies can go."""
    new, old = (each.logits[cases.inputs.scored] for each in (run, before))
    run.meter.work += 1e-8 * new.numel()
    ratio = (old - old.mean(1, keepdim=True)).norm() / (new - new.mean(1, keepdim=True)).norm()
    return float(min(cases.divergence(new), cases.divergence(new * ratio.clamp(max=20))))


def _disagreement(run: Execution, cases: Cases, before: Execution) -> float:
    differing = cases.differences(run.logits).sum() / cases.inputs.scored.sum()
    return float(differing) + 1e-4 * _divergence(run, cases, before)
