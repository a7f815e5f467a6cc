"""The chapter's claims and the bars that they must clear. Each is judged from an experiment's table."""

import numpy as np
import pandas as pd

from workbench.findings import Check, Finding, all_of
from workbench.turing.experiments import SITES


def simulation_is_exact(agreement: pd.DataFrame, heads: int) -> Finding:
    steps, tokens, wrong = agreement[["steps", "tokens", "wrong_tokens"]].sum()
    return Finding(
        "A transformer with one layer and one head simulates a Turing machine exactly.",
        (Check("Tokens that differ from the queue machine's", wrong, "≤", 0, "d", tokens),),
        premises=(
            Check("Heads, over all layers", heads, "≤", 1, "d"),
            Check("Steps of the Turing machines", steps, "≥", 1000, ",d"),
            Check("Steps that the queue machine gets wrong", agreement.wrong_steps.sum(), "≤", 0, "d"),
        ),
    )


def parts_have_roles(probed: pd.DataFrame) -> Finding:
    table = probed.set_index(["label", "site"])
    embedding, attended, final = SITES
    symbol, state = table.loc["scanned symbol"], table.loc["next state"]
    untrained = max(symbol.untrained[attended], state.untrained[final])
    return Finding(
        "Attention fetches the scanned symbol, and the MLP is the transition table.",
        (
            Check("Scanned symbol after attention", symbol.score[attended], "≥", 0.99),
            Check("Next state after the MLP", state.score[final], "≥", 0.99),
        ),
        premises=(
            Check("Scanned symbol before attention", symbol.score[embedding], "<", 0.6),
            Check("Next state before the MLP", state.score[attended], "<", 0.6),
            Check("Either one, in the untrained control", untrained, "<", 0.6),
        ),
    )


def size_is_constant(sizes: pd.DataFrame) -> Finding:
    good = sizes.right & (sizes.digest == sizes.digest.iloc[0])
    return Finding(
        "The number of parameters and their precision need not grow with the input.",
        (all_of("Input lengths answered rightly by the very same 8-bit weights", good),),
        published="O(1) precision and dimension, with a window of O(s)",
        premises=(_range("input", sizes.input_length, 100),),
    )


def softmax_is_exact(guarantees: pd.DataFrame) -> Finding:
    windows = guarantees.window
    quantity = f"Scores with every token right at that window ({windows.min():,} to {windows.max():,})"
    return Finding(
        "Softmax is exact up to a window of exp(score) / 4(units + 1).",
        (all_of(quantity, guarantees.exact),),
        ours=True,
        premises=(_range("window", windows, 10),),
    )


def cost_is_linear(costs: pd.DataFrame) -> Finding:
    powers = [
        np.polyfit(np.log(rows.space), np.log(rows.tokens_per_step), 1)[0]
        for _, rows in costs.groupby("machine")
    ]
    distance = np.abs(np.subtract(powers, 1)).max()
    return Finding(
        "A step takes a number of tokens that is linear in the space.",
        (Check("Largest distance from 1 of the fitted power of s", distance, "≤", 0.1, ".2f"),),
        published="O(s)",
        premises=(_range("space", costs.space, 10),),
    )


def weights_are_universal(machines: pd.DataFrame) -> Finding:
    return Finding(
        "One set of weights runs different machines, each from its description in the prompt.",
        (all_of("Machines run to their halt with every step right", ran_exactly(machines)),),
        premises=(Check("Different machines", machines.machine.nunique(), "≥", 2, "d"),),
    )


def ran_exactly(machines: pd.DataFrame) -> pd.Series:
    return (machines.status == "halted") & (machines.wrong_steps == 0)


def _range(what: str, sizes: pd.Series, least: int) -> Check:
    return Check(f"Ratio of the largest {what} to the smallest", sizes.max() / sizes.min(), "≥", least, ".0f")
