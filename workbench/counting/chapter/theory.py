"""The sections on the propositions, and on testing the instruments where the answer is known."""

import pandas as pd
import plotly.graph_objects as go

from probes import theme
from workbench.counting import propositions
from workbench.counting.construction import construct
from workbench.counting.diagnosis import diagnose
from workbench.counting.instruments.regions import region_code
from workbench.counting.reading import model_and_task
from workbench.counting.task import Counting
from workbench.findings import Check, Figure, Finding, Section, Table
from workbench.models.kinds import config_for
from workbench.task import accuracy
from workbench.training.runs import Run


def ground_truth_section() -> Section:
    task, paper = Counting(length=64), Counting()
    models = {bias: construct(task, bias) for bias in ("BoS", "[", "]", "0")}
    rows, verified = [], []
    for planted, model in [*models.items(), (None, config_for(task, {}).build(seed=0))]:
        code, diagnosis = region_code(model, task, 256), diagnose(model, task)
        if planted:
            verified.append(diagnosis.verify(model))
        rows.append(
            {
                "model": f"bias {planted}" if planted else "untrained",
                "accuracy": f"{accuracy(model, task, 500):.1%}",
                "region probe": f"{code.probe.accuracy:.1%}",
                "counts follow the code": f"{code.followed:.1%}",
                "planted": planted or "none",
                "bias token found": diagnosis.bias.dominant or "none",
                "mechanism": "undetermined" if diagnosis.doubt else "found",
            }
        )
    table = pd.DataFrame(rows)
    found = table.planted == table["bias token found"]
    exact, shifted = construct(paper), pd.concat(verified)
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
                table.drop(columns="planted"),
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
            Finding(
                "On the constructions, the formula gives the model's answer every time, under every shift.",
                (
                    Check(
                        f"Lowest agreement (true count: {shifted.measured.min():.1%})",
                        shifted.agreement.min(),
                        "≥",
                        1,
                        ".2%",
                    ),
                ),
                ours=True,
            ),
        ),
    )


def bidirectional_section(run: Run) -> Section:
    """Propositions 3 and 4. `run` is a causal model with no position code."""
    masked, task = model_and_task(run)
    unmasked = masked.cfg.replace(causal=False).build(weights=masked.state_dict())
    causal, blind = (propositions.under_shuffling(model, task) for model in (masked, unmasked))
    errors = pd.concat([propositions.causal_imitation(length) for length in (16, 32, 64)], ignore_index=True)
    needed = errors[errors.score_error < 1e-9].groupby("length").width.min()
    longest = errors[errors.length == needed.index[-1]]
    rough = longest.width[longest.pattern_error < 0.15].min()
    return Section(
        "Why the causal mask matters",
        (
            f"We take the mask off {run.name}, and deal the same tokens in another valid order. That changes "
            f"{blind['counts_changed']:.0%} of the true counts. With its mask the model changes "
            f"{causal['answers_changed']:.0%} of its answers, and without it {blind['answers_changed']:.0%}: "
            "it sees only how many tokens there are of each type, and no training could change that.",
            Finding(
                "Proposition 3: a bidirectional transformer with no position code cannot solve the task.",
                (
                    Check(
                        "Largest change in any output probability under a shuffle",
                        blind["largest_probability_change"],
                        "≤",
                        1e-3,
                        ".0e",
                    ),
                ),
            ),
            "Absolute positions could imitate the mask, but scores made from codes of width d have rank d at "
            "most. The best such imitation of the mask's scores is exact only from one less than the "
            "length, since softmax ignores a constant. A rough one is cheaper: at length "
            f"{needed.index[-1]}, width {rough} misplaces under 15% of the attention.",
            Figure(
                "causal-imitation",
                _imitation_figure(errors, needed),
                errors,
                "The truncated SVD of the row-centred mask, which is the best imitation of its scores at "
                "each rank. Dotted: the total variation of that imitation's attention from uniform "
                "attention on the past, at the best temperature. Other scores of the same rank may give "
                "closer attention.",
            ),
            Finding(
                "Proposition 4: to imitate causal attention with absolute positions takes a width as large "
                "as the length.",
                tuple(
                    Check(f"Least width that is exact at length {length}", width, "≥", length - 1, ".0f")
                    for length, width in needed.items()
                ),
            ),
        ),
    )


def _imitation_figure(errors: pd.DataFrame, needed: pd.Series) -> go.Figure:
    figure = go.Figure()
    for colour, (length, rows) in zip(theme.PALETTE, errors.groupby("length"), strict=False):
        for column, name, dash in (("score_error", "scores", "solid"), ("pattern_error", "attention", "dot")):
            line = {"color": colour, "dash": dash}
            figure.add_scatter(
                x=rows.width, y=rows[column], name=f"{name}, length {length}", mode="lines", line=line
            )
    title = f"Imitating a causal mask of length {needed.index[-1]} exactly takes a width of {needed.iloc[-1]}"
    return theme.style(figure.update_yaxes(tickformat=".0%"), title, "width of the position code", "error")
