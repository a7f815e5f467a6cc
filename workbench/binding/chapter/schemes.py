"""The sections on what the states hold."""

from collections.abc import Mapping

import pandas as pd
import torch

from probes import SchemeComparison, compare_role_schemes
from workbench.binding.chapter import published
from workbench.binding.chapter.figures import beside_published, stacked
from workbench.binding.construction import construct
from workbench.binding.decomposition import decompose
from workbench.binding.one_hot import redraw
from workbench.binding.trial import FITTED_SEQUENCES, TEST_SEQUENCES, Trial
from workbench.findings import Check, Figure, Finding, Section, Table
from workbench.task import accuracy
from workbench.training.runs import Run

ORDERED = {"copy": "left-to-right", "reverse": "right-to-left"}
"""The tasks that have an update rule, and the roles that it binds."""
PLAIN_SCHEMES = ("left-to-right", "right-to-left", "bidirectional", "bag-of-words")
_COMPARED = (*published.FINAL_STATES["copy"], "multiplied")


def scores(
    comparisons: Mapping[str, SchemeComparison], papers: Mapping[str, Mapping[str, float]]
) -> pd.DataFrame:
    table = stacked({task: comparison.table for task, comparison in comparisons.items()}, "task")
    theirs = [papers.get(task, {}).get(scheme) for task, scheme in table[["task", "scheme"]].values]
    return table.assign(published=pd.Series(theirs, dtype=float))


def _substitution(table: pd.DataFrame) -> dict[tuple[str, str], float]:
    return dict(table.set_index(["task", "scheme"])["substitution_accuracy"])


def calibration(runs: Mapping[str, Run]) -> Section:
    task, trial = runs["copy"].task, Trial.of(runs["copy"].model, runs["copy"].task)
    built = {name: decompose(construct(runs[name].task), runs[name].task, PLAIN_SCHEMES) for name in ORDERED}
    order = torch.randperm(len(trial.tokens), generator=torch.Generator().manual_seed(0))
    shuffled = compare_role_schemes(
        trial.states[order, -1], trial.tokens, PLAIN_SCHEMES, mask=trial.mask, held_out=trial.held_out
    )
    cases = {f"constructed {name}": comparison for name, comparison in built.items()}
    cases["untrained"] = decompose(runs["copy"].model.cfg.build(seed=0), task, PLAIN_SCHEMES)
    cases["trained, shuffled across sequences"] = shuffled
    table = pd.DataFrame(
        [
            (name, c.best.scheme if c.best else "none", f"{1 - c.table['error'].min():.1%}")
            for name, c in cases.items()
        ],
        columns=["states", "simplest fit", "most variance explained"],
    )
    picked = table["simplest fit"][: len(ORDERED)] == list(ORDERED.values())
    planted = min(built[name][scheme].substitution_accuracy or 0 for name, scheme in ORDERED.items())
    checks = (
        Check("Planted schemes picked", picked.mean(), "≥", 1, ".0%"),
        Check("Their substitution accuracy", planted, "≥", 0.99),
        Check("Variance explained, shuffled", 1 - shuffled.table["error"].min(), "<", 0.01),
    )
    worst = min(accuracy(run.model, run.task, 5000, whole=True) for run in runs.values())
    return Section(
        "The method, on known answers",
        (
            "A GRU reads up to six digits, and a second GRU must copy, reverse, sort or interleave them "
            "from its last state alone. Each task has one trained model, the only seed that was trained, "
            f"and the worst of them gets {worst:.1%} of unseen sequences entirely right.",
            "A tensor product representation gives each digit a filler vector and each place a role "
            "vector, and explains the state as an affine map of `Σ filler ⊗ role`. A role scheme says what "
            "a place is: its distance from the start, from the end or from both, its two neighbours "
            f"(Wickel), or nothing (bag of words). We fit on {FITTED_SEQUENCES:,} training sequences. "
            f"Substitution accuracy is the share of {TEST_SEQUENCES:,} unseen ones that the model gets "
            "entirely right from the fitted vector.",
            Finding(
                "The instrument finds the roles of a hand-built GRU, and none in shuffled states.",
                checks,
                ours=True,
            ),
            Table(
                "calibration",
                table,
                "The constructions bind left-to-right roles to copy, and right-to-left ones to reverse. An "
                "untrained GRU lets old inputs fade, which is a tensor product too, so variance explained "
                "alone says little.",
            ),
        ),
    )


