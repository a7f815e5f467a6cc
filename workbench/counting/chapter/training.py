"""The sections on training: which architectures learn the task, and in what order the parts appear."""

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from probes import theme
from workbench.counting.chapter import claims
from workbench.counting.checkpoints import Development
from workbench.counting.recorded import Recorded
from workbench.counting.task import Counting
from workbench.findings import Figure, Section, Table
from workbench.training.sweeps.results import Sweep

_SCORES = {
    "accuracy": "in distribution",
    "accuracy_shorter": "shorter",
    "accuracy_fewer_regions": "three regions",
}
_CODES = {"none": "NoPE", "rotary": "rotary", "learned": "learned", "alibi": "ALiBi"}
# Top-1 percent at length 512 as (median, best), read from the paper's figures, in the order of _SCORES.
# It gives learned positions with and without BoS together, and ALiBi (slope 0.01) with BoS only.
_PUBLISHED_CAUSAL = {
    ("none", True): (("10", 95), ("10", 100), ("6", 89)),
    ("none", False): (("10", 93), ("14", 99), ("5", 7)),
    ("rotary", True): (("31", 95), ("23", 99), ("26", 88)),
    ("rotary", False): (("92", 94), ("11", 98), ("79", 86)),
    ("learned", True): (("14", 44), ("10–12", 49), ("11–12", 33)),
    ("learned", False): (("14", 44), ("10–12", 49), ("11–12", 33)),
    ("alibi", True): (("22", 75), ("12", 81), ("21", 65)),
}
_PUBLISHED_BIDIRECTIONAL_BEST = (24, 13, 14)


def grid_section(sweep: Sweep) -> Section:
    runs, length = _finished(sweep)
    medians = runs.groupby("causal").accuracy.median()
    title = f"The median run scores {medians[True]:.1%} if causal and {medians[False]:.1%} if bidirectional"
    return Section(
        "Does it need causal attention?",
        (
            f"The paper's grid of encoders, with its cross-attention-only decoder, in {len(runs)} runs. Ours "
            f"is at length {length}, with a length curriculum and Muon; the paper's is at length 512, with "
            "an unpublished sampler and optimiser. So compare the order of the cells, and not their levels. "
            "NoPE means no position code, and BoS a beginning-of-sequence token.",
            _dots("grid", runs, length, title, sweep),
            claims.causal_is_better(runs),
            claims.bidirectional_models_fail(runs, length),
        ),
    )


def codes_section(sweep: Sweep) -> Section:
    runs, length = _finished(sweep)
    medians = runs.groupby("positions").accuracy.median().sort_values(ascending=False)
    title = f"Median accuracy at length {length}: " + ", ".join(
        f"{_CODES[code]} {score:.1%}" for code, score in medians.items()
    )
    return Section(
        "Which position code is best?",
        (
            f"On short inputs every position code learns the task, so we train the causal half of the grid "
            f"again at length {length}, in {len(runs)} runs of {runs.steps.max():,} steps. The recipe was "
            "tuned on NoPE, which may favour it.",
            _dots("codes", runs, length, title, sweep),
            Table(
                "codes-cells", _grid_table(runs), "Accuracy in percent, as median / best seed.", sweep.command
            ),
            claims.no_positions_is_best(runs),
        ),
    )


def _finished(sweep: Sweep) -> tuple[pd.DataFrame, int]:
    runs = sweep.table[sweep.table.status == "finished"]
    return runs.assign(causal=runs.get("causal", True)), sweep.length


def _dots(name: str, runs: pd.DataFrame, length: int, title: str, sweep: Sweep) -> Figure:
    task = Counting(length=length)
    caption = (
        "A row for each encoder and a dot for each seed; further right is better. The dashed line is the "
        f"best fixed guess. Shorter means length {task.shifts()['shorter'].length} here, 300 in the paper."
    )
    if not runs.causal.all():
        caption += " For bidirectional models the paper's mark is its best over all position codes."
    return Figure(name, _grid_figure(runs, task, title), runs, caption, sweep.command)


