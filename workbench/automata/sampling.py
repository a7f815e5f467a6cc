"""Draw symbols and follow an automaton through them, on any device and in few kernel launches."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from workbench.automata.automaton import Automaton

Sequences = Int[Tensor, "batch pos"]
_WORD_TABLE_ENTRIES, _LONGEST_WORD = 2**18, 12


def symbol_odds(automaton: Automaton, probabilities: tuple[float, ...]) -> Float[np.ndarray, "state symbol"]:
    """The probability of each symbol in each state. Rows differ only where some moves are illegal."""
    legal = automaton.legal
    odds = legal * np.array(probabilities)
    odds = np.where(odds.any(1, keepdims=True), odds, legal)
    return odds / odds.sum(1, keepdims=True)


def draw_runs(
    automaton: Automaton, probabilities: tuple[float, ...], n: int, length: int, generator: torch.Generator
) -> tuple[Sequences, Sequences]:
    """Random symbols, and the state after each."""
    device = generator.device
    chance = torch.rand(n, length, generator=generator, device=device)
    thresholds = _thresholds(automaton, probabilities, device)
    if not automaton.legal_only:
        symbols = torch.bucketize(chance, thresholds[0], right=True)
        return symbols, walk(automaton, symbols)
    moves, state = _word_table(automaton, device)[0], torch.full((n,), automaton.start, device=device)
    columns = []
    for column in chance.unsqueeze(-1).unbind(1):
        symbol = (column >= thresholds[state]).sum(1)
        state = moves[state, symbol]
        columns += [symbol, state]
    drawn = torch.stack(columns, 1)
    return drawn[:, ::2], drawn[:, 1::2]


def walk(automaton: Automaton, symbols: Sequences) -> Sequences:
    """The state after each symbol. One look-up takes a whole word of symbols."""
    _, words, place_values = _word_table(automaton, symbols.device)
    size, length = len(place_values), symbols.shape[1]
    codes = (F.pad(symbols, (0, -length % size)).unflatten(1, (-1, size)) * place_values).sum(-1)
    runs = [torch.full((len(symbols), 1), automaton.start, device=symbols.device)]
    for code in codes.unbind(1):
        runs.append(words[runs[-1][:, -1], code])
    return torch.cat(runs[1:], 1)[:, :length]


@lru_cache(maxsize=64)
def _thresholds(
    automaton: Automaton, probabilities: tuple[float, ...], device: torch.device
) -> Float[Tensor, "state symbol"]:
    totals = symbol_odds(automaton, probabilities).cumsum(1)
    # Each row ends at exactly 1, so that rounding never picks a symbol of probability 0.
    return torch.tensor(totals / totals[:, -1:], dtype=torch.float32, device=device)


@lru_cache(maxsize=64)
def _word_table(automaton: Automaton, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The moves; the states along every word from every state; and the weights that number a word."""
    moves, base = automaton.moves, automaton.n_symbols
    words = moves[..., None]
    while (size := words.shape[-1]) < _LONGEST_WORD and words.size * base * 2 <= _WORD_TABLE_ENTRIES:
        last = moves[words[..., -1]].reshape(len(moves), -1, 1)
        words = np.concatenate([words.repeat(base, axis=1), last], -1)
    place_values = base ** torch.arange(size - 1, -1, -1)
    return torch.tensor(moves, device=device), torch.tensor(words, device=device), place_values.to(device)
