"""The two causal tests: patch a prefix at one layer, and patch one middle position at every layer."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int

import probes
from probes.hooks.running import Feed, evaluating, forward, logits_of
from workbench.automata.diagnosis import in_symbols
from workbench.automata.diagnosis.in_symbols import Simulator
from workbench.automata.diagnosis.pairs import FEWEST_PAIRS, InputPairs
from workbench.models.generate import GENERATE

LEAP = 0.8
"""The share of the window that one layer must carry a difference across. An exact scan manages a half."""


@dataclass(frozen=True, eq=False)
class PrefixPatching:
    """Whether patching each prefix, at the input of each layer, gives each pair the source's last answer."""

    pairs: InputPairs
    prefixes: Int[np.ndarray, " prefix"]
    restored: Bool[np.ndarray, "layer prefix pair"]

    @property
    def spans(self) -> Int[np.ndarray, "depth pair"]:
        """After 0, 1, ... layers: the shortest prefix that restores the answer, as every longer one does."""
        lasting = np.logical_and.accumulate(self.restored[:, ::-1], 1)[:, ::-1]
        spans = np.where(lasting, self.prefixes[:, None], self.pairs.window).min(1)
        # After the last layer, only the last position matters.
        return np.concatenate([spans, np.full_like(spans[:1], self.pairs.window)])

    @property
    def typical_spans(self) -> list[int]:
        return np.quantile(self.spans, 0.5, 1, method="lower").tolist()  # type: ignore[no-any-return]

    @property
    def leaps(self) -> float:
        """The share of pairs whose difference crosses nearly the whole window in one layer."""
        spans = np.maximum.accumulate(self.spans)
        return float((np.diff(spans, axis=0).max(0) >= LEAP * (self.pairs.window - spans[0])).mean())


def prefix_patching(subject: Simulator, pairs: InputPairs) -> PrefixPatching | None:
    """Li, Guo and Andreas (2025). None where a recurrence or a scratchpad carries the state, not depth."""
    if subject.anatomy.recurrent:
        return None
    model, stride, window = subject.anatomy.model, subject.task.stride, pairs.window
    base, source = (
        in_symbols.tokens(subject, x)[:, : subject.offset + stride * (window - 1) + 1]
        for x in (pairs.base, pairs.source)
    )
    wanted = in_symbols.truth(subject, pairs.source)[:, -1].to(subject.device)
    if subject.task.scratchpad:
        # Both read one scratchpad, so that they differ in their first symbols alone.
        source[:, subject.offset + 1 :: 2] = base[:, subject.offset + 1 :: 2]
        with evaluating(model):
            usable = logits_of(forward(model, Feed.of(source)))[:, -1].argmax(-1) == wanted
        if usable.sum() < max(FEWEST_PAIRS, len(usable) / 2):
            return None
        base, source, wanted = base[usable], source[usable], wanted[usable]
    prefixes = np.unique(np.clip([1, 2, 3, 4, *np.arange(1, 8) * window // 8], 1, window - 1))
    swept = probes.patch_sweep(
        model, base, source, subject.anatomy.state_sites, by="prefix",
        positions=(subject.offset + stride * prefixes - 1).tolist(), metric="accuracy", targets=wanted,
    )  # fmt: skip
    return PrefixPatching(pairs, prefixes, swept.patched.float().numpy() > 0.5)


def middle_patching(subject: Simulator, pairs: InputPairs) -> pd.DataFrame:
    """After one patched position: on how many pairs each later answer should change, and on how many it does.

    Base and source have the same symbol there, so the position must hold the state to change anything.
    """
    wanted = in_symbols.truth(subject, pairs.source)
    differs, tables = wanted != in_symbols.truth(subject, pairs.base), []
    for patched in (pairs.window // 2, 3 * pairs.window // 4):
        follows = (_answers_after_patch(subject, pairs, patched - 1).cpu() == wanted) & differs
        counts = {"expected": differs.sum(0).numpy(), "followed": follows.sum(0).numpy()}
        table = pd.DataFrame({"patched": patched, "position": np.arange(pairs.window) + 1, **counts})
        tables.append(table[patched:])
    return pd.concat(tables, ignore_index=True)


def _answers_after_patch(subject: Simulator, pairs: InputPairs, place: int) -> torch.Tensor:
    if not subject.task.scratchpad:
        base, source = (in_symbols.tokens(subject, x) for x in (pairs.base, pairs.source))
        anatomy, positions = subject.anatomy, [subject.offset + place]
        logits = probes.patch(anatomy.model, base, source, anatomy.state_sites, positions=positions)
        return logits[:, subject.offset :].argmax(-1)
    base, source = (subject.task.label(x).tokens.to(subject.device) for x in (pairs.base, pairs.source))
    note = 2 * place + 1
    base[:, note], base[:, note + 2 :: 2] = source[:, note], GENERATE
    return subject.task.complete(subject.model, base)
