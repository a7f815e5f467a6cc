"""The chapter's claims and their bars. A `score` is a substitution accuracy, by task or site and scheme."""

from collections.abc import Mapping

import pandas as pd

from workbench.binding.diagnosis import SUFFICIENT
from workbench.findings import Check, Finding, all_of

ORDERED = {"copy": "left-to-right", "reverse": "right-to-left"}
"""The tasks that have an update rule, and the roles that it binds."""
EMBEDDING, FIRST_BLOCK = "embedding", "after block 0"


def instrument_finds_planted_roles(picked: Mapping[str, str], score: pd.Series, shuffled: float) -> Finding:
    found = [picked[task] == scheme and score[task, scheme] >= 0.99 for task, scheme in ORDERED.items()]
    return Finding(
        "The instrument finds the roles of a hand-built GRU, and none in shuffled states.",
        (all_of("Planted schemes that are picked and reach 99%", found),),
        ours=True,
        premises=(Check("Variance explained, shuffled", shuffled, "<", 0.01),),
    )


def tasks_favour_an_end(score: pd.Series) -> Finding:
    lead = score[:, "left-to-right"] - score[:, "right-to-left"]
    return Finding(
        "Copying favours left-to-right roles and reversal right-to-left ones; bidirectional roles fit both.",
        (
            Check("Lead of left-to-right on copy", lead["copy"], "≥", 0.5),
            Check("Lead of right-to-left on reverse", -lead["reverse"], "≥", 0.5),
        ),
        published="leads of 76 and 93 points; bidirectional 99%",
        # They include both ends, so they fit whichever a task favours.
        premises=(
            Check("Bidirectional, worse task", score[[*ORDERED]][:, "bidirectional"].min(), "≥", 0.98),
        ),
    )


def only_sorting_is_a_bag(score: pd.Series) -> Finding:
    bag = score[:, "bag-of-words"]
    return Finding(
        "A bag of words accounts for sorting, and not for copying or reversal.",
        (Check("Sort", bag["sort"], "≥", 0.8),),
        published="89%, 0% and 0%",
        premises=(Check("Copy or reverse, whichever is higher", bag[[*ORDERED]].max(), "<", 0.1),),
    )


def multiplied_roles_fit_every_state(score: pd.Series) -> Finding:
    return Finding(
        "Multiplied roles reproduce every state of GRUs that copy and reverse.",
        tuple(Check(task.capitalize(), score[task, "multiplied"], "≥", 0.98) for task in ORDERED),
        published="100% on both",
    )


def roles_are_recursive(narrowed: pd.DataFrame) -> Finding:
    """`lost` is what narrowing costs the trained model, and `control` what it costs one without recursion."""
    costs = narrowed["lost"] / narrowed["control"]
    return Finding(
        "The roles are recursive: repeating a matrix describes them better than it does arbitrary roles.",
        tuple(
            Check(f"Loss over the control's, {task}", cost, "≤", 0.5, ".0%") for task, cost in costs.items()
        ),
        # An untrained GRU's inputs fade, which is a recursion too.
        premises=(Check("Least substitution accuracy", narrowed["accuracy"].min(), "≥", SUFFICIENT),),
    )


def fillers_have_subspaces(unbound: Mapping[str, float], untrained: float) -> Finding:
    return Finding(
        "With one-hot roles, the fillers appear in subspaces of their own.",
        tuple(Check(f"Digits unbound, {task}", share, "≥", 0.9) for task, share in unbound.items()),
        premises=(Check("Digits unbound, untrained", untrained, "<", 0.9),),
    )


def rule_takes_a_step(task: str, accuracy: float, no_update: float) -> Finding:
    claims = {
        "copy": "A GRU copies by binding each digit to the next role.",
        "reverse": "A GRU reverses by shifting every role and binding the first.",
    }
    premise = Check("With no update", no_update, "<", 0.5)
    return Finding(claims[task], (Check("Sequences right", accuracy, "≥", 0.9),), premises=(premise,))


def gate_reads_roles(gate: pd.DataFrame) -> Finding:
    accuracy = gate["accuracy"]["multiplied"]
    lead = accuracy - max(gate["control"]["multiplied"], gate["accuracy"]["bag-of-words"])
    return Finding(
        "The copying GRU's W_hz reads roles: rebuilt from multiplied roles it works, and without roles not.",
        (Check("Lead over a bag of words and random directions", lead, "≥", 0.3),),
        published="87%, against a baseline of 19%",
        premises=(Check("Sequences right", accuracy, "≥", 0.8),),
    )


def multiplied_roles_rebuild_best(gate: pd.DataFrame) -> Finding:
    lead = gate["accuracy"]["multiplied"] - gate["accuracy"].drop("multiplied").max()
    return Finding(
        "Multiplied roles rebuild W_hz better than the other schemes do.",
        (Check("Lead over the next best", lead, "≥", 0.1),),
        published="a lead of 29 points",
    )


def swap_changes_one_symbol(success: Mapping[str, float], random: float) -> Finding:
    return Finding(
        "Swapping one filler in the state changes that output symbol alone.",
        tuple(Check(task.capitalize(), success[task], "≥", 0.9) for task in ORDERED),
        ours=True,
        premises=(Check("A random edit, at best", random, "<", 0.1),),
    )


def first_block_rebinds(score: pd.Series) -> Finding:
    lead = score[:, "right-to-left"] - score[:, "left-to-right"]
    return Finding(
        "The transformer rebinds its digits to right-to-left roles in its first block.",
        (Check("Lead of right-to-left after the first block", lead[FIRST_BLOCK], "≥", 0.5),),
        ours=True,
        premises=(
            Check("Right-to-left there", score[FIRST_BLOCK, "right-to-left"], "≥", SUFFICIENT),
            Check("Lead of left-to-right in the embedding", -lead[EMBEDDING], "≥", 0.5),
        ),
    )


def counting_binds_regions(explained: pd.Series, counts: pd.Series) -> Finding:
    lead = counts["region or gap"] - counts[["position", "no role"]].max()
    return Finding(
        "The counting encoder binds each token to its region or gap, and the decoder can count from "
        "that alone.",
        (
            Check("Variance beyond the token's", explained["region or gap"], "≥", 0.8),
            Check("Counts right", counts["region or gap"], "≥", 0.9),
        ),
        ours=True,
        premises=(Check("Lead in counts over position and no role", lead, "≥", 0.3),),
    )


def model_is_a_tensor_product(score: pd.Series) -> Finding:
    check = Check("Best substitution accuracy", score.max(), "≥", SUFFICIENT)
    return Finding("The model holds the sequence as a sum of filler ⊗ role.", (check,), ours=True)
