"""The chapter's claims and the bars that they must clear. Each is judged from a plain table."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from workbench.automata.chapter.recorded import LENGTH_COLUMNS, SKEW_COLUMNS
from workbench.findings import Check, Finding, all_of

FAMILIES = {
    "group-free": ["dyck", "grid9"],
    "commutative": ["C2", "C3", "C2^3"],
    "other solvable": ["D6", "D8", "Q8"],
    "non-solvable": ["A5", "S5"],
}
AUTOMATA = [name for names in FAMILIES.values() for name in names]
LEARNED = 0.99
_SHIFTS = {"under other token probabilities": SKEW_COLUMNS, "on longer inputs": LENGTH_COLUMNS}
_BREAKS, _HOLDS, _HURTS = 0.05, 0.01, 0.1
"""Falls in accuracy: a shift breaks a model, a model holds, and sparse labels hurt it."""


def cascades_exist(agree: Collection[bool]) -> Finding:
    return Finding(
        "Every solvable automaton of the catalogue is a cascade of counters and memory cells.",
        (all_of("Cascades that agree with their automaton on every input", agree),),
        published="Krohn–Rhodes theorem; existence only",
    )


def logarithmic_depth(scans: pd.DataFrame) -> Finding:
    """`scans`, like the next two tables, has a model's automaton, length, layers and errors in each row."""
    good = (scans.errors == 0) & (scans.layers <= np.ceil(np.log2(scans.length)))
    return Finding(
        "A transformer of logarithmic depth simulates any automaton.",
        (all_of("Models that make no error with at most ⌈log₂ T⌉ layers", good),),
        published="O(log T) layers",
        premises=(Check("Lengths", scans.length.nunique(), "≥", 3, "d"), _stretch(scans, 10)),
    )


def constant_depth(cascades: pd.DataFrame) -> Finding:
    models = cascades.groupby("automaton")
    good = (models.errors.sum() == 0) & (models.layers.nunique() == 1)
    return Finding(
        "A transformer of constant depth simulates any solvable automaton.",
        (all_of("Automata simulated with no error, and the same depth at each length", good),),
        published="O(1) layers; existence only",
        # Over less than a doubling, a scan's depth may be constant too.
        premises=(_stretch(cascades, 2),),
    )


def gridworld_depth(grids: pd.DataFrame) -> Finding:
    good = (grids.errors == 0) & (grids.layers <= 2)
    return Finding(
        "Two layers simulate a gridworld.",
        (all_of("Models that make no error with two layers", good),),
        published="2 layers",
    )


def _stretch(models: pd.DataFrame, least: float) -> Check:
    lengths = models.groupby("automaton").length
    return Check(
        "Ratio of the longest to the shortest length",
        (lengths.max() / lengths.min()).min(),
        "≥",
        least,
        ".1f",
    )


def levels_appear(probed: pd.DataFrame) -> Finding:
    """`probed` has a probe's level, layer, score and score on shuffled labels in each row."""
    due = probed.layer >= 2 * probed.level
    good = (probed.score >= 0.999).where(due, probed.score - probed.shuffled <= 0.1)
    quantity = "Levels read at 99.9% from that layer on, and within 10 points of shuffled labels before it"
    return Finding(
        "In the compiled transformer, level k's state appears at layer 2k.",
        (all_of(quantity, good.groupby(probed.level).all()),),
        ours=True,
    )


def diagnosis_is_right(known: pd.DataFrame) -> Finding:
    right, named = known.diagnosis == known.truth, known.diagnosis != "undetermined"
    commonest = known.truth.value_counts(normalize=True).max()
    return Finding(
        "The diagnosis names the mechanism of models in which it is known.",
        (
            Check("Models diagnosed rightly", right.mean(), "≥", 0.95),
            Check("The same among those to which it gives a name", right[named].mean(), "≥", 1),
        ),
        ours=True,
        premises=(
            Check("Models", len(known), "≥", 40, "d"),
            Check("Share that one name for all would get right", commonest, "<", 0.5),
        ),
    )


