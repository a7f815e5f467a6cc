"""The chapter's claims and the bars that they must clear. Each is judged from plain numbers."""

from collections.abc import Collection, Mapping

import pandas as pd

from workbench.findings import Check, Finding, all_of

MISPLACED = 0.05
"""An imitation of the causal mask may put this share of its attention in the wrong place."""
_ENOUGH_MISTAKES, _NOTABLE = 20, 0.05


def task_is_learned(accuracy: float, cross_attention_only: float) -> Finding:
    return Finding(
        "One causal encoder block with no position code, and one decoder block, learn the task at "
        "length 512.",
        (
            Check(
                "Accuracy with the paper's decoder, cross-attention alone", cross_attention_only, "≥", 0.95
            ),
            Check("Accuracy with an MLP in the decoder too", accuracy, "≥", 0.95),
        ),
        published="95% at best, with a cross-attention-only decoder and an unpublished sampler.",
    )


def encoder_finds_regions(followed: float, control: float, preference: float, imbalance: float) -> Finding:
    prefers = Check("Attention on a delimiter ÷ on a bit", min(preference, 1e6), "≥", 3, ".3g")
    # A model that ignores both brackets treats them alike, which must not count.
    alike = [Check("On one kind of bracket ÷ on the other", imbalance, "≤", 2, ".2f")] * prefers.passed
    return Finding(
        "Finding 3: the encoder captures the regional contextual position, by attending to the earlier "
        "delimiters equally.",
        (
            Check("Counts that follow a moved code, less a random edit's", followed - control, "≥", 0.8),
            prefers,
            *alike,
        ),
    )


def decoder_focuses(focus: float, uniform: float) -> Finding:
    return Finding(
        "Finding 4: among the 1-tokens, the decoder attends only to those of the relevant region.",
        (Check("Share of the attention on ones that is in the region", focus, "≥", 0.9),),
        premises=(Check("That share under uniform attention", uniform, "≤", 0.5),),
    )


def bias_is_needed(bias: pd.DataFrame) -> Finding:
    """`bias` is the table of `bias_tokens`. Only a confirmed bias token earns credit."""
    confirmed = bias.assign(leverage=bias.leverage * bias.is_bias).groupby("region")
    return Finding(
        "Finding 5 (unnumbered in the source): the decoder also attends to a bias token, without which "
        "the count would cancel in the softmax.",
        (
            all_of("Regions with a bias token that ablation confirms", confirmed.is_bias.any()),
            Check(
                "How far the answers scale against its weight (1: inversely)",
                confirmed.leverage.sum().mean(),
                "≥",
                0.5,
                ".2f",
            ),
        ),
    )


def _counts(lead: float) -> Check:
    """A model that always gives one answer is trivially predictable."""
    return Check("The model's accuracy, less that of the best fixed guess", lead, "≥", 0.1)


def output_is_two_shapes(peak_at_count: float, agreement: float, lead: float) -> Finding:
    return Finding(
        "Finding 7: the output is n times the value of a 1 plus the value of the bias, which peaks at n.",
        (
            Check("Two shapes peak at n", peak_at_count, "≥", 0.9),
            Check("They give the model's answer", agreement, "≥", 0.9),
        ),
        premises=(_counts(lead),),
    )


def output_widens(widening: float, lead: float) -> Finding:
    return Finding(
        "Bonus finding: the output distribution widens as the count grows.",
        (Check("Width over the top third of counts ÷ bottom third", widening, "≥", 1.5, ".1f"),),
        premises=(_counts(lead),),
    )


def mistakes_are_predicted(whose: str, shifts: pd.DataFrame) -> Finding:
    """A row per shift: the `wrong` answers, the share `wrong_matched`, and the forecast's `error`.

    `baseline_error` is that of assuming no change. Where both are small, the forecast earns nothing.
    """
    most = shifts.wrong.max()
    erring = shifts[shifts.wrong >= min(most, _ENOUGH_MISTAKES)].fillna(0)
    moved = shifts[shifts[["error", "baseline_error"]].max(axis=1) >= _NOTABLE]
    matched = [
        Check(f"Wrong answers matched, {name}", x, "≥", 0.8, ".2%")
        for name, x in erring.wrong_matched.items()
    ]
    closer = [
        Check(
            f"Error of the forecast, {row.Index} (half that of assuming no change)",
            row.error,
            "≤",
            row.baseline_error / 2,
        )
        for row in moved.itertuples()
    ]
    return Finding(
        f"Under every shift, a formula over role counts predicts the mistakes and the accuracy of {whose}.",
        (*matched, *closer),
        ours=True,
        premises=(Check("Wrong answers under the worst shift", most, "≥", _ENOUGH_MISTAKES, ".0f"),),
    )


def bias_decides_failures(audited: pd.DataFrame) -> Finding:
    """`audited` has a row per model and shift."""

    def link(bias: str, shift: str, label: str) -> Check:
        rows = audited[audited["shift"] == shift]
        correlation = rows[f"bias_share_{bias}"].corr(rows.accuracy - rows.measured, method="spearman")
        return Check(f"Rank correlation of {label}", correlation, "≥", 0.5, ".2f")

    return Finding(
        "Finding 6: out-of-distribution generalisation is directly linked to which tokens serve as the bias.",
        (
            link("zeros", "shorter", "the bias on `0` with the loss on shorter inputs"),
            link("brackets", "fewer_regions", "the bias on brackets with the loss with three regions"),
        ),
        published="A BoS bias survives both shifts, a `]` bias fails with three regions, "
        "and a `0` bias at another length.",
        # With fewer, chance alone reaches that correlation more than one time in twenty.
        scale=(Check("Models", audited.run.nunique(), "≥", 13, "d"),),
    )


