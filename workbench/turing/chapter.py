"""The report's page on Turing machines. Every number on it is computed as the page is made."""

import math

import pandas as pd
import torch

import probes
from workbench.findings import Chapter, Figure, Listing, Section, Table
from workbench.turing import claims, diagrams, experiments, figures
from workbench.turing.catalogue import CATALOGUE
from workbench.turing.tracing import Trace, trace
from workbench.turing.universal import Universal
from workbench.turing.weights import construct, largest_exact_window, stored_in

_RANDOM_MACHINES = 40
_SUPERSCRIPT = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
_BEAVER = CATALOGUE["bb4"]


def chapter() -> Chapter:
    sizes = experiments.size_by_input([16, 64, 256, 1024, 4096])
    universal = experiments.universality(CATALOGUE[name] for name in ("increment", "bb2", "bb3", "bb2x3"))
    beaver, right = trace(_BEAVER, device="cpu"), sizes[sizes.right]
    summary = (
        f"With weights set by hand, yes. A one-layer, one-head transformer with {sizes.parameters.max():,} "
        f"parameters increments numbers of up to {right.input_length.max():,} bits: only its window grows. "
        f"A second one runs {claims.ran_exactly(universal).sum()} different machines from descriptions in "
        "its prompt."
    )
    return Chapter(
        "turing",
        "Turing machines",
        summary,
        (_chain(beaver), _inside(beaver), _size(sizes), _cost(), _universal(universal)),
        source="Li and Wang, “Constant Bit-size Transformers Are Turing Complete”, NeurIPS 2025",
        question="Can a transformer of fixed size run a Turing machine on inputs of any length?",
    )


def _chain(beaver: Trace) -> Section:
    built_in = experiments.agreement(CATALOGUE.values(), max_steps=500)
    random = experiments.agreement(map(experiments.random_machine, range(_RANDOM_MACHINES)), max_steps=30)
    random_row = {"machine": f"{_RANDOM_MACHINES} random machines", **random.drop(columns="machine").sum()}
    table = pd.concat([built_in, pd.DataFrame([random_row])], ignore_index=True)
    cells, config = beaver.cells(), construct(_BEAVER).cfg
    return Section(
        "From tape to queue to window",
        (
            "Bend the tape into a ring and keep it in a queue. A finite control pops one cell and pushes "
            "one, which moves the head to the right; to move left, it marks a cell and turns the whole "
            "queue. A transformer's sliding window is such a queue: each new token is a push, and the token "
            "that leaves the window is a pop. The control's state rides along in the newest token.",
            Figure(
                "space-time",
                diagrams.side_by_side(cells, _BEAVER, f"The tokens retrace the tape: {beaver.summary()}"),
                cells,
                "The four-state busy beaver. Left: the tape after each step, with the head as a dot. Right: "
                "the generated tokens in reading order, one turn of the queue to a line, each coloured by "
                "the cell it holds. Moves to the right share a line; each move to the left takes a new one.",
            ),
            claims.simulation_is_exact(table, config.n_layers * config.n_heads),
            Table(
                "agreement",
                _shown(table),
                "The queue machine's state, head and tape against a plain simulator's at every step, and the "
                "transformer's tokens against the queue machine's. Random machines stop at 30 steps.",
            ),
        ),
    )


