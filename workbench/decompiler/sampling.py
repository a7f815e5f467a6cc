"""The inputs that guide the search and those that score it, as many as the budget pays for."""

from dataclasses import replace

import torch

from workbench.decompiler.cases import Cases, Frame
from workbench.decompiler.code import Code
from workbench.decompiler.cutting import cuts_of
from workbench.decompiler.floor import Floor
from workbench.decompiler.opening import rewritten
from workbench.decompiler.running import Execution, Meter
from workbench.decompiler.verifying import every_input
from workbench.failures.editing import Edits
from workbench.failures.search import hard_inputs
from workbench.failures.trials import Trials, distinct_rows, joined, real_tokens
from workbench.subject import Subject
from workbench.task import Batch, shifts_of

_FITTING, _FRESH, _SIZING, _HARD, _MOST_SEARCHES = 141, 142, 143, 144, 4
_FEWEST_WORKING, _FEWEST_DRAWN, _MOST_DRAWN, _HARD_INPUTS, _MOST_LISTED = 32, 500, 4096, 1024, 2**15


def inputs_for(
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


@torch.no_grad()
def least_work(subject: Subject) -> float:
    """About what the smallest useful search costs, in seconds of a typical core."""
    code, frame = rewritten(subject)
    fixed, each = _costs(code, frame, subject)
    return 3 * len(list(cuts_of(code))) * (fixed + each * _FEWEST_WORKING) + 20 * each * _FEWEST_DRAWN


def _costs(code: Code, frame: Frame, subject: Subject) -> tuple[float, float]:
    """The work of running a program at all, and that for each sequence."""
    inputs, meters = frame.inputs(subject.sample(9, _SIZING))[0], (Meter(), Meter())
    for meter, copies in zip(meters, (1, 2), strict=True):
        Execution(code, inputs[torch.arange(len(inputs)).repeat(copies)], meter).logits  # noqa: B018
    extra = meters[1].work - meters[0].work
    return meters[0].work - extra, extra / len(inputs)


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
