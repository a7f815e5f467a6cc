"""The sections on the propositions, and on testing the instruments where the answer is known."""

from typing import cast

import pandas as pd
import plotly.graph_objects as go

from probes import theme
from workbench.counting import propositions
from workbench.counting.chapter import claims
from workbench.counting.construction import construct
from workbench.counting.diagnosis import diagnose
from workbench.counting.instruments.regions import region_code
from workbench.counting.task import Counting
from workbench.findings import Figure, Section, Table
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
                "bias token found": " ".join(
                    diagnosis.bias.table.token[diagnosis.bias.table.is_bias].unique()
                )
                or "none",
                "mechanism": "undetermined" if diagnosis.doubt else "found",
            }
        )
    table = pd.DataFrame(rows)
    exact = construct(paper)
    return Section(
        "Ground truth: the same algorithm, set by hand",
        (
            "We trust an instrument once it finds a known answer. The constructed encoder attends equally to "
            "the delimiters so far, which gives `[` an excess of 1/(2r − 1) in region r; its MLP turns that "
            "into a one-hot code. The decoder attends to the region's n ones and to bias tokens of our "
            "choice, which then hold 1/(n + 1) of the attention. A `0` bias can only be approximate, "
            "because the number of zeros varies.",
            claims.regions_suffice(
                propositions.solves_given_regions(paper),
                accuracy(exact, paper, 256),
                accuracy(exact, paper.vary(length=2000, regions=3, density=0.25), 32),
            ),
            claims.one_layer_finds_regions(propositions.region_code_error(paper)),
            Table(
                "ground-truth",
                table.drop(columns="planted"),
                "The instruments on four constructions and an untrained model, at length 64.",
            ),
            claims.instruments_recover(table.planted == table["bias token found"]),
            claims.formula_is_exact(pd.concat(verified)),
        ),
    )


def bidirectional_section(run: Run) -> Section:
    """Propositions 3 and 4. `run` is a causal model with no position code."""
    masked, task = run.model, cast(Counting, run.task)
    unmasked = masked.cfg.replace(causal=False).build(weights=masked.state_dict())
    causal, blind = (propositions.under_shuffling(model, task) for model in (masked, unmasked))
    errors = pd.concat([propositions.causal_imitation(length) for length in (32, 64, 128)], ignore_index=True)
    return Section(
        "Why the causal mask matters",
        (
            f"We take the mask off {run.name}, and deal the same tokens in another valid order. That changes "
            f"{blind['counts_changed']:.0%} of the true counts. With its mask the model changes "
            f"{causal['answers_changed']:.0%} of its answers, and without it {blind['answers_changed']:.0%}: "
            "it sees only how many tokens there are of each type, and no training could change that.",
            claims.order_is_invisible(causal, blind),
            "Absolute positions could imitate the mask. Scores made from codes of width d have rank d at "
            "most, so an exact imitation takes a width of one less than the length. That is algebra, and "
            "needs no experiment. We test whether it limits a model, by fitting codes of each width to "
            "causal attention.",
            Figure(
                "causal-imitation",
                _imitation_figure(errors),
                errors,
                "A query and a key are fitted for each position, to give uniform attention on the past. "
                "The error is the total variation from that. A better optimiser could only lower it.",
            ),
            claims.imitation_needs_width(errors),
        ),
    )


def _imitation_figure(errors: pd.DataFrame) -> go.Figure:
    figure = go.Figure()
    for colour, (length, rows) in zip(theme.PALETTE, errors.groupby("length"), strict=False):
        figure.add_scatter(x=rows.width, y=rows.pattern_error, name=f"length {length}", line_color=colour)
    theme.reference_line(figure, claims.MISPLACED, "close enough")
    narrow = rows[rows.width <= length / 8].iloc[-1]
    title = f"At length {length}, a width of {narrow.width:.0f} misplaces {narrow.pattern_error:.0%}"
    figure.update_xaxes(type="log", tickvals=rows.width).update_yaxes(tickformat=".0%")
    return theme.style(figure, title, "width of the position code", "attention misplaced")
