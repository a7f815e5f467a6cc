"""The depth that a non-solvable group needs, against the length of its input."""

import pandas as pd
from plotly.subplots import make_subplots

from probes import theme
from workbench.automata.chapter import claims
from workbench.automata.chapter.recorded import add_seeds, recorded
from workbench.findings import Figure, Section


def length_section() -> Section:
    sweep, runs = recorded("length")
    scores = runs.filter(regex=r"^accuracy_\d+$").rename(columns=lambda name: int(name.split("_")[1]))
    table = pd.concat([runs[["case", "n_layers", "seed"]], scores], axis=1).rename(columns={"case": "group"})
    long = table.melt(["group", "n_layers", "seed"], var_name="length", value_name="accuracy").dropna()
    reach = claims.longest_learned(long)
    groups = list(table.group.unique())
    figure = make_subplots(1, len(groups), subplot_titles=groups, shared_yaxes=True)
    for (group, depth), rows in table.groupby(["group", "n_layers"]):
        own, name = rows[scores.columns].dropna(axis=1), f"{depth} layer{'s' * (depth > 1)}"
        add_seeds(figure, own.columns, own, name, theme.PALETTE[depth - 1], 1, groups.index(group) + 1)
    figure.update_xaxes(dtick=1).update_yaxes(tickformat=".0%")
    title = "; ".join(
        f"{group}: {', '.join(map(str, row.index))} layers learn lengths up to {', '.join(map(str, row))}"
        for group, row in reach.iterrows()
    )
    return Section(
        "Does a longer input need a deeper model?",
        (
            "The groups A5 and S5 are not solvable, so the theory allows them no shortcut of constant depth. "
            "The best known is a parallel scan, in which each layer doubles the length that can be read. To "
            "test this, every element of the group is a token. The state is then uniformly random after one "
            "symbol, and there are too many inputs to memorise: 13 million of length 4 for A5.",
            Figure(
                "depth-and-length",
                theme.style(figure, title, "input length", "accuracy"),
                long,
                "Each line is one depth, with a dot for each seed. Where a line leaves 100%, that depth has "
                "stopped learning; an exact scan holds to lengths 2, 4 and 8. A5 was trained at length 8, "
                "and S5 at 4, so no longer input was tried, and the recipe was chosen in five trial runs.",
                sweep.command,
            ),
            claims.length_needs_depth(long),
        ),
    )
