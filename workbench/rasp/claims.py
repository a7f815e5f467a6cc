"""The chapter's claims and their bars. `cells` has a row for each program, from one case of the sweep."""

import pandas as pd

from workbench.findings import Check, Finding, all_of
from workbench.rasp.diagnosis.heads import MATCH
from workbench.rasp.experiments import PUBLISHED

SOLVED, FALL, RECOVERED = 0.95, 0.02, 0.95


def compiler_is_exact(library: pd.DataFrame, random: pd.DataFrame, hard: pd.DataFrame) -> Finding:
    wrong = library.wrong.sum() + random.disagreements.sum() + (hard.model != hard.interpreter).sum()
    inputs = f"{library.inputs.sum() + random.inputs.sum() + len(hard):,} inputs"
    compiled = Check(f"Compiled, of {len(random)} random programs", (random.refusal == "").mean(), "≥", 0.9)
    check = Check(
        f"Wrong on {inputs} to the library, random programs and tracr's hard cases", wrong, "≤", 0, "d"
    )
    return Finding("A compiled model equals the interpreter.", (check,), ours=True, premises=(compiled,))


def own_program_alone_is_accepted(pairs: pd.DataFrame) -> Finding:
    right = (pairs.accepted == (pairs.model == pairs.program)).groupby(pairs.model).all()
    return Finding(
        "The hypothesis test finds the program that a model runs, and no other.",
        (all_of("Models with the right verdict on every program", right),),
        ours=True,
    )


def wiring_is_recovered(models: pd.DataFrame) -> Finding:
    right = models["right"].sum()
    checks = (
        Check("Kept edges that are true", right / max(models["kept"].sum(), 1), "≥", RECOVERED),
        Check("True edges that are kept", right / models["true"].sum(), "≥", RECOVERED),
        all_of("Untrained models with no circuit", models["kept_untrained"] == 0),
    )
    premise = Check("Models", len(models), "≥", 30, "d")
    return Finding(
        "The circuit search finds the wiring that was put there.", checks, ours=True, premises=(premise,)
    )


def size_is_enough(cells: pd.DataFrame, commonest: float) -> Finding:
    published = PUBLISHED["program size"]
    return Finding(
        "A transformer of the program's size can learn the task.",
        tuple(Check(name, value, "≥", SOLVED) for name, value in cells.accuracy.items()),
        published=f"{published.min():.1%} to {published.max():.0%}",
        premises=(Check("The commonest answer, at best", commonest, "<", SOLVED),),
    )


def size_is_needed(cells: pd.DataFrame, smaller: pd.DataFrame, case: str) -> Finding:
    """A fall counts only on a task that the full size solves."""
    falls, theirs = (cells.accuracy - smaller.accuracy).dropna(), PUBLISHED["program size"] - PUBLISHED[case]
    judged, enough = _solved(falls.to_frame("fall").join(cells))
    checks = tuple(Check(f"Fall on {name}", fall, "≥", FALL) for name, fall in judged.fall.items())
    published = f"by {theirs.min():.1%} to {theirs.max():.1%}"
    return Finding(f"Accuracy falls with {case}.", checks, published, scale=enough)


def supervised_attention_matches(cells: pd.DataFrame) -> Finding:
    judged, enough = _solved(cells)
    return Finding(
        "With supervision, a transformer solves the task with the program's attention.",
        (Check(f"Least overlap, of {len(judged)} tasks", judged.overlap.min(), "≥", MATCH, ".2f"),),
        premises=_no_control_matches(judged),
        scale=enough,
    )


def free_attention_matches(cells: pd.DataFrame) -> Finding:
    judged, enough = _solved(cells)
    return Finding(
        "Without supervision, trained attention resembles the program's.",
        tuple(Check(name, value, "≥", MATCH, ".2f") for name, value in judged.overlap.items()),
        ours=True,
        premises=_no_control_matches(judged),
        scale=enough,
    )


def _solved(cells: pd.DataFrame) -> tuple[pd.DataFrame, tuple[Check, ...]]:
    """The tasks to judge, and the check that at least half were solved."""
    solved = cells.accuracy >= SOLVED
    enough = Check(
        "Tasks solved at the program's size", solved.sum(), "≥", (len(cells) + 1) // 2, "d", len(cells)
    )
    return cells[solved] if solved.any() else cells, (enough,)


def _no_control_matches(cells: pd.DataFrame) -> tuple[Check, ...]:
    control = cells[["overlap_uniform", "overlap_untrained"]].max(axis=None)
    return (Check("Most overlap of even or untrained attention", control, "<", MATCH, ".2f"),)
