"""`decompile`: rewrite, prune and name, and then measure each program on fresh inputs."""

from collections.abc import Callable
from itertools import islice
from numbers import Real

import pandas as pd
import torch
from torch import nn
from tqdm.auto import tqdm

from workbench.decompiler.algebra import absorbed, expanded
from workbench.decompiler.cases import Cases, Frame
from workbench.decompiler.code import Code
from workbench.decompiler.floor import Floor
from workbench.decompiler.ladder import doubt_about, ladder_of
from workbench.decompiler.naming import named
from workbench.decompiler.opening import rewritten, transformer_in
from workbench.decompiler.printing import ProgramText
from workbench.decompiler.program import MOST_TERMS, Program
from workbench.decompiler.pruning import MOST_EXPANDED, Pruner
from workbench.decompiler.running import Execution
from workbench.decompiler.sampling import inputs_for
from workbench.decompiler.tabulating import counting_heads, tabulated
from workbench.errors import InputError
from workbench.failures.editing import Edits
from workbench.subject import Subject
from workbench.task import Task
from workbench.threads import free_threads

BUDGET = 60.0
"""The search's work at effort 1, in seconds of a typical core."""
# The share of it that naming may add.
_NAMING = 0.12
_MOST_VOTES, _SPREAD = 2**26, 141


def decompile(
    model: nn.Module,
    task: Task,
    agreement: float = 0.99,
    seed: int = 0,
    *,
    effort: float = 1.0,
    progress: bool = False,
) -> Program:
    """The shortest program found that gives all of a transformer's answers on that share of sequences.

    `effort` scales the search, which takes up to two minutes at 1. The model comes back as it was.
    """
    if isinstance(agreement, bool) or not isinstance(agreement, Real) or not 0 < agreement <= 1:
        raise InputError(f"agreement is a share of sequences, above 0 and at most 1, not {agreement!r}")
    if isinstance(model, nn.Module):
        transformer_in(model)
    shown = "{desc} {percentage:3.0f}% of the budget, {elapsed}"
    with free_threads(), tqdm(total=1.0, disable=not progress, bar_format=shown, desc="reading:") as bar:

        def report(stage: str, terms: int, spent: float) -> None:
            bar.n = min(1.0, spent)
            bar.set_description_str(f"{stage}: {terms:,} terms,")

        return decompiled(Subject.of(model, task, seed, effort), float(agreement), report)


@torch.inference_mode(False)
@torch.no_grad()
def decompiled(
    subject: Subject, agreement: float, report: Callable[[str, int, float], None] = lambda *_: None
) -> Program:
    whole, frame = rewritten(subject)
    report("searching for mistakes", whole.terms, 0)
    budget = BUDGET * subject.effort
    floor, fresh, held_out = inputs_for(whole, frame, subject, agreement, budget)
    pruner = Pruner(floor, budget, lambda stage, terms: report(stage, terms, floor.meter.work / budget))
    above = pruner.above_the_floor(whole)
    below = pruner.below_the_floor(above[-1])

    report("naming", above[-1].terms, floor.meter.work / budget)
    longer = [_finished(code) for code in _spaced([whole, *above])]
    limit = floor.meter.work + _NAMING * budget
    longer.insert(0, _named(longer[0], frame, floor, limit))
    shorter = [_named(_finished(code), frame, floor, limit + _NAMING * budget / 2) for code in below]
    longer[:0] = _as_one_table(longer[0], frame, floor, subject)

    report("measuring", longer[0].terms, floor.meter.work / budget)
    rows, chosen = ladder_of(longer, shorter, frame, fresh, held_out, floor)
    ladder, codes = pd.DataFrame(rows.values()), tuple(rows)
    mistakes, doubt = int(fresh.mistakes.sum() + held_out.mistakes.sum()), doubt_about(chosen, fresh)
    sample = Cases.joined([fresh[:256], held_out[:256]])
    return Program(ladder, len(fresh), mistakes, doubt, codes.index(chosen), codes, frame, sample)


def _spaced(codes: list[Code]) -> list[Code]:
    """Shortest first, each a tenth longer than the last. The whole model is always among them."""
    kept = [codes[-1]]
    for code in reversed(codes[1:-1]):
        kept += [code] * (1.1 * kept[-1].terms < code.terms < codes[0].terms)
    return [*kept, codes[0]]


def _finished(code: Code) -> Code:
    return absorbed(expanded(code) if code.terms <= MOST_EXPANDED else code)


def _named(code: Code, frame: Frame, floor: Floor, limit: float) -> Code:
    """A program that is above the floor must stay there, and one that is under it must get no worse."""
    if code.terms > MOST_TERMS or floor.meter.work > limit:
        return code
    cases = floor.working()

    def differing(code: Code) -> int:
        return int(cases.differences(Execution(code, cases.inputs, floor.meter).logits).sum())

    def survives(new: Code) -> bool:
        return floor.meter.work < limit and (floor.holds(new) if is_above else differing(new) <= most)

    is_above, most = floor.holds(code), differing(code)
    return named(code, frame, cases, floor.meter, survives)


def _as_one_table(code: Code, frame: Frame, floor: Floor, subject: Subject) -> list[Code]:
    """A count and a table, if they keep the agreement with fewer numbers than the program has."""
    fits = frame.width**2 < min(ProgramText(code, frame, {}).numbers, _MOST_VOTES / len(frame.classes))
    if frame.prompts or not fits or code.terms <= 3:
        return []
    if not (heads := counting_heads(code, floor.drawn[:16].inputs)):
        return []
    parts = [floor.drawn, floor.hard]
    # The task's own inputs seldom reach the extreme counts.
    edits = Edits.of(subject, subject.task, _SPREAD)
    if edits and len(spread := edits.reweighted(8 * len(floor.drawn))):
        parts.append(frame.cases(subject, spread))
    return list(islice(filter(floor.holds, tabulated(code, heads, Cases.joined(parts), frame.width)), 1))
