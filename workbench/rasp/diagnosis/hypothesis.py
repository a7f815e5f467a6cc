"""The verdict on whether a model runs a program, and its evidence."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Int
from plotly.subplots import make_subplots
from torch import Tensor, nn

from probes import theme
from workbench.diagnosis import UNDETERMINED, Diagnosis
from workbench.diagnosis.gathering import plain
from workbench.diagnosis.printing import Brief
from workbench.diagnosis.wording import listed
from workbench.errors import InputError, Unsupported
from workbench.findings import Figure
from workbench.models.transformer import HookedTransformer
from workbench.rasp.diagnosis.decoding import DECODED, decode_variables
from workbench.rasp.diagnosis.heads import MATCH, match_heads
from workbench.rasp.diagnosis.sites import TransformerSites
from workbench.rasp.diagnosis.swaps import FOLLOWED, swap_variables
from workbench.rasp.diagnosis.tracing import TracedSample, as_classes, share_right
from workbench.rasp.language import SOp
from workbench.rasp.task import Rasp
from workbench.subject import Subject

AGREES = 0.95
SEQUENCES, FEWEST_SEQUENCES = 1000, 200
_ANSWERS = {
    "the program": "the model runs the RASP program `{}`, head for head and variable for variable.",
    "part of the program": "the model gives the answers of the RASP program `{}`, and has some of its heads.",
    "not the program": "the model solves its task, but not in the way that the RASP program `{}` does.",
    UNDETERMINED: "the model neither solves its task nor gives the answers of the RASP program `{}`.",
}
CAPTION = (
    "The best head or site for each selector and variable. A bar past the dashed line passes. The "
    "controls are even attention and an untrained model; token, position, shuffled labels and an untrained "
    "model; and no edit and a random edit of the same size."
)


@dataclass(frozen=True, eq=False, repr=False)
class Hypothesis(Diagnosis):
    """The evidence that a model runs a program.

    `accuracy` is on the model's own task, and `agreement` is the share of answers that are the program's.
    `heads`, `decoding` and `swaps` have a row for each selector or variable: its best head or site, the
    score, the controls and whether it `passed`. `all_heads` and `all_sites` hold all that were tried.
    """

    program: str
    accuracy: float = field()
    agreement: float
    heads: pd.DataFrame
    decoding: pd.DataFrame
    swaps: pd.DataFrame
    all_heads: pd.DataFrame = field(repr=False)
    all_sites: pd.DataFrame = field(repr=False)
    task: Rasp = field(repr=False)
    theory: Rasp = field(repr=False)
    """The program under test, as a task."""

    @property
    def accepted(self) -> bool:
        """Whether the answers agree, and every selector, probe and swap passes."""
        return self.agreement >= AGREES and all(table.passed.all() for table in self._evidence().values())

    @property
    def mechanism(self) -> str:
        """One of "the program", "part of the program", "not the program" and "undetermined".

        Part means that the answers agree and a head matches a selector that even attention would not.
        A model that neither gives the program's answers nor solves its own task is undetermined.
        """
        if self.accepted:
            return "the program"
        if self.agreement >= AGREES and (self.heads.passed & (self.heads.uniform < MATCH)).any():
            return "part of the program"
        return "not the program" if max(self.agreement, self.accuracy) >= AGREES else UNDETERMINED

    @property
    def reason(self) -> str:
        return f"{self.summary()}."

    def predict(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None
    ) -> Tensor:
        """The classes that the model outputs if it runs the program, with -100 on BoS and padding."""
        return as_classes(self.theory.label(tokens, mask).targets[:, 1:], self.theory, self.task)

    def summary(self) -> str:
        heads, decoding, swaps = (
            f"{table.passed.sum()} of {len(table)}" for table in self._evidence().values()
        )
        return (
            f"{self.program} is {'accepted' if self.accepted else 'rejected'}: "
            f"{self.agreement:.1%} of answers agree, "
            f"{heads} selectors have a head, {decoding} variables decode, and {swaps} swaps work"
        )

    def _study_brief(self) -> Brief:
        def scores(table: pd.DataFrame, name: str, score: str) -> str:
            pairs = [f"`{row[name]}` {row[score]:.2f}" for _, row in table.iterrows()]
            return f"{table.passed.sum()} of {len(table)} pass" + (
                f" ({listed(pairs, 4)})." if pairs else "."
            )

        evidence = [
            f"{self.program} is {'accepted' if self.accepted else 'rejected'} by the three tests below. The "
            f"model gives its answer {self.agreement:.1%} of the time.",
            f"Does a head attend as each selector says? {scores(self.heads, 'selector', 'overlap')}",
            f"Can a linear probe read each variable? {scores(self.decoding, 'variable', 'score')}",
            "Does swapping a variable change the answers as it should? "
            f"{scores(self.swaps, 'variable', 'followed')}",
        ]
        return Brief(f"{self.mechanism}: {_ANSWERS[self.mechanism].format(self.program)}", evidence)

    def _study_figures(self) -> tuple[Figure, ...]:
        return (Figure("evidence", self.plot(), self.scores, CAPTION),)

    def _study_json(self) -> dict[str, Any]:
        tables = {name: plain(table) for name, table in self._evidence().items()}
        return {"program": self.program, "accepted": self.accepted, "agreement": self.agreement, **tables}

    def _evidence(self) -> dict[str, pd.DataFrame]:
        return {"heads": self.heads, "decoding": self.decoding, "swaps": self.swaps}

    @property
    def scores(self) -> pd.DataFrame:
        """All three tests in one table: test, name, score, the best control, the bar to clear, and passed."""
        heads, decoding, swaps = self._evidence().values()
        tests = {
            "attention overlap": (heads, "selector", "overlap", ["uniform", "untrained"], MATCH),
            "probe accuracy or R²": (decoding, "variable", "score", ["control"], DECODED),
            "swaps followed": (swaps, "variable", "followed", ["random", "intact"], FOLLOWED),
        }
        rows = [
            (test, row[name], row[score], max(row[control] for control in controls), bar, row["passed"])
            for test, (table, name, score, controls, bar) in tests.items()
            for row in table.to_dict("records")
        ]
        return pd.DataFrame(rows, columns=["test", "name", "score", "control", "bar", "passed"])

    def plot(self) -> go.Figure:
        """Each selector's and variable's score, with its best control and the bar that it must clear."""
        tests = dict(list(self.scores.groupby("test", sort=False)))
        figure = make_subplots(cols=max(1, len(tests)), shared_yaxes=True, horizontal_spacing=0.03)
        for column, (test, rows) in enumerate(tests.items(), 1):
            names, first = rows.name.map(theme.text), {"showlegend": column == 1, "orientation": "h"}
            bars = go.Bar(
                x=rows.score.clip(lower=0), y=names, name="model", marker_color=theme.colour("model"), **first
            )
            marks = {"symbol": "diamond", "size": 10, "color": theme.LIGHT_GREY, "line": {"width": 1}}
            controls = go.Scatter(
                x=rows.control, y=names, name="best control", mode="markers", marker=marks, **first
            )
            figure.add_traces([bars, controls], rows=1, cols=column)
            figure.add_vline(
                rows.bar.iloc[0], line={"dash": "dash", "width": 1, "color": theme.INK}, col=column
            )
            figure.update_xaxes(title_text=test, range=[-0.04, 1.04], col=column)
        order = [theme.text(name) for name in dict.fromkeys([*self.decoding.variable, *self.scores.name])]
        figure.update_yaxes(type="category", categoryorder="array", categoryarray=order, autorange="reversed")
        return theme.style(figure, theme.text(self.summary()), y="variable", height=190 + 34 * len(order))


def check(
    model: nn.Module, task: Rasp, program: SOp | str | None = None, *, n: int = SEQUENCES, seed: int = 0
) -> Hypothesis:
    """Test whether a transformer made for `task` runs `program` (by default the task's), on n sequences."""
    if not isinstance(task, Rasp):
        raise InputError(f"the task must be a rasp.Rasp, not a {type(task).__name__}")
    if isinstance(model, HookedTransformer):
        sizes = model.cfg.d_vocab, model.cfg.d_vocab_out
        if sizes != (len(task.vocab), task.n_classes):
            raise InputError(
                f"the model has {sizes[0]} tokens and {sizes[1]} classes, and the task "
                f"{len(task.vocab)} and {task.n_classes}: pass the model's own task"
            )
    if n < FEWEST_SEQUENCES:
        raise InputError(f"the test needs {FEWEST_SEQUENCES} sequences or more, not {n}")
    subject: Subject[Rasp] = Subject.of(model, task, seed)
    return tested(subject, TracedSample(subject, program, n))


def examine(subject: Subject[Rasp]) -> Hypothesis:
    """Test the task's own program, if the task's answers are that program's."""
    task, n = subject.task, max(FEWEST_SEQUENCES, round(SEQUENCES * subject.effort))
    sample = TracedSample(subject, None, n)
    if not sample.expected(sample.trace.codes).equal(sample.batch.targets):
        raise Unsupported(f"the answers of {type(task).__name__} are not those of its program")
    return tested(subject, sample)


def tested(subject: Subject[Rasp], sample: TracedSample) -> Hypothesis:
    sites = TransformerSites(subject)
    heads, probed = match_heads(sites, sample), decode_variables(sites, sample)
    given = subject.answers(sample.batch)
    return Hypothesis(
        program=sample.layout.names[sample.program_task.definition],
        accuracy=share_right(given, sample.batch.targets),
        agreement=share_right(given, sample.expected(sample.trace.codes)),
        heads=_best(heads, "selector", heads.overlap - 1e-3 * (heads.layer - heads.program_layer).abs()),
        decoding=_best(probed, "variable", probed.score.astype(float).fillna(-1).round(3) + probed.passed),
        swaps=swap_variables(sites, sample),
        all_heads=heads,
        all_sites=probed,
        task=subject.task,
        theory=sample.program_task,
        subject=subject,
    )


def _best(table: pd.DataFrame, name: str, merit: pd.Series) -> pd.DataFrame:
    """Each name's row of the highest merit, or the first of several."""
    rows = merit.astype(float).groupby(table[name], sort=False).idxmax()
    return table.loc[rows].reset_index(drop=True)


def diagnose(model: nn.Module, task: Rasp) -> Hypothesis:
    return examine(Subject.of(model, task))


def measure(model: nn.Module, task: Rasp) -> dict[str, Any]:
    """A sweep's columns: each test's mean score, its controls and the share that passed."""
    found = diagnose(model, task)
    heads, decoding, swaps = found.heads, found.decoding, found.swaps
    columns = {
        "overlap": heads.overlap,
        "overlap_uniform": heads.uniform,
        "overlap_untrained": heads.untrained,
        "selectors_matched": heads.passed,
        "decoding": decoding.score,
        "decoding_control": decoding.control,
        "variables_decoded": decoding.passed,
        "swaps_followed": swaps.followed,
        "swaps_random": swaps.random,
        "swaps_passed": swaps.passed,
    }
    return {"mechanism": found.mechanism} | {
        name: float(x.astype(float).mean()) for name, x in columns.items()
    }
