"""The three constructions: their exactness, their depth, their attention and where their levels are held."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Int
from plotly.subplots import make_subplots
from torch import Tensor

import probes
from probes import theme
from workbench.automata.algebra.analysis import analyse
from workbench.automata.algebra.holonomy import cascade
from workbench.automata.automaton import Automaton
from workbench.automata.chapter import claims
from workbench.automata.chapter.algebra import CATALOGUE, shell_game
from workbench.automata.constructions import construct
from workbench.automata.constructions.gridworld import corridor
from workbench.automata.loading import load
from workbench.automata.task import Simulation
from workbench.findings import Figure, Finding, Section, Table

SHORTER, LENGTH, LONGER, SHOWN_LENGTH = (8, 32), 100, 256, 16


def constructions_section() -> Section:
    automata = [*map(load, CATALOGUE), shell_game()]
    runs = pd.DataFrame([_trial(a, method, T) for a in automata for method, T in _trials_of(a)])
    scan, compiled, grid = (runs[runs.construction == m] for m in ("scan", "krohn-rhodes", "gridworld"))
    reading = _reading(load("S4-all"))
    return Section(
        "Three transformers that are exact by construction",
        (
            "Each is an ordinary transformer with softmax attention and ReLU units, whose weights "
            "are set and not trained. They show what each shortcut looks like, and calibrate the diagnosis.",
            f"They are run on sampled, skewed and constant inputs, {runs.positions.sum():,} positions in "
            f"all: the scans at lengths T = {', '.join(map(str, SHORTER))} and {LENGTH}, and the others at "
            f"{LENGTH} and {LONGER}.",
            claims.logarithmic_depth(scan),
            claims.constant_depth(compiled),
            claims.gridworld_depth(grid),
            _sizes(runs[runs.length == LENGTH]),
            _attention(
                "scan",
                load("A5"),
                {(layer, 0): f"{2**layer} back" for layer in range(4)},
                "Each layer of the scan looks twice as far back",
                "A position whose span reaches the first token looks there, and ignores what it sees.",
            ),
            _attention(
                "krohn-rhodes",
                shell_game(),
                {(0, 0): "count mod 2", (1, 0): "previous", (2, 0): "count mod 3", (4, 0): "latest reset"},
                "The cascade's counters attend uniformly, and its memory cell to the latest write",
                "Layer 3 is like layer 1. Until the first reset, the cell's head returns the start value.",
            ),
            _attention(
                "gridworld",
                load("grid4"),
                {(0, 0): "sum z", **{(1, s - 1): f"z − {s} mod 4" for s in range(1, 4)}},
                "The gridworld sums its moves, then finds the latest visit to each residue",
                "The walker is in cell s or beyond if head s finds a sum below its own.",
            ),
            *reading,
        ),
    )


def hard_tokens(automaton: Automaton, length: int) -> Int[Tensor, "batch pos"]:
    """Two sequences from the task, then one that favours the last token, and one that only repeats it."""
    usual = Simulation(automaton, length).sample(3, device="cpu").tokens
    favoured = torch.rand(length, generator=torch.Generator().manual_seed(0)) < 0.8
    usual[2, favoured] = automaton.n_symbols - 1
    return torch.cat([usual, torch.full((1, length), automaton.n_symbols - 1)])


def _trials_of(automaton: Automaton) -> list[tuple[str, int]]:
    methods = ["krohn-rhodes"] * analyse(automaton).solvable + ["gridworld"] * bool(corridor(automaton))
    scans = [("scan", length) for length in (*SHORTER, LENGTH)]
    return scans + [(method, length) for method in methods for length in (LENGTH, LONGER)]


@torch.no_grad()
def _trial(automaton: Automaton, method: str, length: int) -> dict[str, object]:
    model, tokens = construct(automaton, method, length, "cpu"), hard_tokens(automaton, length)
    return {
        "automaton": automaton.name,
        "construction": method,
        "length": length,
        "layers": model.cfg.n_layers,
        "weights": sum(weight.numel() for weight in model.parameters()),
        "positions": tokens.numel(),
        "errors": int((model(tokens).argmax(-1).numpy() != automaton.run(tokens)).sum()),
    }


def _sizes(runs: pd.DataFrame) -> Table:
    weights = [f"{n / 1e6:.1f}M" if n >= 1e6 else f"{n / 1e3:.0f}k" for n in runs.weights]
    cells = [f"{layers} layers, {n} weights" for layers, n in zip(runs.layers, weights, strict=True)]
    table = runs.assign(size=cells).pivot(index="automaton", columns="construction", values="size")
    table = (
        table.loc[runs.automaton.unique(), runs.construction.unique()].fillna("–").rename_axis(columns=None)
    )
    caption = (
        f"At length {LENGTH}. A cascade has the same depth at any length, but its counters grow in width."
    )
    return Table("constructions", table.reset_index(), caption)


def _attention(
    method: str, automaton: Automaton, heads: dict[tuple[int, int], str], title: str, note: str
) -> Figure:
    model = construct(automaton, method, SHOWN_LENGTH, "cpu")
    tokens = Simulation(automaton, SHOWN_LENGTH).sample(1, seed=1, device="cpu").tokens
    patterns = probes.capture(model, tokens, "blocks.*.attn.hook_pattern", store=False)
    names = [f"layer {layer}: {role}" for (layer, _), role in heads.items()]
    figure = make_subplots(1, len(heads), subplot_titles=names, shared_yaxes=True, horizontal_spacing=0.02)
    rows = []
    for column, (layer, head) in enumerate(heads, 1):
        pattern = patterns[f"blocks.{layer}.attn.hook_pattern"][0, head].numpy().round(4)
        figure.add_heatmap(z=pattern, coloraxis="coloraxis", row=1, col=column)
        rows += [(layer, head, *place, weight) for place, weight in np.ndenumerate(pattern) if weight]
    scale = {"colorscale": theme.SEQUENTIAL, "cmin": 0, "cmax": 1}
    figure.update_layout(coloraxis=scale | {"colorbar": {"title": "attention", "thickness": 12}})
    figure.update_yaxes(autorange="reversed", showgrid=False).update_annotations(font_size=13)
    theme.style(figure, title, "key position", "query position", height=300)
    text = " ".join(automaton.symbols[token] for token in tokens[0])
    data = pd.DataFrame(rows, columns=["layer", "head", "query", "key", "attention"])
    return Figure(f"attention-{method}", figure, data, f"On {automaton.name}, reading `{text}`. {note}")


def _reading(automaton: Automaton) -> tuple[Finding, Figure]:
    """Probe each layer for each level, knowing nothing of where the compiler put it."""
    parts, model = cascade(automaton), construct(automaton, "krohn-rhodes", 32, "cpu")
    tokens = Simulation(automaton, 32).sample(256, device="cpu").tokens
    states = torch.from_numpy(parts.run(tokens))
    labels = {f"level {k}: {level!r}": states[..., k] for k, level in enumerate(parts.levels)}
    streams = probes.capture(model, tokens, "blocks.*.hook_resid_post", store=False)
    table = probes.probe_all(streams, labels).table
    table.insert(0, "layer", table.site.str.split(".").str[1].astype(int))
    table.insert(0, "level", table.label.map(list(labels).index))
    figure = go.Figure()
    for colour, (label, rows) in zip(theme.PALETTE, table.groupby("label"), strict=False):
        figure.add_scatter(x=rows.layer, y=rows.score, name=label, line_color=colour)
        control = {"color": colour, "dash": "dot", "width": 1}
        figure.add_scatter(x=rows.layer, y=rows.shuffled, mode="lines", line=control, showlegend=False)
    figure.update_yaxes(tickformat=".0%", range=[0, 1.05]).update_xaxes(dtick=1)
    own = table[table.layer >= 2 * table.level].score.min()
    title = f"Each level of S4 is read at {own:.0%} from its own layer on"
    theme.style(figure, title, "after layer", "held-out probe accuracy")
    caption = "Linear probes on the whole residual stream, with whole-group tokens. Dotted: shuffled labels."
    return claims.levels_appear(table), Figure("levels-by-layer", figure, table, caption)
