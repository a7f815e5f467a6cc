"""Development: when, during training, each part of the mechanism appears."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from torch import nn

import probes
from probes import theme
from workbench.counting.encoder_output import encode
from workbench.counting.instruments.attention import attention_profile
from workbench.counting.instruments.bias import bias_tokens
from workbench.counting.instruments.regions import move_region_code
from workbench.counting.requirements import counting_subject
from workbench.counting.samples import draw
from workbench.counting.task import Counting, regions_of_ones
from workbench.diagnosis.comparison import follow, onset
from workbench.subject import Subject
from workbench.task import UNSCORED
from workbench.training.runs import Run

MEASURES = {
    "separation": "regions separate",
    "followed": "counts follow the code",
    "focus": "decoder's focus",
    "bias": "bias tokens matter",
    "accuracy": "accuracy",
}


@dataclass(frozen=True, eq=False)
class Development(probes.Result):
    """A row per checkpoint, measured at the length that it was being trained on.

    `separation` is the share of the variance of the ones' encodings that their region explains, `followed`
    the causal test of `region_code`, and `focus` that of `attention_profile`. `bias` is the accuracy lost
    by hiding the token type that is each region's main bias at the end.
    """

    table: pd.DataFrame

    @property
    def onsets(self) -> dict[str, int]:
        """For each measure, the step from which it stays over half way from its first value to its last.

        A measure that rises by less than 10 points has none.
        """
        rising = [name for name in MEASURES if self.table[name].iloc[-1] > self.table[name].iloc[0]]
        steps = {name: onset(self.table.step, self.table[name]) for name in rising}
        return {name: step for name, step in steps.items() if step is not None}

    def summary(self) -> str:
        when = dict.fromkeys(MEASURES, "no more than at first")
        when |= {name: f"from step {step}" for name, step in self.onsets.items()}
        return (
            f"The regions separate {when['separation']}, the decoder focuses {when['focus']}, counts follow "
            f"the code {when['followed']}, and the final bias tokens matter {when['bias']}"
        )

    def plot(self) -> go.Figure:
        # A logarithmic axis has no place for step 0.
        table, figure = self.table[self.table.step > 0], go.Figure()
        colours = (theme.GREEN, theme.BLUE, theme.VERMILION, theme.PINK, theme.INK)
        for (column, name), colour in zip(MEASURES.items(), colours, strict=True):
            figure.add_scatter(x=table.step, y=table[column], name=name, mode="lines", line_color=colour)
        line = {"color": theme.GREY, "dash": "dot", "shape": "vh"}
        figure.add_scatter(
            x=table.step,
            y=table.length / table.length.max(),
            name="length ÷ full length",
            mode="lines",
            line=line,
        )
        figure.update_xaxes(type="log", dtick=1).update_yaxes(tickformat=".0%")
        return theme.style(figure, self.summary(), "training step", "share")


def development(run: Run, n: int = 256) -> Development:
    """Measure each checkpoint of a run that was trained with `--checkpoints`."""
    task = counting_subject(run.model, run.task, decoder_only=False).task
    final = bias_tokens(run.model, task).table.sort_values("share").groupby("region").token.last()

    def measure(model: nn.Module, current: Any) -> dict[str, float]:
        return _measure(counting_subject(model, current), final, n)

    return Development(follow({run.name: run}, measure, True, at_full=False).drop(columns=["run", "seed"]))


def _measure(subject: Subject[Counting], final_bias: pd.Series, n: int) -> dict[str, float]:
    model, task, batch = subject.model, subject.task, draw(subject, 2 * n, 0)
    memory, region = encode(subject, batch), regions_of_ones(batch.tokens)
    moves = move_region_code(subject, memory, region, 0)
    groups = [memory[region == number] for number in range(1, task.regions + 1)]
    within = sum(len(group) * group.var(0, correction=0).sum() for group in groups)
    ones = memory[region != UNSCORED]
    table = bias_tokens(model, task, n).table
    main = table[table.token == table.region.map(final_bias)]
    return {
        "separation": float(1 - within / (len(ones) * ones.var(0, correction=0).sum())),
        "followed": float(moves.followed[0]),
        "focus": attention_profile(model, task, n).focus,
        "bias": float((main.accuracy - main.accuracy_hidden).mean()),
        "accuracy": float(main.accuracy.mean()),
    }
