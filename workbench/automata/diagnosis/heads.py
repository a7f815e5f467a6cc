"""What each attention head does: match its pattern to an ideal one, then test the match by intervention."""

from functools import partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

import probes
from probes.circuits.patterns import Attending, Ideal
from probes.hooks.running import Feed, evaluating, forward, logits_of
from probes.hooks.sites import beside_pattern
from workbench.automata.diagnosis import in_symbols
from workbench.automata.diagnosis.in_symbols import Simulator
from workbench.automata.labels import walls
from workbench.automata.sampling import walk
from workbench.task import UNSCORED

COLUMNS = ["layer", "head", "role", "match", "intact", "ablated", "idealised", "confirmed"]
MATCHES, RESEMBLES, MATTERS = 0.7, 0.3, 0.02
COUNTER = "uniform counter"
_LONGEST = 128


def head_roles(subject: Simulator) -> pd.DataFrame:
    """A row per head, with the accuracy when it is mean-ablated, and when given its role's ideal pattern.

    A role is confirmed if the ablation hurts, and the ideal pattern makes good three quarters of the loss.
    An unconfirmed role is named only if its ideal pattern holds 70% of the head's attention.
    """
    model, layers = subject.anatomy.model, subject.anatomy.layers
    sites = [(number, *own) for number, layer in enumerate(layers) for own in layer.heads.items()]
    if not sites or subject.task.n_classes == 1:
        return pd.DataFrame(columns=COLUMNS)
    length, n_heads = (
        min(subject.task.length, _LONGEST),
        sum(layer.n_heads for layer in subject.anatomy.layers),
    )
    n = in_symbols.rows(subject, 0.2, length * 1.5 * n_heads, least=4, most=48)
    symbols = in_symbols.draw(subject, n, stream=3, length=length)
    batch, before = subject.inside(subject.task.label(symbols)).to(subject.device), (subject.offset, 0)
    tokens, targets, rows = batch.tokens, batch.targets, []
    events = {name: F.pad(event, before) for name, event in _events(subject, symbols).items()}
    scored = targets != UNSCORED
    for layer, site, numbers in sites:
        intact, *ablations = probes.ablate_heads(
            model, tokens, targets, sites=beside_pattern(site, "z")
        ).table.score
        patterns = probes.capture(model, tokens, site, store=False, progress=False)[site].float()
        for head, (pattern, ablated) in enumerate(zip(patterns.unbind(1), ablations, strict=True)):
            role, match, idealised, confirmed = "dispensable", np.nan, np.nan, False
            if intact - ablated >= MATTERS:
                seen = Attending(pattern, tokens, torch.ones_like(scored), scored)
                ideals = _ideals(seen, events)
                overlaps = torch.stack([seen.match(x) for x in ideals.values()]).tolist()
                role, match = _nearest(dict(zip(ideals, overlaps, strict=True)))
                if match >= RESEMBLES:
                    ideal = partial(_with_ideal, head=head, ideal=ideals[role])
                    with evaluating(model), probes.edit(model, site, ideal):
                        right = logits_of(forward(model, Feed.of(tokens))).argmax(-1) == targets
                    idealised = float(right[scored].float().mean())
                    confirmed = intact - idealised <= (intact - ablated) / 4
                role = role if confirmed or match >= MATCHES else "other"
            rows.append((layer, numbers[head], role, match, intact, ablated, idealised, confirmed))
    return pd.DataFrame(rows, columns=COLUMNS)


def _nearest(matches: dict[str, float]) -> tuple[str, float]:
    """The counter's ideal is fitted to the head, so it must match closely, with no sharper one in sight."""
    sharp = max((item for item in matches.items() if item[0] != COUNTER), key=lambda item: item[1])
    return (COUNTER, matches[COUNTER]) if matches[COUNTER] >= MATCHES and sharp[1] < 0.5 else sharp


def _events(subject: Simulator, symbols: Tensor) -> dict[str, Bool[Tensor, "batch key"]]:
    """The places that a head might look back to."""
    automaton, stride = subject.task.automaton, subject.task.stride
    moves = automaton.moves
    resets = (moves == moves[0]).all(0)
    found = {"latest write": torch.tensor(resets)[symbols]} if resets.any() else {}
    if not resets.any() and (wall := walls(automaton)).any():
        found["latest wall contact"] = torch.tensor(wall)[walk(automaton, symbols)]
    on_symbols = torch.arange(stride * symbols.shape[1]) % stride == 0
    return {
        name: (x.repeat_interleave(stride, 1) & on_symbols).to(subject.device) for name, x in found.items()
    }


def _ideals(seen: Attending, events: dict[str, Tensor]) -> dict[str, Ideal]:
    """The general roles' fixed offset, and the roles that only an automaton's tokens define."""
    places, offset = seen.place[:, 0], seen.commonest(seen.back)
    latest = {name: places.where(event, -1).cummax(1).values for name, event in events.items()}
    ideals = {f"fixed offset {offset}": seen.evenly(seen.back == offset)}
    ideals |= {name: seen.evenly(seen.place == key[..., None]) for name, key in latest.items()}

    # A counter may weigh the symbols differently, and keep a sink on the first position.
    types = F.one_hot((seen.tokens + 1).where(places > 0, 0)).to(seen.pattern)
    even = ((seen.pattern @ types) / types.cumsum(1).clamp(min=1)) @ types.mT
    return ideals | {COUNTER: Ideal(even.tril(), places >= places.shape[1] // 4)}


def _with_ideal(patterns: Float[Tensor, "batch head query key"], head: int, ideal: Ideal) -> Tensor:
    patterns[:, head] = ideal.in_place_of(patterns[:, head])
    return patterns
