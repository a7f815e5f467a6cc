"""How much of the state a model tracks: all of it, a quotient, or nothing."""

import textwrap
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from probes.hooks.running import default_batch_size
from workbench.automata.algebra.quotients import abelian_classes, congruence
from workbench.automata.automaton import Automaton
from workbench.automata.diagnosis import in_symbols
from workbench.automata.diagnosis.in_symbols import Simulator
from workbench.automata.sampling import Sequences
from workbench.diagnosis.guessing import Grid, best_guesses

Classes = Int[np.ndarray, " state"]

LEARNED_SKILL = 0.9
_SEEN_ENOUGH, _CANDIDATES = 20, 8


@dataclass(frozen=True, eq=False)
class SampledAnswers:
    """A model's answers on sequences of the task's own distribution."""

    symbols: Sequences
    truth: Grid
    answers: Grid
    margins: Float[np.ndarray, "batch pos"]

    @classmethod
    def of(cls, subject: Simulator) -> "SampledAnswers":
        symbols = in_symbols.draw(
            subject, in_symbols.rows(subject, 0.3, subject.task.length, least=64, most=8192), stream=1
        )
        answers, margins = _answers_and_margins(subject, symbols)
        # A model may have spare classes, which are all wrong in the same way.
        answers = answers.clamp(max=subject.task.n_classes)
        return cls(symbols, in_symbols.truth(subject, symbols).numpy(), answers.numpy(), margins.numpy())

    def merged(self, classes: Classes) -> tuple[Grid, Grid]:
        """The truth and the answers, up to these classes."""
        return classes[self.truth], np.append(classes, -1)[self.answers]

    def accuracy(self, classes: Classes) -> float:
        return float(np.equal(*self.merged(classes)).mean())

    def guesses(self, classes: Classes) -> Grid:
        """What a model without memory would say: the commonest class at this position, or after this symbol.

        Each half of the sequences is guessed from the other half.
        """
        truth, symbols = classes[self.truth], self.symbols.numpy()
        places = np.broadcast_to(np.arange(truth.shape[1]), truth.shape)
        keys = [places, symbols, places * (symbols.max() + 1) + symbols]
        return best_guesses(truth, keys)

    def skill(self, classes: Classes) -> float:
        """1 less the model's errors over those of guessing. NaN where guessing hardly errs at all."""
        truth, answers = self.merged(classes)
        missed = (self.guesses(classes) != truth).sum()
        return float(1 - (answers != truth).sum() / missed) if missed >= _SEEN_ENOUGH else np.nan

    def tracks(self, classes: Classes) -> bool:
        """Whether the skill is high, and no class is so rare that it could be ignored unnoticed."""
        truth, answers = self.merged(classes)
        seen, right = np.bincount(truth.ravel()), np.bincount(truth.ravel(), (truth == answers).ravel())
        return self.skill(classes) >= LEARNED_SKILL and bool((2 * right >= seen)[seen >= _SEEN_ENOUGH].all())


def _answers_and_margins(subject: Simulator, symbols: Sequences) -> tuple[Sequences, Tensor]:
    """A margin is the right answer's lead in logits. Of decoded answers, it only says right or wrong."""
    truth = in_symbols.truth(subject, symbols)
    if not subject.task._answers_by_logits:
        chosen = in_symbols.answers(subject, symbols)
        return chosen, (chosen == truth) * 2.0 - 1
    rows, parts = default_batch_size(subject.model, symbols.shape[1]), []
    for some, right in zip(symbols.split(rows), truth[..., None].split(rows), strict=True):
        logits = subject.logits(subject.task.label(some))
        lead = logits.gather(-1, right)[..., 0] - logits.scatter(-1, right, -torch.inf).amax(-1)
        parts.append((logits.argmax(-1), lead.float()))
    chosen, margins = map(torch.cat, zip(*parts, strict=True))
    return chosen, margins.where((margins > 0) == (chosen == truth), (chosen == truth) * 1e-6)


def find_quotient(record: SampledAnswers, automaton: Automaton) -> Classes | None:
    """The finest proper quotient that the model tracks, grown from the states that it confuses most."""
    moves, classes = automaton.moves, np.arange(automaton.n_states)
    exact_errors, suggested = 1 - record.accuracy(classes), [abelian_classes(automaton)]
    tracked: list[Classes] = []
    while True:
        joined = [congruence(moves, pair[:1], pair[1:], classes) for pair in _confusions(record, classes)]
        options = [c for c in {c.tobytes(): c for c in joined}.values() if c.max() > 0]
        passing = [
            c
            for c in options + suggested
            if 0 < c.max() < len(c) - 1 and 1 - record.accuracy(c) <= exact_errors / 4 and record.tracks(c)
        ]
        tracked, suggested = tracked + passing, []
        # Once a step reaches a tracked quotient, further steps could only find coarser ones.
        if not options or any(c is option for c in passing for option in options):
            return max(tracked, key=np.max, default=None)
        classes = max(options, key=lambda c: np.nan_to_num(record.skill(c), nan=-np.inf))


def _confusions(record: SampledAnswers, classes: Classes) -> Int[np.ndarray, "pair 2"]:
    size = len(classes)
    wrong = np.not_equal(*record.merged(classes)) & (record.answers < size)
    cells, counts = np.unique(record.truth[wrong] * size + record.answers[wrong], return_counts=True)
    return np.stack(np.divmod(cells[counts.argsort()[::-1][:_CANDIDATES]], size), 1)


def accuracy_by_position(record: SampledAnswers, views: dict[str, Classes]) -> pd.DataFrame:
    """For each view of the state, the model's accuracy and that of guessing, at positions counted from 1."""
    parts = []
    for name, classes in views.items():
        truth, answers = record.merged(classes)
        scores = {"accuracy": (answers == truth).mean(0), "guess": (record.guesses(classes) == truth).mean(0)}
        parts.append(pd.DataFrame({"view": name, "position": np.arange(truth.shape[1]) + 1, **scores}))
    return pd.concat(parts, ignore_index=True)


def name_quotient(automaton: Automaton, classes: Classes) -> str:
    abelian = np.array_equal(classes, abelian_classes(automaton))
    return f"the {classes.max() + 1}-state {'abelian ' * abelian}quotient"


def spell_classes(automaton: Automaton, classes: Classes) -> str:
    """A quotient in the automaton's own state names, such as `{a} {b, c}`."""
    members = pd.Series(automaton.states).groupby(classes, sort=False).agg(", ".join)
    return textwrap.shorten(" ".join(f"{{{names}}}" for names in members), 160, placeholder=" …")
