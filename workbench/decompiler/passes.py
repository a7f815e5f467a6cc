"""`decompile`: rewrite, prune and name, and then measure each program on fresh inputs."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from numbers import Real

import pandas as pd
import torch
from torch import nn
from tqdm.auto import tqdm

from workbench.decompiler.algebra import absorbed, expanded
from workbench.decompiler.cases import Cases, Frame, logits_of
from workbench.decompiler.code import Code
from workbench.decompiler.cutting import cuts_of
from workbench.decompiler.floor import Floor, mistakes_to_keep
from workbench.decompiler.naming import named
from workbench.decompiler.opening import rewritten, transformer_in
from workbench.decompiler.printing import Listing
from workbench.decompiler.program import MOST_TERMS, Program
from workbench.decompiler.pruning import MOST_EXPANDED, Pruner
from workbench.decompiler.running import Meter, Run
from workbench.decompiler.tabulating import counting_heads, tabulated
from workbench.decompiler.verifying import every_input
from workbench.errors import InputError
from workbench.failures.editing import Edits
from workbench.failures.search import hard_inputs
from workbench.failures.trials import Trials, distinct_rows, joined, real_tokens
from workbench.subject import Subject
from workbench.task import Batch, Task, shifts_of
from workbench.threads import free_threads

Row = dict[str, float]
BUDGET = 60.0
"""The search's work at effort 1, in seconds of a typical core."""
# The share of it that naming may add.
_NAMING = 0.12
_MOST_VOTES = 2**26
_FITTING, _FRESH, _SIZING, _HARD, _MOST_SEARCHES = 141, 142, 143, 144, 4
_FEWEST_WORKING, _FEWEST_DRAWN, _MOST_DRAWN, _HARD_INPUTS, _MOST_LISTED = 32, 500, 4096, 1024, 2**15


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
    floor, fresh, held_out = _inputs(whole, frame, subject, agreement, budget)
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
    rows, chosen = _ladder(longer, shorter, frame, fresh, held_out, agreement)
    ladder, codes = pd.DataFrame(rows.values()), tuple(rows)
    mistakes, doubt = int(fresh.mistakes.sum() + held_out.mistakes.sum()), _doubt(chosen, fresh)
    sample = Cases.joined([fresh[:256], held_out[:256]])
    return Program(ladder, len(fresh), mistakes, doubt, codes.index(chosen), codes, frame, sample)


def _ladder(
    longer: list[Code], shorter: list[Code], frame: Frame, fresh: Cases, hard: Cases, agreement: float
) -> tuple[dict[Code, Row], Code]:
    """The programs that are worth showing, shortest first, and the first of them that is good enough."""
    kept = mistakes_to_keep(agreement, mistakes := int(fresh.mistakes.sum() + hard.mistakes.sum()))
    # With a standard error to spare, so that the promise holds on other inputs too.
    least, kept = (
        x + (x * (1 - x) / max(n, 1)) ** 0.5 for x, n in ((agreement, len(fresh)), (kept, mistakes))
    )
    *longer, whole = longer
    rows: dict[Code, Row] = {}

    def agrees(code: Code) -> bool:
        return rows[code]["agreement"] >= min(1, least)

    def passes(code: Code) -> bool:
        return agrees(code) and not rows[code]["mistakes_matched"] < min(1, kept)

    for code in dict.fromkeys([*longer, *shorter]):
        is_a_step = (
            code in shorter or not any(map(passes, rows)) or code.terms >= 2.5 * max(x.terms for x in rows)
        )
        if is_a_step and code.terms < whole.terms:
            rows[code] = _measured(code, frame, fresh, hard)
    rows = {code: rows[code] for code in sorted(rows, key=lambda code: code.terms)}
    rows[whole] = _measured(whole, frame, fresh, hard)
    chosen, shown = next(filter(passes, rows), whole), dict[Code, Row]()
    if chosen.terms > MOST_TERMS:
        # Keeping the mistakes is not worth a program that is too long to read.
        chosen = next((code for code in rows if agrees(code) and code.terms <= MOST_TERMS), chosen)
    for code, row in rows.items():
        adds = all(
            row["agreement"] > x["agreement"] - 0.005 and code.terms > x["terms"] for x in shown.values()
        )
        shown |= {code: row} if adds or code in (chosen, whole) else {}
    return shown, chosen


@torch.no_grad()
def least_work(subject: Subject) -> float:
    """About what the smallest useful search costs, in the units of `BUDGET`."""
    code, frame = rewritten(subject)
    fixed, each = _costs(code, frame, subject)
    return 3 * len(list(cuts_of(code))) * (fixed + each * _FEWEST_WORKING) + 20 * each * _FEWEST_DRAWN


def _costs(code: Code, frame: Frame, subject: Subject) -> tuple[float, float]:
    """The work of running a program at all, and that for each sequence."""
    inputs, meters = frame.inputs(subject.sample(9, _SIZING))[0], (Meter(), Meter())
    for meter, copies in zip(meters, (1, 2), strict=True):
        Run(code, inputs[torch.arange(len(inputs)).repeat(copies)], meter).logits  # noqa: B018
    extra = meters[1].work - meters[0].work
    return meters[0].work - extra, extra / len(inputs)


