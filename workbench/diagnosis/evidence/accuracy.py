"""How often the model is right: overall, by position, by class and on whole sequences."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from probes import theme
from workbench.diagnosis.gathering import Evidence, Items, Results
from workbench.diagnosis.scoring import Scored
from workbench.diagnosis.wording import percent
from workbench.failures.trials import distinct_rows
from workbench.findings import Figure, Table

# The share of a guess's errors that a model must avoid, to count as better than guessing.
LEAST_SKILL = 0.1
_STREAM, _ENOUGH_ANSWERS, _NOTABLE_DIP, _CLASSES_SHOWN = 101, 20, 0.02, 12


@dataclass(frozen=True, eq=False)
class Accuracy(Evidence):
    """`guess` is the accuracy of the best answer that ignores the input; `whole` counts entire sequences.

    `on_training` is the accuracy on the training inputs, if the task holds others out, and else NaN.
    """

    name, title, order = "accuracy", "How often it is right", 10

    accuracy: float
    low: float
    high: float
    guess: float
    whole: float
    whole_guess: float
    sequences: int
    distinct: int
    beats_guessing: bool
    on_training: float
    by_position: pd.DataFrame
    by_class: pd.DataFrame

    @classmethod
    def gather(cls, results: Results) -> Self:
        subject = results.subject
        batch = subject.sample(subject.rows(0.3, subject.width, least=64, most=8192), _STREAM)
        scored = Scored.of(subject, batch)
        accuracy, guess = scored.share(scored.answers), scored.share(scored.guesses).value
        right, guessed = scored.answers == scored.truth, scored.guesses == scored.truth
        lead = scored.lead
        places = np.broadcast_to(np.arange(right.shape[1]), right.shape)
        outputs = {"position": places, "class": scored.truth, "accuracy": right, "guess": guessed}
        table = pd.DataFrame({name: values[scored.counted] for name, values in outputs.items()})
        columns = {"answers": ("guess", "size"), "accuracy": ("accuracy", "mean"), "guess": ("guess", "mean")}
        on_training = np.nan
        if (training := subject.task.for_training()) != subject.task:
            seen = Scored.of(subject, subject.sample(min(len(batch), 1024), _STREAM, training), training)
            on_training = seen.share(seen.answers).value
        return cls(
            *accuracy,
            guess=guess,
            whole=scored.whole_share(scored.answers),
            whole_guess=scored.whole_share(scored.guesses),
            sequences=len(batch),
            distinct=len(distinct_rows(batch)),
            beats_guessing=bool(lead.low > 0 and lead.value >= LEAST_SKILL * (1 - guess)),
            on_training=on_training,
            by_position=table.groupby("position").agg(**columns).reset_index(),
            by_class=table.groupby("class").agg(**columns).reset_index(),
        )

    @property
    def warning(self) -> str | None:
        if self.beats_guessing:
            return None
        scores = f"{percent(self.accuracy)}, where ignoring the input gets {percent(self.guess)}"
        if self.on_training - self.guess > (1 - self.guess) / 2:
            return (
                f"On held-out inputs, the model scores no better than guessing: {scores}. It gets "
                f"{percent(self.on_training)} on its training inputs, so it has memorised them."
            )
        if self.accuracy >= self.guess > 0.99:
            return f"The model scores no better than guessing ({scores}): the task's answers hardly vary."
        return (
            f"The model scores {'little' if self.low > self.guess else 'no'} better than guessing: {scores}. "
            "If it was trained on this task, the likely causes are a different token order (pass tokens= or "
            "classes= to wb.adapt), a missing BoS (prefix=), or the wrong causal flag or norm (causal= and "
            "norm= in wb.import_model). Until that is settled, the rest says nothing about its algorithm."
        )

    def summary(self) -> str:
        repeats = f" ({self.distinct:,} of them different)" * (2 * self.distinct < self.sequences)
        whole = f" It gets {percent(self.whole)} of whole sequences right."
        return (
            f"The model gets {percent(self.accuracy)} of its answers right on {self.sequences:,} sampled "
            f"sequences{repeats}; the best guess that ignores the input gets {percent(self.guess)}."
        ) + whole * bool(self.by_position["answers"].sum() > self.sequences)

    def lines(self) -> list[str]:
        lines = [] if np.isnan(self.on_training) else [f"On the training inputs: {percent(self.on_training)}"]
        for what, table in (("position", self.by_position), ("class", self.by_class)):
            table = table[table["answers"] >= _ENOUGH_ANSWERS]
            if len(table) > 1 and table["accuracy"].min() < self.accuracy - _NOTABLE_DIP:
                worst = table.loc[table["accuracy"].idxmin()]
                lines.append(f"Weakest {what}: {worst[what]:.0f}, at {percent(worst['accuracy'])}")
        return lines

    def plot(self) -> go.Figure:
        """By position; or by class, if answers stand at only one position."""
        what, table = (
            ("position", self.by_position) if len(self.by_position) > 1 else ("class", self.by_class)
        )
        few = len(table) <= 40
        mode = "markers" if what == "class" else "lines+markers" if few else "lines"
        figure = go.Figure()
        figure.add_scatter(x=table[what], y=table["accuracy"], name="model", mode=mode, line_color=theme.BLUE)
        if what == "position":
            line = {"dash": "dash", "color": theme.GREY}
            figure.add_scatter(x=table[what], y=table["guess"], name="best guess", mode="lines", line=line)
        else:
            figure.update_traces(marker_size=10 if few else 5)
            figure.update_xaxes(range=[table[what].min() - 0.5, table[what].max() + 0.5])
            theme.reference_line(figure, self.guess, "best guess, over all classes")
        figure.update_xaxes(dtick=1 if len(table) <= 20 else None)
        figure.update_yaxes(tickformat=".0%", range=[0, 1.04])
        low, high = percent(table["accuracy"].min()), percent(table["accuracy"].max())
        title = (
            f"Accuracy is {low} at every {what}" if low == high else f"By {what}, accuracy is {low} to {high}"
        )
        return theme.style(
            figure, title, "right answer" if what == "class" else "output position", "accuracy"
        )

    def items(self) -> Items:
        by_position = len(self.by_position) > 1
        caption = (
            f"Overall accuracy is between {percent(self.low)} and {percent(self.high)}. The best guess gives "
            "the commonest class, at each position if that helps."
        )
        if not np.isnan(self.on_training):
            caption += f" On the training inputs, accuracy is {percent(self.on_training)}."
        figure = Figure("accuracy", self.plot(), self.by_position if by_position else self.by_class, caption)
        if not by_position:
            return (figure,)
        weakest = self.by_class.nsmallest(_CLASSES_SHOWN, "accuracy").sort_values("class")
        shown = weakest.assign(accuracy=weakest["accuracy"].map(percent))[["class", "answers", "accuracy"]]
        which = (
            "each right answer"
            if len(weakest) == len(self.by_class)
            else f"the {len(weakest)} weakest classes"
        )
        return figure, Table("by-class", shown, f"Accuracy on {which}.")
