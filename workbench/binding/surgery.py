"""Swap one filler inside a GRU's state, and see whether the decoder changes that symbol alone."""

from dataclasses import dataclass, replace

import pandas as pd
import plotly.graph_objects as go
import torch
from torch import nn

from probes import Result, theme
from probes.tensor_product.schemes import Roles
from workbench.binding.bars import accuracy_bars
from workbench.binding.corpus import DIGITS
from workbench.binding.splits import real, with_interval
from workbench.binding.states import EncoderStates, random_rotation
from workbench.task import Task

FINAL, AT_ONCE, RANDOM = "in the final state", "as soon as it is read", "random edit of equal size"


@dataclass(frozen=True, eq=False)
class Surgery(Result):
    """How often the whole output is the answer to the sequence with one digit changed.

    `overall` has a row for each kind of edit, and `table` for each kind and position.
    """

    overall: pd.DataFrame
    table: pd.DataFrame

    @property
    def success(self) -> float:
        """The share of edits to the final state that succeed."""
        return float(self.overall.set_index("edit").loc[FINAL, "accuracy"])

    @property
    def control(self) -> float:
        """The same for random edits of equal size."""
        return float(self.overall.set_index("edit").loc[RANDOM, "accuracy"])

    def summary(self) -> str:
        return (
            f"Swapping a filler in the final state succeeds {self.success:.1%} of the time, "
            f"and a random edit {self.control:.1%}"
        )

    def plot(self) -> go.Figure:
        figure = accuracy_bars(self.table, "position", "edit", {RANDOM: theme.GREY})
        return theme.style(figure, self.summary(), "position of the swapped digit", "edits that succeed")


def swap_filler(model: nn.Module, task: Task, scheme: Roles = "multiplied", seed: int = 0) -> Surgery:
    """In each test sequence, change a random digit to another by editing the state, and not the input."""
    seen = EncoderStates(model, task)
    (fit,), test, states = seen.fits([scheme]), seen.test, seen.states[seen.held_out]
    generator, places = torch.Generator().manual_seed(seed), torch.arange(task.length)
    position = torch.multinomial(real(test).float(), 1, generator=generator)
    offset = torch.randint(1, DIGITS, position.shape, generator=generator)
    swapped = (test.tokens + offset * (places == position)) % DIGITS
    # The model goes on reading the old tokens, and is scored against the answer to the new.
    wanted = replace(test, targets=task.label(swapped, test.mask).targets)

    final = fit.edit(seen.final, test.tokens, swapped, test.mask)
    random = seen.final + (final - seen.final) @ random_rotation(final, seed)
    early = fit.edit(states[places == position], test.tokens, swapped, places <= position)
    outcomes = {
        FINAL: seen.right_from(wanted, final),
        AT_ONCE: seen.right_from(wanted, early, position[:, 0]),
        RANDOM: seen.right_from(wanted, random),
    }
    overall = [{"edit": edit, **with_interval(right)} for edit, right in outcomes.items()]
    table = [
        {"edit": edit, "position": place + 1, **with_interval(right[position[:, 0] == place])}
        for edit, right in outcomes.items()
        for place in position.unique().tolist()
    ]
    return Surgery(pd.DataFrame(overall), pd.DataFrame(table))
