"""Measure programs on inputs that the search never saw, and choose one."""

import math
from functools import cache

import pandas as pd

from workbench.decompiler.cases import Cases, Frame, logits_of
from workbench.decompiler.code import PROMPTS, Code
from workbench.decompiler.floor import Floor, mistakes_to_keep
from workbench.decompiler.printing import ProgramText
from workbench.decompiler.program import MOST_TERMS

Row = dict[str, float]
_CLEARLY_LEARNED = 0.95


def ladder_of(
    longer: list[Code], shorter: list[Code], frame: Frame, fresh: Cases, hard: Cases, floor: Floor
) -> tuple[dict[Code, Row], Code]:
    """The programs that are worth showing, shortest first, and the first of them that is good enough."""
    agreement = floor.agreement
    kept = mistakes_to_keep(agreement, mistakes := int(fresh.mistakes.sum() + hard.mistakes.sum()))
    # With a standard error to spare, so that the promise holds on other inputs too.
    least, kept = (
        x + (x * (1 - x) / max(n, 1)) ** 0.5 for x, n in ((agreement, len(fresh)), (kept, mistakes))
    )
    *longer, whole = longer
    rows: dict[Code, Row] = {}

    @cache
    def agrees(code: Code) -> bool:
        """One from under the floor must clear that too, or the luckiest of many would be chosen."""
        return rows[code]["agreement"] >= min(1, least) and (code not in shorter or floor.holds(code))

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


def _measured(code: Code, frame: Frame, fresh: Cases, hard: Cases) -> Row:
    cases = Cases.joined([fresh, hard])
    logits = logits_of(code, cases.inputs)
    differs, found = cases.differences(logits), int(cases.mistakes.sum())
    shared = int((cases.mistakes & ~differs).sum())
    made = int(((logits.argmax(-1) != cases.truth) & cases.inputs.scored).sum())
    return {
        "terms": code.terms,
        "numbers": ProgramText(code, frame, {}).numbers,
        "named": all(term.rule for line in code.lines.values() for term in line.terms),
        "agreement": float((~differs[: len(fresh)].any(1)).double().mean()),
        "mistakes_matched": shared / found if found else math.nan,
        "mistakes_real": shared / made if made else math.nan,
    }


def doubt_about(code: Code, fresh: Cases) -> str | None:
    inputs, truth = fresh.inputs, fresh.truth[fresh.inputs.scored]
    # Even random weights can echo the current token, which is often the answer.
    clues = (inputs.asked if PROMPTS in code.sizes else inputs.tokens.gather(1, inputs.asked))[inputs.scored]
    guess = pd.crosstab(clues.numpy(), truth.numpy()).max(axis=1).sum() / len(truth)
    right = 1 - float(fresh.mistakes.sum()) / len(truth)
    if right < min(_CLEARLY_LEARNED, guess + (1 - guess) / 10):
        return f"the model gets {right:.0%} of answers right, and a guess from one token gets {guess:.0%}"
    if code.terms > MOST_TERMS:
        return f"the search did not get under {MOST_TERMS} terms at this agreement"
    return None
