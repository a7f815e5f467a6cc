"""A GRU's states redrawn with one-hot roles, so that each role's filler has a subspace of its own."""

from dataclasses import dataclass, field

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor, nn

from probes import Result, theme
from workbench.binding.corpus import DIGITS
from workbench.binding.states import EncoderStates
from workbench.binding.task import Binding
from workbench.task import Task

_LATENTS = {"left-to-right": "from_start", "right-to-left": "from_end"}


@dataclass(frozen=True, eq=False)
class Redrawing(Result):
    """One sequence's states, raw and unbound, with each role scaled so that its true digit averages one.

    `accuracy` is how often unbinding a role of a test sequence's final state gives the right digit.
    """

    scheme: str
    accuracy: float
    digits: tuple[int, ...]
    states: Float[Tensor, "pos d_model"] = field(repr=False)
    unbound: Float[Tensor, "pos role filler"] = field(repr=False)

    @property
    def table(self) -> pd.DataFrame:
        names = ["position", "role", "digit"]
        index = pd.MultiIndex.from_product([range(size) for size in self.unbound.shape], names=names)
        return pd.DataFrame({"strength": self.unbound.flatten().numpy()}, index=index).reset_index()

    def summary(self) -> str:
        return f"Unbinding with {self.scheme} roles finds the right digit {self.accuracy:.1%} of the time"

    def plot(self) -> go.Figure:
        read = [" ".join(map(str, self.digits[: end + 1])) for end in range(len(self.digits))]
        figure = make_subplots(2, 1, vertical_spacing=0.2)
        scale = {"zmin": -1, "zmax": 1, "colorscale": theme.DIVERGING, "y": read}
        figure.add_heatmap(z=self.states.numpy(), showscale=False, row=1, col=1, **scale)
        figure.add_heatmap(z=self.unbound.flatten(1).numpy(), row=2, col=1, **scale)
        cells = [
            (DIGITS * (place if self.scheme == "left-to-right" else end - place) + digit, prefix)
            for end, prefix in enumerate(read)
            for place, digit in enumerate(self.digits[: end + 1])
        ]
        x, y = zip(*cells, strict=True)
        dots = {"size": 5, "color": "white", "line": {"color": theme.INK, "width": 1}}
        figure.add_scatter(
            x=x, y=y, mode="markers", marker=dots, showlegend=False, hoverinfo="skip", row=2, col=1
        )
        roles = range(self.unbound.shape[1])
        for role in roles[1:]:
            figure.add_vline(DIGITS * role - 0.5, line={"color": theme.GREY, "width": 1}, row=2, col=1)
        ticks = [DIGITS * role + (DIGITS - 1) / 2 for role in roles]
        figure.update_xaxes(range=[-0.5, DIGITS * len(roles) - 0.5], row=2, col=1)
        figure.update_xaxes(tickvals=ticks, ticktext=[f"role {role}" for role in roles], row=2, col=1)
        figure.update_xaxes(title="the GRU's own units", row=1, col=1)
        figure.update_yaxes(type="category", range=[len(read) - 0.5, -0.5], showgrid=False)
        return theme.style(figure, self.summary(), "digits 0 to 9 in each role", "input so far", height=520)


def redraw(model: nn.Module, task: Task, text: str | None = None) -> Redrawing:
    """Redraw the states of a typed or a test sequence, counting roles from the end that fits better."""
    seen = EncoderStates(model, task)
    fit, test = min(seen.fits(list(_LATENTS)), key=lambda fit: fit.error), seen.test
    roles = Binding.annotate(seen.subject.task, test)[_LATENTS[fit.scheme]]
    real, final = roles >= 0, fit.unbind(seen.final)
    strengths, digits = final[real.nonzero()[:, 0], roles[real]], test.tokens[real]
    accuracy = float((strengths.argmax(-1) == digits).double().mean())
    # Unbinding hedges towards zero where it is unsure, which would leave the later roles too faint to see.
    true = strengths.gather(1, digits[:, None])[:, 0]
    gain = torch.stack([true[roles[real] == role].mean() for role in fit.roles])
    shown = test[real.sum(1).argmax()[None]] if text is None else task.encode([text], "cpu")
    states, read = seen.encoder.by_position(shown)[0], tuple(shown.tokens[0].tolist())
    return Redrawing(fit.scheme, accuracy, read, states, fit.unbind(states) / gain[:, None])