def _inside(beaver: Trace) -> Section:
    window, site = beaver.window, "blocks.0.attn.hook_pattern"
    model = construct(_BEAVER, window)
    pattern = probes.capture(model, beaver.tokens[None, : 4 * window], [site], store=False)[site][0, 0].cpu()
    share = pattern.diagonal(1 - window).min().item()
    query, key = pattern.nonzero().T
    weights = pd.DataFrame({"query": query, "key": key, "attention": pattern[query, key]})

    table = experiments.probe_steps().table
    return Section(
        "Inside the model",
        (
            "The head has no queries or keys. Its scores come from a position code with three values: newest "
            "token, oldest token, any other. The MLP has one unit for each rule of the queue machine.",
            Figure(
                "attention",
                figures.attention(pattern, window, share),
                weights,
                f"The busy beaver's first {len(pattern)} tokens at a window of {window}. Until the prompt "
                "has filled the window, no token is the oldest: attention is even there, and its output "
                "is unused.",
            ),
            Figure(
                "probes",
                figures.probe_scores(table),
                table,
                "Ridge probes on a machine that takes random binary numbers modulo five. It reads each cell "
                "once, so a symbol is a coin toss until it is fetched. Labels come from the plain simulator, "
                "and scores from held-out runs, with 95% intervals. The state is part of the token. The "
                "untrained control has the same weights, shuffled.",
            ),
            claims.parts_have_roles(table),
        ),
    )


def _size(sizes: pd.DataFrame) -> Section:
    model = construct(_BEAVER, device="cpu")
    values = torch.cat([weight.detach().flatten() for weight in model.parameters()]).unique().int().tolist()
    narrow = [trace(_BEAVER, model=stored_in(model, dtype)) for dtype in (torch.int8, torch.float8_e4m3fn)]
    wrong = sum(experiments.wrong_steps(traced) + (traced.status != "halted") for traced in narrow)
    exponent = str(int(math.log10(largest_exact_window(model)))).translate(_SUPERSCRIPT)
    softness = experiments.window_by_score(range(3, 8))
    return Section(
        "Size does not depend on the input",
        (
            Figure(
                "size",
                figures.sizes(sizes),
                sizes,
                "Only the rising line, the window, grows. The increment machine on inputs that fill the "
                "window. The model is built afresh for each window and stored in signed bytes; the table "
                "behind the figure has each one's digest.",
            ),
            claims.size_is_constant(sizes),
            f"The busy beaver's weights take {len(values)} values: {', '.join(map(str, values))}. "
            f"Stored in int8 or in float8, they get {wrong or 'none'} of its steps wrong. The largest "
            "weight is the oldest token's score. The proof uses hardmax; this model's softmax leaks a "
            "little attention to every other token. So strictly the score must grow like log s. With this "
            f"one, the tokens are provably exact up to a window of 10{exponent}.",
            Figure(
                "softmax",
                figures.softness(softness),
                softness,
                "The control: the two-state busy beaver with the score turned down until it fails. The "
                "widest window at which every token is right, found by bisection, beside the guarantee.",
            ),
            claims.softmax_is_exact(experiments.guarantee_by_score(range(7, 12))),
        ),
    )


def _cost() -> Section:
    machines = [CATALOGUE[name] for name in ("bb4", "addition", "increment")]
    table = experiments.tokens_by_space(machines, [16, 32, 64, 128, 256])
    return Section(
        "What it costs",
        (
            Figure(
                "cost",
                figures.cost(table),
                table,
                "The same runs with more space than they need. A move to the right takes one token, a move "
                "to the left s and a stay s + 1, so the slope is the share of moves that are not to the "
                "right.",
            ),
            claims.cost_is_linear(table),
        ),
    )


def _universal(table: pd.DataFrame) -> Section:
    description = " | ".join(map(str, Universal(CATALOGUE["bb2"]).description))
    return Section(
        "One set of weights for all machines",
        (
            "The same construction turns any queue machine into a transformer, including an interpreter that "
            "finds its program in the queue. Its weights allow eight symbols, and any number of states. "
            "This is the two-state busy beaver as that model reads it. A star lights the current state's "
            "row, and the bits say how many rows to skip to the next state.",
            Listing(description.replace(" | row", "\nrow").replace(" | if", "\n    if").replace(" | ", ", ")),
            Table("universal", _shown(table), "One model, with a different description in each prompt."),
            claims.weights_are_universal(table),
        ),
    )


def _shown(table: pd.DataFrame) -> pd.DataFrame:
    shown = table.map(lambda cell: cell or "(blank)" if isinstance(cell, str) else f"{cell:,}")
    return shown.rename(columns=lambda name: name.replace("_", " "))
