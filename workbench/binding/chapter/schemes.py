"""The sections on what the states hold."""

from collections.abc import Mapping

import pandas as pd
import torch

from probes import SchemeComparison, TensorProduct, compare_role_schemes
from workbench.binding.chapter import claims, published
from workbench.binding.chapter.claims import ORDERED
from workbench.binding.chapter.figures import beside_published, by_scheme, stacked
from workbench.binding.construction import construct
from workbench.binding.decomposition import decompose
from workbench.binding.one_hot import redraw
from workbench.binding.splits import FITTED_SEQUENCES, TEST_SEQUENCES
from workbench.binding.states import EncoderStates
from workbench.findings import Figure, Section, Table
from workbench.task import accuracy
from workbench.training.runs import Run

PLAIN_SCHEMES = ("left-to-right", "right-to-left", "bidirectional", "bag-of-words")
_NARROW = 3
_COMPARED = (*published.FINAL_STATES["copy"], "multiplied")


def scores(
    comparisons: Mapping[str, SchemeComparison], papers: Mapping[str, Mapping[str, float]]
) -> pd.DataFrame:
    table = stacked({task: comparison.table for task, comparison in comparisons.items()}, "task")
    theirs = [papers.get(task, {}).get(scheme) for task, scheme in table[["task", "scheme"]].values]
    return table.assign(published=pd.Series(theirs, dtype=float))


def calibration(runs: Mapping[str, Run]) -> Section:
    task, seen = runs["copy"].task, EncoderStates(runs["copy"].model, runs["copy"].task)
    built = {name: decompose(construct(runs[name].task), runs[name].task, PLAIN_SCHEMES) for name in ORDERED}
    order = torch.randperm(len(seen.batch), generator=torch.Generator().manual_seed(0))
    shuffled = compare_role_schemes(
        seen.encoder.read(seen.batch[order]),
        seen.batch.tokens,
        PLAIN_SCHEMES,
        mask=seen.mask,
        held_out=seen.held_out,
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
    picked = dict(zip(ORDERED, table["simplest fit"], strict=False))
    worst = min(accuracy(run.model, run.task, 5000, whole=True) for run in runs.values())
    return Section(
        "The method, on known answers",
        (
            "A GRU reads up to six digits, and a second GRU must copy, reverse, sort or interleave them "
            "from its last state alone. "
            f"The worst of the shipped models gets {worst:.1%} of unseen sequences entirely right.",
            "A tensor product representation gives each digit a filler vector and each place a role "
            "vector, and explains the state as an affine map of `Σ filler ⊗ role`. A role scheme says what "
            "a place is: its distance from the start, from the end or from both, its two neighbours "
            f"(Wickel), or nothing (bag of words). We fit on {FITTED_SEQUENCES:,} training sequences. "
            f"Substitution accuracy is the share of {TEST_SEQUENCES:,} unseen ones that the model gets "
            "entirely right from the fitted vector.",
            claims.instrument_finds_planted_roles(
                picked, by_scheme(scores(built, {})), 1 - shuffled.table["error"].min()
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
    score = by_scheme(table)
    title = (
        f"Left-to-right roles reach {score['copy', 'left-to-right']:.0%} on copy, and right-to-left roles "
        f"{score['reverse', 'right-to-left']:.0%} on reverse"
    )
    caption = (
        "Fits to the final state: the longer the bar, the better the scheme stands in for it. Diamonds are "
        "McCoy et al.'s. The bag of words is the control: it knows the digits and not their order. The CSV "
        "has each fit's held-out error and number of parameters."
    )
    return Section(
        "Which roles does each task use?",
        (
            claims.tasks_favour_an_end(score),
            claims.only_sorting_is_a_bag(score),
            Figure("final-states", beside_published(table, title), table, caption),
        ),
    )


def every_state(runs: Mapping[str, Run]) -> Section:
    table = scores(
        {
            name: decompose(runs[name].model, runs[name].task, list(schemes), every_state=True)
            for name, schemes in published.EVERY_STATE.items()
        },
        published.EVERY_STATE,
    )
    score = by_scheme(table)
    narrowed = pd.DataFrame({name: _narrowed(runs[name]) for name in ORDERED}).T
    columns = {"lost": "variance lost", "control": "by the control", "accuracy": "substitution accuracy"}
    lowest = min(score[task, "multiplied"] for task in ORDERED)
    return Section(
        "Recursive roles",
        (
            "Yedetore and Kim make roles by repeating a matrix: the item a places from the start and b "
            "from the end has the role `Lᵃ v`, `Rᵇ w`, their sum, or the product `Lᵃ u Rᵇ`. One fit now "
            "covers every state of the encoder. Each state in turn is replaced by the fitted one, and the "
            "encoder reads on from there.",
            claims.multiplied_roles_fit_every_state(score),
            Figure(
                "every-state",
                beside_published(table, f"Multiplied roles reach {lowest:.1%} or more on both tasks"),
                table,
                "Fits to every state. A full bar means that the model works as well from the fit as from "
                "its own state. Diamonds are Yedetore and Kim's.",
            ),
            "That alone is no evidence of recursion. Matrices with a side of six can give six places any "
            "roles at all, so each recursive scheme ties with its plain counterpart, and the product with "
            "bidirectional roles. Recursion constrains the roles only when the matrices are smaller. So we "
            f"narrow them to a side of {_NARROW}, and ask how much of the variance that the fit explained is "
            "lost. Roles made by such matrices would lose none. The control is the hand-built GRU, whose six "
            "roles are orthogonal and so have no compact recursion. A trained model must lose at most half "
            "as much.",
            claims.roles_are_recursive(narrowed),
            Table(
                "recursion",
                narrowed.map("{:.1%}".format).rename(columns=columns).reset_index(names="task"),
                f"Multiplied roles of side {_NARROW}, fitted to the final state.",
            ),
        ),
    )


def _narrowed(run: Run) -> dict[str, float]:
    trained, control = (
        decompose(model, run.task, "multiplied", d_role=[_NARROW, run.task.length]).fits
        for model in (run.model, construct(run.task))
    )
    accuracy = trained[0].substitution_accuracy or 0
    return {"lost": variance_lost(*trained), "control": variance_lost(*control), "accuracy": accuracy}


def variance_lost(narrow: TensorProduct, full: TensorProduct) -> float:
    return (narrow.error - full.error) / (1 - full.error)


def one_hot(runs: Mapping[str, Run]) -> Section:
    drawn = {name: redraw(runs[name].model, runs[name].task, "3 1 4 0 5 9") for name in ORDERED}
    untrained = redraw(runs["copy"].model.cfg.build(seed=0), runs["copy"].task).accuracy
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
    finding = claims.fillers_have_subspaces({name: each.accuracy for name, each in drawn.items()}, untrained)
    return Section("The states, redrawn", (finding, *figures))