def regions_suffice(decoder: float, whole: float, longer: float) -> Finding:
    return Finding(
        "Proposition 1: given the regional contextual position, one more layer solves the task.",
        (
            Check("Constructed decoder on true regions, length 512", decoder, "≥", 1),
            Check("Whole construction, length 512", whole, "≥", 1),
            Check("The same weights at length 2,000, three regions", longer, "≥", 1),
        ),
    )


def one_layer_finds_regions(error: float) -> Finding:
    return Finding(
        "Proposition 2: one causal layer with no position code can infer the regional contextual position.",
        (Check("Largest error of the constructed code, length 512", error, "≤", 1e-9, ".0e"),),
    )


def instruments_recover(right: Collection[bool]) -> Finding:
    return Finding(
        "The instruments recover every planted bias token, and find none in an untrained model.",
        (all_of("Models in which they find what was planted, and nothing else", right),),
        ours=True,
    )


def formula_is_exact(verified: pd.DataFrame) -> Finding:
    return Finding(
        "On the constructions, the formula gives the model's answer every time, under every shift.",
        (Check("Lowest agreement", verified.agreement.min(), "≥", 1, ".2%"),),
        ours=True,
        premises=(Check("Lowest agreement of the true count", verified.measured.min(), "≤", 0.9),),
    )


def order_is_invisible(masked: Mapping[str, float], unmasked: Mapping[str, float]) -> Finding:
    """Each is `under_shuffling` of the same weights. The premises rule out a model that ignores its input."""
    return Finding(
        "Proposition 3: a bidirectional transformer with no position code cannot solve the task.",
        (
            Check(
                "Largest change in any output probability under a shuffle",
                unmasked["largest_probability_change"],
                "≤",
                1e-3,
                ".0e",
            ),
        ),
        premises=(
            Check("True counts that the shuffle changes", unmasked["counts_changed"], "≥", 0.5),
            Check("Of those, right in both orders with the causal mask", masked["followed"], "≥", 0.9),
        ),
    )


def imitation_needs_width(errors: pd.DataFrame) -> Finding:
    """`errors` is `causal_imitation` at some lengths."""
    enough = errors[errors.pattern_error <= MISPLACED].groupby("length").width.min()
    return Finding(
        "Proposition 4: to imitate causal attention with absolute positions takes a width as large as "
        "the length.",
        tuple(
            Check(f"Least width found at length {length}", enough.get(length, length), ">", length / 2, ".0f")
            for length in errors.length.unique()
        ),
        published="For an exact imitation, which is a matter of rank. "
        f"Ours may misplace {MISPLACED:.0%} of the attention.",
        premises=(
            all_of(
                "Lengths at which some width is enough", errors.length.drop_duplicates().isin(enough.index)
            ),
        ),
    )


def _learned(causal: pd.Series) -> Check:
    return Check("Best causal run", causal.max(), "≥", 0.9)


def causal_is_better(runs: pd.DataFrame) -> Finding:
    causal, bidirectional = runs.accuracy[runs.causal], runs.accuracy[~runs.causal]
    lead = causal.median() - bidirectional.median()
    return Finding(
        "Finding 1: causal transformers far outperform bidirectional ones.",
        (Check("Median causal run less the median bidirectional one", lead, "≥", 0.2),),
        published="At best 95% causal and 24% bidirectional, at length 512 with a cross-attention-only "
        "decoder and an unpublished sampler.",
        scale=(_learned(causal),),
    )


def bidirectional_models_fail(runs: pd.DataFrame, length: int) -> Finding:
    return Finding(
        "Finding 1, continued: bidirectional transformers fail with any position code.",
        (Check("Best bidirectional run", runs.accuracy[~runs.causal].max(), "≤", 0.5),),
        published="24% at best, at length 512.",
        # On short inputs, position codes can imitate the causal mask: see Proposition 4.
        scale=(Check("Length of the bidirectional runs", length, "≥", 256, "d"),),
    )


def no_positions_is_best(runs: pd.DataFrame) -> Finding:
    best, median = (runs.groupby("positions").accuracy.agg(how) for how in ("max", "median"))
    lead, steadier = best["none"] - best.drop("none").max(), median["rotary"] - median["none"]
    return Finding(
        "Finding 2: no position code (NoPE) gives the best model, but rotary trains more consistently.",
        (
            # A lead of a few answers in thousands is sampling noise.
            Check("Best NoPE run less the best with a code", lead, "≥", 0.005, ".2%"),
            Check("Median rotary run less the median NoPE one", steadier, "≥", 0.05, ".2%"),
        ),
        published="Medians of 10% for NoPE, and 31% and 92% for rotary with and without BoS.",
        scale=(_learned(runs.accuracy), Check("Median run of the worst code", median.min(), "≤", 0.95)),
    )
