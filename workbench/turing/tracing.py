"""A short run kept whole, to check one stage against another or to look at."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Int
from torch import Tensor

from probes import Result
from workbench.devices import Device
from workbench.errors import unknown
from workbench.models.transformer import HookedTransformer
from workbench.turing import diagrams
from workbench.turing.encoding import Encoding, Reader, Status, check_limits
from workbench.turing.machine import Configuration, TuringMachine
from workbench.turing.running import decode, encoding_for, model_for


@dataclass(frozen=True, eq=False)
class Trace(Result):
    """`table` has a row per generated token: the steps so far, whether it is one, and its fields."""

    status: Status
    window: int
    table: pd.DataFrame
    configurations: list[Configuration] = field(repr=False)
    """The first configuration and the one after each step, as `TuringMachine.configurations` gives them."""
    tokens: Int[Tensor, " pos"] = field(repr=False)
    """The prompt and all that followed, as the model's token numbers."""
    encoding: Encoding = field(repr=False)

    def summary(self) -> str:
        ending = "halted" if self.status == "halted" else f"ran {self.status}"
        steps = len(self.configurations) - 1
        return f"{self.encoding.machine.name} {ending} after {steps:,} steps and {len(self.table):,} tokens"

    def cells(self) -> pd.DataFrame:
        """Both diagrams as a table: panel, row, column, symbol, and a dot for the head or a step."""
        carried = [self.encoding.carried(self.encoding.queue.vocabulary[n]) for n in self.tokens.tolist()]
        turn = self.encoding.turn(self.window - self.encoding.overhead)
        # With the table out of the queue, a place in it is a tape position, and the panels can line up.
        first = 0 if self.encoding.overhead else self.configurations[-1].left
        stream = diagrams.folded(carried[self.window :], list(self.table.is_step), turn, first)
        return pd.concat([diagrams.space_time(self.configurations), stream], ignore_index=True)

    def plot(self) -> go.Figure:
        """The tape's space-time diagram beside the token stream, folded at each turn of the queue."""
        return diagrams.side_by_side(self.cells(), self.encoding.machine, self.summary())


def trace(
    machine: TuringMachine,
    tape: str | None = None,
    *,
    space: int | None = None,
    stage: Literal["transformer", "queue"] = "transformer",
    universal: bool = False,
    model: HookedTransformer | None = None,
    max_steps: int = 500,
    max_tokens: int = 200_000,
    device: Device = "auto",
) -> Trace:
    """Run the transformer, or the queue machine alone, and keep every token and configuration.

    Without `space`, the plain simulator says how much is needed. The other arguments are those of `run`.
    """
    if stage not in ("transformer", "queue"):
        raise unknown("stage", stage, ("transformer", "queue"))
    check_limits(max_steps, max_tokens)
    tape, encoding = machine.checked(tape), encoding_for(machine, universal)
    if space is None:
        # The step past the limit counts too: it must begin before the run is out of steps.
        steps = islice(machine.configurations(tape), min(max_steps, max_tokens) + 2)
        space = max(2, *(len(configuration.cells) for configuration in steps))
    queue, reader = encoding.queue, Reader(encoding, tape, space)
    if stage == "queue":
        source = queue.run(reader.prompt)
    else:
        source = decode(queue, model_for(queue, model, device), reader.prompt)

    configurations, tokens, rows = [Configuration(machine.start, 0, 0, tape)], list(reader.prompt), []
    for token in reader.follow(islice(source, max_tokens), max_steps):
        if is_step := reader.steps == len(configurations):
            configurations.append(reader.configuration())
        tokens.append(token)
        rows.append((reader.steps, is_step, *(str(v) if isinstance(v, tuple) else v for v in token)))
    table = pd.DataFrame(rows, columns=["step", "is_step", *queue.fields])
    numbers = torch.tensor([queue.numbers[token] for token in tokens])
    return Trace(reader.status, len(reader.prompt), table, configurations, numbers, encoding)
