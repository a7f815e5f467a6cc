"""Where each variable can be swapped between inputs, with the effect that `Task.counterfactual` gives."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache

import pandas as pd
import torch
from torch import Tensor

import probes
from probes.causal.alignment import LEAST_PAIRS
from workbench.diagnosis.evidence.components import for_the_layers
from workbench.errors import Unsupported
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task

_FIELDS = ["rank", "accuracy", "kept", "is_answer", "reason"]
_STREAM, _MOST_POSITIONS, _SCREENED, _MOVES = 107, 8, 48, 0.25
# The budget is in passes over 64 pairs. A search takes some for every 64 pairs, and some for every step.
_SHARE, _TO_START, _A_STEP = 0.8, 10, 3.5


def swap_variables(subject: Subject, names: list[str]) -> tuple[pd.DataFrame, dict[str, str]]:
    """A row for each alignment search, the likeliest places first; and why the other variables had none."""
    budget = float(subject.rows(_SHARE, 64 * max(subject.width, 16), least=2, most=4000))
    n = int(min(max(2 * budget, 192), 1024))
    start, rows, reasons = _TO_START * n / 64, [], dict.fromkeys(names, "that needs a higher `effort`")
    if type(subject.task).counterfactual is Task.counterfactual:
        reasons = dict.fromkeys(names, "give the task a `counterfactual(base, source, variable, position)`")
    elif budget >= start:
        # Drawn inside the loop, where a refusal becomes a reason.
        pairs, waiting = cache(lambda: _Pairs(subject, n)), list(names)
        places: dict[str, Iterator[tuple[str, int, Tensor]]] = {}
        # The variables take turns, so that each gets its best place before any gets a second.
        while waiting and budget >= start:
            name = waiting.pop(0)
            try:
                site, position, targets = next(places.setdefault(name, pairs().places(name)))
                found = probes.find_subspace(
                    subject.anatomy.model, *pairs().inside, pairs().sites[site], targets,
                    position + subject.offset, steps=int((budget - start) / _A_STEP / 2), seed=subject.seed,
                )  # fmt: skip
            except (ValueError, StopIteration) as refusal:
                reasons[name] = str(refusal) or "patching the screened positions changes few answers"
                continue
            budget, waiting = budget - start - _A_STEP * found.table["steps"].sum(), [*waiting, name]
            validation = found.table.query("condition == 'learned'")["validation"].max()
            rows.append((name, site, position, validation, *(getattr(found, x) for x in _FIELDS)))
    table = pd.DataFrame(rows, columns=["variable", "site", "position", "validation", *_FIELDS])
    return table, {name: why for name, why in reasons.items() if name not in set(table["variable"])}


class _Pairs:
    def __init__(self, subject: Subject, n: int) -> None:
        self.subject, drawn = subject, subject.sample(2 * n, _STREAM)
        # A base and its source must have the same padding.
        mask = torch.ones_like(drawn.tokens) if drawn.mask is None else drawn.mask.long()
        kinds, order = mask.unique(dim=0, return_inverse=True)[1].sort(stable=True)
        first = 2 * (kinds[:-1:2] == kinds[1::2]).nonzero()[:, 0]
        self.base, self.source = drawn[order[first]], drawn[order[first + 1]]
        self.inside = for_the_layers(subject, self.base), for_the_layers(subject, self.source)
        self.few = torch.linspace(0, len(first) - 1, _SCREENED).long()
        # What a recurrent layer outputs does not reach its later steps, and its state does.
        self.sites = {
            f"{layer.name} state {number or ''}".strip(): site
            for layer in subject.anatomy.layers
            for number, site in enumerate(layer.parts.get("state", ()))
        } or dict(subject.anatomy.streams)
        self.stirred = cache(self._stirred)

    def _stirred(self, site: str, at: int) -> Tensor:
        """The answers to a few pairs that patching the whole site at a position makes wrong."""
        base, source = (side[self.few] for side in self.inside)
        logits = probes.patch(self.subject.anatomy.model, base, source, site, positions=at)
        return logits.argmax(-1).cpu() != base.targets

    def _targets(self, source: Batch, name: str, position: int) -> Tensor:
        old, given = self.base.targets, None
        with suppress(NotImplementedError, KeyError):
            given = self.subject.task.counterfactual(self.base, source, name, position)
        if given is None:
            return old
        if not torch.is_tensor(given) or given.squeeze().shape != old.squeeze().shape:
            raise Unsupported(f"`counterfactual` must give a tensor of classes, of shape {list(old.shape)}")
        return given.long().view_as(old).where(old != UNSCORED, UNSCORED)

    def places(self, name: str) -> Iterator[tuple[str, int, Tensor]]:
        """Each site's likeliest position, where patching changes answers and a probe reads the variable."""
        base, values, found = self.base, self.base.latents[name], []
        per_token = values.shape[:2] == base.tokens.shape
        values = values if per_token else values.reshape(-1, 1).expand_as(base.tokens)
        known = (values != UNSCORED).reshape(*base.tokens.shape, -1).all(2)
        known = known if base.mask is None else known & base.mask.bool()
        columns = (known.sum(0) >= known.sum(0).max() / 2).nonzero()[:, 0].tolist()
        if len(columns) > _MOST_POSITIONS:
            columns = [columns[len(columns) * n // 4] for n in (1, 2, 3)] if per_token else columns[-4:]
        asked = False
        for position in columns:
            targets, unswapped = (self._targets(side, name, position) for side in (self.source, base))
            if ((unswapped != base.targets) & (unswapped != UNSCORED)).any():
                raise Unsupported("`counterfactual` changes the answers even when the source is the base")
            live = ((targets != base.targets) & (targets != UNSCORED)).any(0)
            is_answer = targets[:, live].equal(self.source.targets[:, live])
            targets = for_the_layers(self.subject, replace(base, targets=targets)).targets
            changes, rows = (targets != self.inside[0].targets) & (targets != UNSCORED), known[:, position]
            if changes.view(len(base), -1).any(1).sum() < LEAST_PAIRS:
                continue
            asked, at = True, position + self.subject.offset
            for label, site in self.sites.items():
                if (moves := float(self.stirred(site, at)[changes[self.few]].double().mean())) >= _MOVES:
                    seen = self.subject.capture(base[rows], site, positions=slice(at, at + 1), store=False)
                    probe = probes.linear_probe(seen[site], values[rows, position, None], shuffled=False)
                    found.append((probe.score + moves / 5 - is_answer, label, position, targets))
        if not asked:
            raise Unsupported("`counterfactual` has no rule for it that changes enough answers")
        ranked = sorted(found, key=lambda place: -place[0])
        for label in dict.fromkeys(place[1] for place in ranked):
            yield next(place[1:] for place in ranked if place[1] == label)
