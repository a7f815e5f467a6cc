"""The logit lens: what the model would answer if each layer were its last."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn.functional import pad

from probes import theme
from probes.causal.interventions import Editor
from probes.causal.scoring import Scoring, targets_of
from probes.hooks.anatomy import MOST_ADDED, Anatomy, anatomy_of
from probes.hooks.padding import stripped
from probes.hooks.positions import Positions, listed, resolved, take
from probes.hooks.running import IGNORE, Feed, Inputs, batches, evaluating
from probes.precision import widened
from probes.result import Result

_MAX_NUMBERS = 2**28


@dataclass(frozen=True, eq=False)
class LogitLens(Result):
    """`table` has a row per point of the residual stream, over the outputs that `mask` marks.

    `agreement` is the share of its answers that are the model's, and `probability` the mean that it gives
    to those. With targets there is `accuracy` too, and only outputs that have one count.
    """

    table: pd.DataFrame
    logits: Float[Tensor, "stream batch out classes"] = field(repr=False)
    mask: Bool[Tensor, "batch out"] = field(repr=False)

    def summary(self) -> str:
        settled = (self.table["agreement"] >= 0.9)[::-1].cummin()[::-1]
        first = self.table["stream"][settled.idxmax()].replace("after", "end of")
        return f"From the {first} on, the logit lens gives at least 90% of the model's answers"

    def plot(self) -> go.Figure:
        names = {"agreement": "gives the model's answer", "probability": "probability of that answer"}
        figure = go.Figure()
        for column in self.table.columns[1:]:
            figure.add_scatter(x=self.table["stream"], y=self.table[column], name=names.get(column, column))
        figure.update_yaxes(tickformat=".0%", range=[-0.03, 1.03])
        theme.reference_line(figure, 1 / self.logits.shape[-1])
        return theme.style(figure, self.summary(), "residual stream", "share")


def logit_lens(
    model: nn.Module,
    inputs: Inputs,
    targets: Tensor | None = None,
    *,
    positions: Positions = None,
    mask: Tensor | None = None,
    batch_size: int | None = None,
) -> LogitLens:
    """Put the residual stream after the embedding, and after each layer, in the place of the last one.

    So the model's own final norm and head read it; in an encoder-decoder, the whole decoder does.
    `positions` keeps some outputs, as in `capture`. A layer may hold an answer that the head cannot yet read.
    """
    feed = Feed.beside(model, inputs, mask)
    if feed.keywords.keys() - {"input_ids"}:
        raise ValueError("the logit lens needs a model that reads its tokens and their mask alone")
    with evaluating(model):
        anatomy, inside = anatomy_on(model, feed)
        editor, targets = stream_editor(anatomy, inside), targets_of(inputs, targets)
        if anatomy.added and targets is not None and targets.shape == feed.main.shape:
            targets = pad(targets, (anatomy.added, 0), value=IGNORE)
        scoring = Scoring.of(editor, inside, {}, targets, "accuracy", None, batch_size)
        wanted = scoring.targets.view(len(feed), -1)
        real = torch.ones_like(wanted, dtype=torch.bool) if scoring.real is None else scoring.real
        if real.shape == inside.main.shape:
            real, wanted = real[:, anatomy.added :], wanted[:, anatomy.added :]
        outputs = Feed(real, real, {}, latents=feed.latents)
        index, counts = listed(resolved(positions, outputs), outputs, real.shape[1], True)
        real, wanted, parts = take(real, index) & counts, take(wanted, index), []
        for rows in batches(anatomy.model, inside, batch_size):
            own = [x.view(len(x), -1, x.shape[-1]) for x in through_the_head(editor, inside[rows])]
            if (size := len(own) * index.numel() * own[0].shape[-1]) > _MAX_NUMBERS:
                raise ValueError(f"the result would hold {size:,} numbers; keep fewer with positions=")
            parts.append(torch.stack([take(x[:, -outputs.length :], index[rows]) for x in own]))
    logits = widened(torch.cat(parts, 1)).where(real[..., None], 0).cpu()
    counted, wanted = (real & (wanted != IGNORE)).cpu(), wanted.cpu()
    if not counted.any():
        raise ValueError("none of the chosen positions has a target; pass only the tokens to see them all")
    seen = logits[:, counted]
    answers = seen.argmax(-1)
    table = pd.DataFrame(
        {
            "stream": [label for label, _ in anatomy.streams],
            "agreement": (answers == answers[-1]).double().mean(1).numpy(),
            "probability": seen.softmax(-1)
            .take_along_dim(answers[-1, None, :, None], 2)
            .mean((1, 2))
            .numpy(),
        }
    )
    if scoring.against == "targets":
        table["accuracy"] = (answers == wanted[counted]).double().mean(1).numpy()
    return LogitLens(table, logits, counted)


def anatomy_on(model: nn.Module, feed: Feed) -> tuple[Anatomy, Feed]:
    """A model's anatomy, read off the longest input, and the inputs as `anatomy.model` takes them."""
    longest = 0 if feed.mask is None else int(feed.mask.sum(1).argmax())
    row = stripped(feed[longest : longest + 1]).main
    # Unlike any length, so that the axes can be told apart.
    size = 2 if row.shape[1] > 2 else 3 + MOST_ADDED
    anatomy = anatomy_of(model, Feed(torch.cat([row.roll(n, 1) for n in range(size)]), None, {}))
    added = (anatomy.added, 0)
    mask = None if feed.mask is None else pad(feed.mask, added, value=True)
    return anatomy, Feed(pad(feed.main, added), mask, {})


def stream_editor(anatomy: Anatomy, feed: Feed) -> Editor:
    if anatomy.recurrent or len(anatomy.streams) < 2:
        raise ValueError("the logit lens needs a residual stream, and none was found in the model")
    editor = Editor(anatomy.model, [site for _, site in anatomy.streams], feed)
    if len({x.shape for x in editor.examples.values()}) > 1:
        raise ValueError("the logit lens needs a residual stream that keeps its width through the layers")
    return editor


def through_the_head(editor: Editor, feed: Feed, call: Callable[[], Any] | None = None) -> list[Tensor]:
    """The logits with each of the editor's sites written over its last. `call` is as in `Editor.run`."""
    streams = editor.record(feed)
    last = list(streams)[-1]
    return [editor.run(feed, {last: lambda _, __, x=x: x}, call) for x in streams.values()]  # type: ignore[misc]