def final_states(runs: Mapping[str, Run]) -> Section:
    table = scores(
        {
            name: decompose(run.model, run.task, _COMPARED if name in ORDERED else PLAIN_SCHEMES)
            for name, run in runs.items()
        },
        published.FINAL_STATES,
    )
    score = _substitution(table)
    lead = {task: score[task, "left-to-right"] - score[task, "right-to-left"] for task in ORDERED}
    order = Finding(
        "Copying favours left-to-right roles and reversal right-to-left ones; bidirectional roles fit both.",
        (
            Check("Lead of left-to-right on copy", lead["copy"], "≥", 0.5),
            Check("Lead of right-to-left on reverse", -lead["reverse"], "≥", 0.5),
            Check(
                "Bidirectional, worse task", min(score[task, "bidirectional"] for task in ORDERED), "≥", 0.98
            ),
        ),
        published="leads of 76 and 93 points; bidirectional 99%",
    )
    bag = Finding(
        "A bag of words accounts for sorting, and not for copying or reversal.",
        (
            Check("Sort", score["sort", "bag-of-words"], "≥", 0.8),
            *(Check(task.capitalize(), score[task, "bag-of-words"], "<", 0.1) for task in ORDERED),
        ),
        published="89%, 0% and 0%",
    )
    title = (
        f"Left-to-right roles reach {score['copy', 'left-to-right']:.0%} on copy, and right-to-left roles "
        f"{score['reverse', 'right-to-left']:.0%} on reverse"
    )
    caption = (
        "Fits to the final state, beside McCoy et al. The bag of words is the control: it knows the digits "
        "and not their order. The CSV has each fit's held-out error and number of parameters."
    )
    return Section(
        "Which roles does each task use?",
        (order, bag, Figure("final-states", beside_published(table, title), table, caption)),
    )


def every_state(runs: Mapping[str, Run]) -> Section:
    table = scores(
        {
            name: decompose(runs[name].model, runs[name].task, list(schemes), every_state=True)
            for name, schemes in published.EVERY_STATE.items()
        },
        published.EVERY_STATE,
    )
    score = _substitution(table)
    copier = runs["copy"]
    trained, control = (
        decompose(model, copier.task, "multiplied", d_role=3)["multiplied"].substitution_accuracy or 0
        for model in (copier.model, construct(copier.task))
    )
    lowest = min(score[task, "multiplied"] for task in ORDERED)
    return Section(
        "Recursive roles",
        (
            "Yedetore and Kim make roles by repeating a matrix: the item a places from the start and b "
            "from the end has the role `Lᵃ v`, `Rᵇ w`, their sum, or the product `Lᵃ u Rᵇ`. One fit now "
            "covers every state of the encoder. Each state in turn is replaced by the fitted one, and the "
            "encoder reads on from there.",
            Finding(
                "Multiplied recursive roles reproduce every state of GRUs that copy and reverse.",
                tuple(Check(task.capitalize(), score[task, "multiplied"], "≥", 0.98) for task in ORDERED),
                published="100% on both",
            ),
            Figure(
                "every-state",
                beside_published(table, f"Multiplied roles reach {lowest:.1%} or more on both tasks"),
                table,
                "Fits to every state, beside Yedetore and Kim.",
            ),
            "That alone is no evidence of recursion. Matrices with a side of six can give six places any "
            "roles at all, so each recursive scheme ties with its plain counterpart, and the product with "
            "bidirectional roles. Recursion constrains the roles only when the matrices are smaller. At "
            f"side three, multiplied roles reach {trained:.1%} on the trained copier's final state. The "
            "control is the constructed copier, whose six roles are orthogonal and so have no compact "
            f"recursion; it gives {control:.1%}. That difference of {100 * (trained - control):.1f} points "
            "is all the evidence for recursion that this test finds.",
        ),
    )


def one_hot(runs: Mapping[str, Run]) -> Section:
    drawn = {name: redraw(runs[name].model, runs[name].task, "3 1 4 0 5 9") for name in ORDERED}
    checks = tuple(
        Check(f"Digits unbound, {name}", result.accuracy, "≥", 0.9) for name, result in drawn.items()
    )
    figures = [
        Figure(
            f"one-hot-{name}",
            result.plot(),
            result.table,
            f"The {name} model's states (above), and the same states after one affine map (below). "
            f"Dots mark the true digits. Each role is scaled so that its true digit averages one. {hint}",
        )
        for (name, result), hint in zip(
            drawn.items(),
            ("The rule keeps a digit in its role.", "The rule moves each digit on by one role."),
            strict=True,
        )
    ]
    claim = "With one-hot roles, the fillers appear in subspaces of their own."
    return Section("The states, redrawn", (Finding(claim, checks), *figures))
