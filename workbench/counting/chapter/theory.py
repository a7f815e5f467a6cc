"""The sections on the propositions, and on testing the instruments where the answer is known."""

import pandas as pd

from workbench.counting import propositions
from workbench.counting.construction import construct
from workbench.counting.instruments.bias import bias_tokens
from workbench.counting.instruments.regions import region_code
from workbench.counting.task import Counting
from workbench.findings import Check, Finding, Section, Table
from workbench.models.kinds import config_for
from workbench.task import accuracy


def ground_truth_section() -> Section:
    task, paper = Counting(length=64), Counting()
    models = {bias: construct(task, bias) for bias in ("BoS", "[", "]", "0")}
    rows = []
    for planted, model in [*models.items(), (None, config_for(task, {}).build(seed=0))]:
        code = region_code(model, task, 256)
        rows.append(
            {
                "model": f"bias {planted}" if planted else "untrained",
                "accuracy": f"{accuracy(model, task, 500):.1%}",
                "region probe": f"{code.probe.accuracy:.1%}",
                "counts follow the code": f"{code.followed:.1%}",
                "planted": planted or "none",
                "bias token found": bias_tokens(model, task).dominant or "none",
            }
        )
    table = pd.DataFrame(rows)
    found = table.planted == table["bias token found"]
    exact = construct(paper)
    return Section(
        "Ground truth: the same algorithm, set by hand",
        (
            "We trust an instrument once it finds a known answer. The constructed encoder attends equally to "
            "the delimiters so far, which gives `[` an excess of 1/(2r − 1) in region r; its MLP turns that "
            "into a one-hot code. The decoder attends to the region's n ones and to bias tokens of our "
            "choice, which then hold 1/(n + 1) of the attention. A `0` bias can only be approximate, "
            "because the number of zeros varies.",
            Finding(
                "Proposition 1: given the regional contextual position, one more layer solves the task.",
                (
                    Check(
                        "Constructed decoder on true regions, length 512",
                        propositions.solves_given_regions(paper),
                        "≥",
                        1,
                    ),
                    Check("Whole construction, length 512", accuracy(exact, paper, 256), "≥", 1),
                    Check(
                        "The same weights at length 2,000, three regions",
                        accuracy(exact, paper.vary(length=2000, regions=3, density=0.25), 32),
                        "≥",
                        1,
                    ),
                ),
            ),
            Finding(
                "Proposition 2: one causal layer with no position code can infer the regional contextual "
                "position.",
                (
                    Check(
                        "Largest error of the constructed code, length 512",
                        propositions.region_code_error(paper),
                        "≤",
                        1e-9,
                        ".0e",
                    ),
                ),
            ),
            Table(
                "ground-truth",
                table,
                "The instruments on four constructions and an untrained model, at length 64.",
            ),
            Finding(
                "The instruments recover every planted bias token, and find none in an untrained model.",
                (
                    Check("Planted tokens recovered", found[:-1].mean(), "≥", 1, ".0%"),
                    Check("Found in the untrained model", float(not found.iloc[-1]), "≤", 0, ".0f"),
                ),
                ours=True,
            ),
        ),
    )