def forecast_is_useful(runs: pd.DataFrame) -> Finding:
    error, unchanged = runs.forecast_error.mean(), runs.unchanged_error.mean()
    saved = 1 - error / unchanged if unchanged else np.nan
    return Finding(
        "Accuracy under other token probabilities can be forecast from the training distribution.",
        (Check("Reduction in mean error, against expecting no change", saved, "≥", 0.5),),
        ours=True,
        premises=(
            Check("Trained models", len(runs), "≥", 10, "d"),
            Check("Mean change in accuracy under a shift", unchanged, ">", _HOLDS),
        ),
    )


def shortcuts_are_found(runs: pd.DataFrame, length: int) -> Finding:
    depth = int(np.ceil(np.log2(length)))
    best = runs[runs.n_layers <= depth].groupby("automaton").accuracy.max().reindex(AUTOMATA)
    return Finding(
        "Training finds shortcuts: transformers far shallower than the input is long simulate all ten "
        "automata.",
        tuple(
            Check(
                f"Hardest {family} automaton, best run of up to {depth} layers",
                best[names].min(),
                "≥",
                LEARNED,
            )
            for family, names in FAMILIES.items()
        ),
        published="99.9% or more for each, at some depth up to 16",
        premises=(Check("Automata with such a run", best.count(), "≥", len(AUTOMATA), "d"),),
    )


def least_depths(runs: pd.DataFrame) -> pd.Series:
    """For each automaton, the fewest layers with which a run learned it."""
    return runs[runs.accuracy >= LEARNED].groupby("automaton").n_layers.min().reindex(AUTOMATA)


def algebra_needs_depth(runs: pd.DataFrame, mixed: float = 1) -> Finding:
    """`mixed` is the share of S5's states that hold 90% of the inputs, halfway through."""
    least = least_depths(runs)
    rises = pd.Series([least[names].mean() for names in FAMILIES.values()]).diff()
    quantity = "Smallest rise in the mean least sufficient depth, from one family to the next"
    return Finding(
        "The more complex the algebra, the more layers training needs.",
        (Check(quantity, rises.min(), ">", 0, ".2f"),),
        scale=(
            Check("Automata that reach 99% at some depth", least.count(), "≥", len(AUTOMATA), "d"),
            Check("Share of S5's states in common use, halfway through an input", mixed, "≥", 0.75, ".0%"),
        ),
    )


def longest_learned(scores: pd.DataFrame) -> pd.DataFrame:
    """By group and depth, the longest input that a run learned. One symbol needs no composition."""
    learned = scores.length.where(scores.accuracy >= LEARNED, 1).astype(int)
    return learned.groupby([scores.group, scores.n_layers]).max().unstack()


def length_needs_depth(scores: pd.DataFrame) -> Finding:
    reach = longest_learned(scores)
    gain = reach.iloc[:, -1] / reach.iloc[:, 0]
    return Finding(
        "On a non-solvable group, a longer input needs a deeper transformer.",
        tuple(
            Check(
                f"{group}: longest input learned by the deepest model ÷ by the shallowest", x, "≥", 2, ".1f"
            )
            for group, x in gain.items()
        ),
        published="no constant depth suffices, unless TC⁰ = NC¹",
        scale=(Check("Longest input learned, in the harder group", reach.max(axis=1).min(), "≥", 3, "d"),),
    )


def indirect_labels_suffice(best: pd.Series) -> Finding:
    return Finding(
        "A transformer learns from labels that are only a function of the state.",
        tuple(Check(f"Best run on {label}", value, "≥", LEARNED) for label, value in best.items()),
        published="99.7% or more on each",
    )


def sparse_labels_hurt(medians: pd.DataFrame) -> Finding:
    """`medians` has a row per probability of a label, rising, and a column per kind of model."""
    return Finding("Sparse labels hurt a transformer.", (_hurt(medians),), published="from 99% to 7%")