def _cells(runs: pd.DataFrame) -> list[tuple[str, pd.DataFrame, tuple]]:
    """Each cell's name, its runs, and the paper's median and best for each score."""
    cells = []
    for (causal, code, bos), rows in runs.groupby(["causal", "positions", "bos"]):
        published: tuple = tuple((None, best) for best in _PUBLISHED_BIDIRECTIONAL_BEST)
        if causal:
            published = _PUBLISHED_CAUSAL.get((code, bos), ((None, None),) * len(_SCORES))
        name = f"{'causal' if causal else 'bidirectional'}, {_CODES[code]}, {'BoS' if bos else 'no BoS'}"
        cells.append(((not causal, list(_CODES).index(code), not bos), (name, rows, published)))
    return [cell for _, cell in sorted(cells, key=lambda pair: pair[0])]


def _grid_table(runs: pd.DataFrame) -> pd.DataFrame:
    table = []
    for name, rows, published in _cells(runs):
        row = {"encoder": name, "seeds": len(rows)}
        for (column, label), (median, best) in zip(_SCORES.items(), published, strict=True):
            row[label] = f"{100 * rows[column].median():.1f}/{100 * rows[column].max():.1f}"
            row[f"paper, {label}"] = "" if best is None else f"{median}/{best}" if median else f"≤ {best}"
        table.append(row)
    return pd.DataFrame(table)


def _grid_figure(runs: pd.DataFrame, task: Counting, title: str) -> go.Figure:
    cells = _cells(runs)
    figure = make_subplots(
        1, len(_SCORES), subplot_titles=list(_SCORES.values()), shared_yaxes=True, horizontal_spacing=0.07
    )
    for number, column in enumerate(_SCORES):
        ours = [(score, name) for name, rows, _ in cells for score in rows[column]]
        theirs = [(paper[number][1] / 100, name) for name, _, paper in cells if paper[number][1] is not None]
        for points, label, marker in (
            (ours, "ours", {"color": theme.colour("trained"), "opacity": 0.65, "size": 8}),
            (
                theirs,
                "paper's best",
                {"color": theme.colour("published"), "symbol": "line-ns-open", "size": 12},
            ),
        ):
            look = {"name": label, "legendgroup": label, "showlegend": number == 0, "marker": marker}
            figure.add_scatter(
                x=[x for x, _ in points],
                y=[y for _, y in points],
                mode="markers",
                row=1,
                col=number + 1,
                **look,
            )
    for number, shifted in enumerate([task, task.shifts()["shorter"], task.shifts()["fewer_regions"]], 1):
        counts = shifted.sample(2000, device="cpu").targets
        counts = counts[counts >= 0]
        line = {"dash": "dash", "color": theme.GREY, "width": 1}
        figure.add_vline(float(counts.bincount().max() / len(counts)), line=line, row=1, col=number)
    figure.update_xaxes(tickformat=".0%", range=[0, 1.05], dtick=0.5).update_yaxes(autorange="reversed")
    figure.update_annotations(font_size=13)
    return theme.style(figure, title, "accuracy", height=200 + 24 * len(cells))


def development_section(recorded: Recorded, name: str) -> Section:
    development = Development(recorded.table)
    return Section(
        "How the mechanism develops",
        (
            f"We follow {name} through {len(recorded.table)} checkpoints, each at the length that it was "
            "then being trained on. A part has appeared once its measure stays over half way to its final "
            "value. This is one run, and the order may differ in others.",
            Figure(
                "development",
                development.plot(),
                recorded.table,
                "Separation is the share of the variance among the ones that their region explains. Focus "
                "is the share of the attention on ones that is in the right region. The bias curve is the "
                "accuracy lost by hiding each region's final main bias token. At short lengths most counts "
                "are 0, so guessing scores well and that curve has little room.",
                recorded.command,
            ),
        ),
    )