def _inputs(
    code: Code, frame: Frame, subject: Subject, agreement: float, budget: float
) -> tuple[Floor, Cases, Cases]:
    """What the search may use, then fresh inputs and hard ones that it never sees."""
    each, task = _costs(code, frame, subject)[1], subject.task
    n = int(min(max(budget / 50 / each, _FEWEST_DRAWN), _MOST_DRAWN * max(1, subject.effort)))
    n_working = int(min(max(budget / 2500 / each, _FEWEST_WORKING), 1024))
    if rows := task.rows_available():
        # A search of a fixed data set would show the pruner the rows that are kept for scoring.
        both = frame.cases(subject, subject.sample(max(2, min(2 * n, rows)), _FITTING))
        drawn, fresh = both[::2], both[1::2]
        hard = drawn[drawn.margins(drawn.logits).where(~drawn.mistakes.any(1), -1).argsort()[:_HARD_INPUTS]]
        return Floor(drawn, hard, agreement, n_working), fresh, fresh[:0]
    drawn, fresh = (frame.cases(subject, subject.sample(n, stream)) for stream in (_FITTING, _FRESH))
    hard = frame.cases(subject, _hard(subject, n))
    # Each distribution takes its turn in that batch, so every second row might be all of one kind.
    order = torch.randperm(len(hard), generator=torch.Generator().manual_seed(subject.seed))
    fitted, held_out = hard[order[::2].sort().values], hard[order[1::2]]
    if agreement == 1 and (edits := Edits.of(subject, task)) and (listed := every_input(edits, _MOST_LISTED)):
        fitted = Cases.joined([fitted, frame.cases(subject, listed)])
    return Floor(drawn, fitted, agreement, n_working), fresh, held_out


def _hard(subject: Subject, n: int) -> Batch:
    """A program is for the task's lengths, so only the shifts that keep them supply mistakes."""
    widths = [subject.sample(2, _SIZING, shift).tokens.shape[1] for shift in shifts_of(subject.task).values()]
    searching, found = replace(subject, effort=subject.effort / 2), []
    # Where the model is cheap and its mistakes are rare, further searches add to them.
    for stream in range(_HARD, _HARD + (_MOST_SEARCHES if n >= _MOST_DRAWN and subject.effort >= 1 else 1)):
        batch = hard_inputs(searching, min(n // 2, _HARD_INPUTS), stream, shifted=subject.width in widths)
        found.append(batch[real_tokens(batch).sum(1) <= subject.width])
        if not _HARD_INPUTS / 50 < Trials.of(subject, found[-1], subject.task).fails.sum() < _HARD_INPUTS:
            break
    batch = joined(found)
    return batch[distinct_rows(batch)]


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
        return int(cases.differences(Run(code, cases.inputs, floor.meter).logits).sum())

    def survives(new: Code) -> bool:
        return floor.meter.work < limit and (floor.holds(new) if is_above else differing(new) <= most)

    is_above, most = floor.holds(code), differing(code)
    return named(code, frame, cases, floor.meter, survives)


def _as_one_table(code: Code, frame: Frame, floor: Floor, subject: Subject) -> list[Code]:
    """A count and a table, if they keep the agreement with fewer numbers than the program has."""
    fits = frame.width**2 < min(Listing(code, frame, {}).numbers, _MOST_VOTES / len(frame.classes))
    if frame.prompts or not fits or code.terms <= 3:
        return []
    if not (heads := counting_heads(code, floor.drawn[:16].inputs)):
        return []
    parts = [floor.drawn, floor.hard]
    # The task's own inputs seldom reach the extreme counts.
    edits = Edits.of(subject, subject.task, _FITTING)
    if edits and len(spread := edits.reweighted(8 * len(floor.drawn))):
        parts.append(frame.cases(subject, spread))
    return list(islice(filter(floor.holds, tabulated(code, heads, Cases.joined(parts), frame.width)), 1))


def _measured(code: Code, frame: Frame, fresh: Cases, hard: Cases) -> Row:
    cases = Cases.joined([fresh, hard])
    logits = logits_of(code, cases.inputs)
    differs, found = cases.differences(logits), int(cases.mistakes.sum())
    shared = int((cases.mistakes & ~differs).sum())
    made = int(((logits.argmax(-1) != cases.truth) & cases.inputs.scored).sum())
    return {
        "terms": code.terms,
        "numbers": Listing(code, frame, {}).numbers,
        "named": all(term.rule for line in code.lines.values() for term in line.terms),
        "agreement": float((~differs[: len(fresh)].any(1)).double().mean()),
        "mistakes_matched": shared / found if found else math.nan,
        "mistakes_real": shared / made if made else math.nan,
    }


def _doubt(code: Code, fresh: Cases) -> str | None:
    truth = fresh.truth[fresh.inputs.scored]
    right, guess = 1 - fresh.mistakes.sum() / len(truth), truth.bincount().max() / len(truth)
    if right - guess < (1 - guess) / 10:
        return f"the model gets {right:.0%} of answers right, and a fixed guess {guess:.0%}"
    if code.terms > MOST_TERMS:
        return f"the search did not get under {MOST_TERMS} terms at this agreement"
    return None
