"""Where each variable can be swapped between inputs, to the effect that the task's `counterfactual` gives."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import pandas as pd
import torch
from torch import Tensor

import probes
from probes.causal.alignment import LEAST_PAIRS
from workbench.diagnosis.evidence.components import _for_the_layers
from workbench.errors import InputError, Unsupported
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task

COLUMNS = ["variable", "site", "position", "rank", "accuracy", "kept", "validation", "is_answer", "reason"]
_STREAM, _MOST_POSITIONS, _SCREENED, _MOVES = 107, 8, 48, 0.25
# The budget counts passes over 64 pairs. A search costs some for each 64 of its pairs, and some for each step.
_SHARE, _TO_START, _A_STEP = 0.6, 10, 3.5


def swap_variables(subject: Subject, names: list[str]) -> tuple[pd.DataFrame, dict[str, str]]:
    """A row for each alignment search, the likeliest places first, and why the other variables had none."""
    if type(subject.task).counterfactual is Task.counterfactual:
        hint = "give the task a `counterfactual(base, source, variable, position)` to find where one works"
        return pd.DataFrame(columns=COLUMNS), dict.fromkeys(names, hint)
    budget = float(subject.rows(_SHARE, 64 * max(subject.width, 16), least=2, most=4000))
    n = int(min(max(2 * budget, 192), 1024))
    if budget < (start := _TO_START * n / 64):
        return pd.DataFrame(columns=COLUMNS), dict.fromkeys(names, "a search this large needs a higher `effort`")
    pairs, places, untested = _Pairs(subject, n), [], {}
    for name in names:
        try:
            ranked = sorted(pairs.places(name), key=lambda place: -place[0])
        except Unsupported as refusal:
            untested[name] = str(refusal)
            continue
        best = {site: (position, targets) for _, site, position, targets in reversed(ranked)}
        order = dict.fromkeys(site for _, site, *_ in ranked)
        places += [(turn, name, site, *best[site]) for turn, site in enumerate(order)]
    rows: list[tuple] = [(name, None, None, 0, 0.0, None, None, False, "patching one position changes few answers") for name in names if name not in untested and all(name != place[1] for place in places)]
    searched: list[tuple[str, int, Tensor, probes.Subspace]] = []
    for _, name, site, position, targets in sorted(places, key=lambda place: place[0]):
        found = next((x for *at, known, x in searched if at == [site, position] and known.equal(targets)), None)
        if found is None and budget >= start:
            found = probes.find_subspace(
                subject.anatomy.model, *pairs.inside, pairs.sites[site], targets, position + subject.offset,
                steps=int((budget - start) / _A_STEP / 2), seed=subject.seed,
            )  # fmt: skip
            budget -= start + _A_STEP * found.table["steps"].sum()
            searched.append((site, position, targets, found))
        if found is not None:
            validation = found.table.query("condition == 'learned'")["validation"].max()
            scores = found.rank, found.accuracy, found.kept, validation, found.is_answer, found.reason
            rows.append((name, site, position, *scores))
        elif all(row[0] != name for row in rows):
            untested[name] = "the other variables used up the budget; raise `effort`"
    return pd.DataFrame(rows, columns=COLUMNS), untested


class _Pairs:
    def __init__(self, subject: Subject, n: int) -> None:
        self.subject, anatomy, drawn = subject, subject.anatomy, subject.sample(2 * n, _STREAM)
        mask = torch.ones_like(drawn.tokens) if drawn.mask is None else drawn.mask.long()
        # A base and its source must have the same padding.
        kinds, order = mask.unique(dim=0, return_inverse=True)[1].sort(stable=True)
        first = 2 * (kinds[:-1:2] == kinds[1::2]).nonzero()[:, 0]
        self.base, self.source = drawn[order[first]], drawn[order[first + 1]]
        self.inside = _for_the_layers(subject, self.base), _for_the_layers(subject, self.source)
        # What a recurrent layer outputs does not reach its later steps, and its state does.
        states = {f"{layer.name} state{f' {n}' * bool(n)}": site for layer in anatomy.layers for n, site in enumerate(layer.parts.get("state", ())) if not layer.in_decoder}
        self.sites = states or dict(anatomy.streams)
        self.stirred = cache(self._stirred)
        self._few = torch.linspace(0, len(first) - 1, min(len(first), _SCREENED)).long()

    def _stirred(self, site: str, position: int | None) -> Tensor:
        """The answers to a few pairs, with the whole site patched at a position, or at none."""
        base, source = (side[self._few] for side in self.inside)
        marks = torch.arange(base.tokens.shape[1]) == (-1 if position is None else position + self.subject.offset)
        return probes.patch(self.subject.anatomy.model, base, source, site, positions=marks).argmax(-1).cpu()

    def _targets(self, source: Batch, name: str, position: int) -> Tensor:
        task, base = self.subject.task, self.base
        try:
            given = task.counterfactual(base, source, name, position)
        except (InputError, NotImplementedError, KeyError, ValueError) as error:
            raise Unsupported(f"`counterfactual` declined it ({error})") from None
        if given is None:
            raise Unsupported("`counterfactual` gives nothing for it")
        given = torch.as_tensor(getattr(given, "targets", given))
        if given.is_floating_point() or (given.shape != base.targets.shape and given[..., None].shape != base.targets.shape):
            raise Unsupported(f"`counterfactual` must give whole numbers of shape {list(base.targets.shape)}")
        return given.long().view_as(base.targets).where(base.targets != UNSCORED, UNSCORED)

    def places(self, name: str) -> Iterator[tuple[float, str, int, Tensor]]:
        """The sites and positions worth a search: patching them changes answers, and they hold the variable."""
        base, values = self.base, self.base.latents[name]
        per_token = values.shape[:2] == base.tokens.shape
        values = values if per_token else values.reshape(-1, 1).expand_as(base.tokens)
        known = (values != UNSCORED).reshape(*base.tokens.shape, -1).all(2) & (True if base.mask is None else base.mask.bool())
        columns = (known.sum(0) >= max(LEAST_PAIRS, known.sum(0).max() / 2)).nonzero()[:, 0].tolist()
        if len(columns) > _MOST_POSITIONS:
            columns = [columns[len(columns) * part // 4] for part in (1, 2, 3)] + columns[-1:]
        refusal, tested = Unsupported("swapping it changes too few answers"), False
        for position in columns:
            try:
                targets, unchanged = (self._targets(side, name, position) for side in (self.source, base))
            except Unsupported as error:
                refusal = error
                continue
            if ((unchanged != base.targets) & (unchanged != UNSCORED)).any():
                raise Unsupported("`counterfactual` changes the answers even when the source is the base")
            changes = (targets != base.targets) & (targets != UNSCORED)
            if changes.any(1).sum() < LEAST_PAIRS:
                continue
            tested, live = True, changes.any(0)
            is_answer = targets[:, live].equal(self.source.targets[:, live])
            targets = _for_the_layers(self.subject, replace(base, targets=targets)).targets
            changes = ((targets != self.inside[0].targets) & (targets != UNSCORED))[self._few]
            for label, site in self.sites.items():
                moves = float((self.stirred(site, position) != self.stirred(next(iter(self.sites.values())), None))[changes].double().mean())
                if moves >= _MOVES:
                    at = position + self.subject.offset
                    seen = self.subject.capture(base[known[:, position]], site, positions=slice(at, at + 1), store=False)[site]
                    probe = probes.linear_probe(seen[:, 0], values[known[:, position], position], shuffled=False)
                    yield (probe.score + 0.2 * moves) / (1 + is_answer), label, position, targets
        if not tested:
            raise refusal
