"""Where the state, the counts and the algebra's factors can be read, and whether order matters."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import probes
from workbench.automata.algebra.holonomy import cascade
from workbench.automata.diagnosis import in_symbols
from workbench.automata.diagnosis.in_symbols import Simulator
from workbench.automata.diagnosis.tracking import Classes
from workbench.automata.sampling import Sequences, walk
from workbench.errors import InputError

_POSITIONS, _MOST_COUNTS, _MOST_FACTORS, _MOST_CLASSES = 6, 3, 6, 256
_LARGEST_DECOMPOSED = 128


def probe_table(subject: Simulator, views: dict[str, Classes]) -> pd.DataFrame:
    """Held-out scores of ridge probes by label, depth and position, beside their controls.

    Depth counts the layers passed, and positions count from 1.
    """
    task, sites = subject.task, [site for _, site in subject.anatomy.streams]
    symbols = in_symbols.draw(
        subject, in_symbols.rows(subject, 0.2, 2 * task.length, least=48, most=2048), stream=4
    )
    places = np.unique(np.linspace(0, task.length, _POSITIONS + 1)[1:].round().clip(min=1).astype(int)) - 1
    labels = {name: x[:, places] for name, x in _labels(subject, symbols, views).items()}
    # A label that barely varies may be constant on the sequences that a probe is fitted to.
    labels = {name: x for name, x in labels.items() if (x != x.flatten().mode().values).float().mean() > 0.05}
    if not (sites and labels):
        return pd.DataFrame(columns=["label", "depth", "position", "metric", "score"])
    kept = (subject.offset + places * task.stride).tolist()
    own, untrained = (
        subject.capture(task.label(symbols), sites, untrained, positions=kept, store=False)
        for untrained in (False, True)
    )
    table = probes.probe_all(
        own, labels, tokens=symbols[:, places], untrained=untrained, by_position=True, standardize=True,
        alpha=0.1, seed=subject.seed,
    ).table  # fmt: skip
    table = table.assign(depth=table["site"].map(sites.index), position=places[table["position"]] + 1)
    first = ["label", "depth", "position", "metric", "score", "low", "high"]
    return table[first + [c for c in ("majority", "token_only", "shuffled", "untrained") if c in table]]


def _labels(subject: Simulator, symbols: Sequences, views: dict[str, Classes]) -> dict[str, Tensor]:
    automaton = subject.task.automaton
    states = walk(automaton, symbols)
    labels = {
        name: torch.tensor(classes)[states]
        for name, classes in views.items()
        if classes.max() < _MOST_CLASSES
    }
    for symbol in range(automaton.n_symbols)[1 : _MOST_COUNTS + 1]:
        labels[f"count of {automaton.symbols[symbol]}"] = (symbols == symbol).cumsum(1).float()
    try:
        levels = cascade(automaton).run(symbols) if automaton.n_states <= _LARGEST_DECOMPOSED else None
    except InputError:
        # Not solvable, or too large to decompose: there are no factors to look for.
        levels = None
    if levels is not None and levels.shape[-1] > 1:
        for level in range(min(levels.shape[-1], _MOST_FACTORS)):
            labels[f"cascade level {level}"] = torch.tensor(levels[..., level])
    return labels


def shuffling(subject: Simulator, views: dict[str, Classes]) -> pd.DataFrame:
    """How often the last answer changes when the symbols before it are shuffled, and how often it should.

    A model that only counts does not notice. A task of legal moves cannot be shuffled, and gets no rows.
    """
    rows, length = [], subject.task.length
    if not subject.task.automaton.legal_only:
        symbols = in_symbols.draw(
            subject, in_symbols.rows(subject, 0.04, 2 * length, least=16, most=512), stream=5
        )
        order = torch.rand(symbols.shape, generator=torch.Generator().manual_seed(subject.seed))
        order[:, -1] = 1
        both = torch.cat([symbols, symbols.gather(1, order.argsort(1))])
        answers = (
            in_symbols.answers(subject, both)[:, -1].clamp(max=subject.task.n_classes).view(2, -1).numpy()
        )
        truth = in_symbols.truth(subject, both)[:, -1].view(2, -1).numpy()
        for name, classes in views.items():
            changes = (np.not_equal(*np.append(classes, -1)[x]).mean() for x in (answers, truth))
            rows.append((name, *changes))
    return pd.DataFrame(rows, columns=["view", "model_changes", "truth_changes"])