def recurrence_needs_few_labels(medians: pd.DataFrame) -> Finding:
    return Finding(
        "A recurrent model learns from labels so sparse that they hurt a transformer.",
        (Check("The GRU's median with the fewest labels", medians["recurrent"].iloc[0], "≥", LEARNED),),
        published="the LSTM stays at 100%",
        premises=(_hurt(medians),),
    )


def _hurt(medians: pd.DataFrame) -> Check:
    fewest, *_, most = medians["transformer"]
    quantity = f"Fall in the transformer's median, from all labels to 1 in {1 / medians.index[0]:.0f}"
    return Check(quantity, most - fewest, "≥", _HURTS)


def shortcuts_break(runs: pd.DataFrame) -> Finding:
    """`runs`, like the next three tables, has a run's case, mechanism and accuracy under each shift."""
    plain = runs[runs.case == "transformer"]
    return Finding(
        "A shortcut to parity breaks under other token probabilities and on longer inputs.",
        _broken(plain, "The transformer's"),
        published="about 82% and 85% at Pr(1) = 0.05 and 0.95",
        scale=(_learned(plain),),
    )


def recurrence_holds(runs: pd.DataFrame) -> Finding:
    recurrent = runs[runs.case == "recurrent"]
    return Finding(
        "A recurrent model holds under the shifts that break a shortcut to parity.",
        tuple(Check(f"The GRU's fall {kind}", fall, "≤", _HOLDS) for kind, fall in _falls(recurrent).items()),
        published="the LSTM stays at 100%",
        premises=_broken(runs[runs.case == "transformer"], "The transformer's"),
        scale=(_learned(recurrent),),
    )


def guidance_works(runs: pd.DataFrame, shipped_fall: float) -> Finding:
    guided, plain = runs[runs.case == "both"], runs[runs.case == "neither"]
    gained = guided.mechanism.eq("sequential").mean() - plain.mechanism.eq("sequential").mean()
    fall = np.max([*_falls(guided).values(), shipped_fall])
    return Finding(
        "A scratchpad with a recency bias guides a transformer to a step-by-step solution that holds under "
        "shift.",
        (
            Check("Rise in the share of sequential runs, from neither guide to both", gained, "≥", 1, ".0%"),
            Check("Largest fall with both, here or in `parity-scratchpad`", fall, "≤", _HOLDS),
        ),
        published="100% at every Pr(1)",
        premises=_broken(plain, "The unguided model's"),
        scale=(_learned(guided),),
    )


def stepwise_models_hold(runs: pd.DataFrame) -> Finding:
    stepwise = runs[runs.mechanism == "sequential"]
    return Finding(
        "A transformer that works step by step is not brittle, however it was guided.",
        (Check("Largest fall of such models", np.max([*_falls(stepwise).values()]), "≤", _HOLDS),),
        ours=True,
        premises=(_learned(stepwise), *_broken(runs[runs.case == "neither"], "The unguided model's")),
    )


def _falls(runs: pd.DataFrame) -> dict[str, float]:
    """By kind of shift: how far a run falls at the worst one. The median over seeds, of the worst case."""
    falls = {
        kind: runs.accuracy - runs[list(columns)].min(axis=1, skipna=False)
        for kind, columns in _SHIFTS.items()
    }
    return {kind: fall.groupby(runs.case).median().max(skipna=False) for kind, fall in falls.items()}


def _broken(runs: pd.DataFrame, whose: str) -> tuple[Check, ...]:
    return tuple(Check(f"{whose} fall {kind}", fall, "≥", _BREAKS) for kind, fall in _falls(runs).items())


def _learned(runs: pd.DataFrame) -> Check:
    return Check(
        "Median accuracy without a shift", runs.groupby("case").accuracy.median().min(), "≥", LEARNED
    )
