"""A decompiled transformer. It needs NumPy, and `tables.npz` in the same folder.

`run(tokens)` takes token numbers or names, and gives the class at each position, or for each prompt.
A variable is a matrix with one row for each position. A select is a matrix of [query, key] weights.
"""

import math
from typing import Any

import numpy as np


def numbered(sequence: Any, vocab: list[str], prefix: int, longest: float) -> np.ndarray:
    """The token numbers, after those that the model reads first."""
    words = sequence.split() if isinstance(sequence, str) else list(sequence)
    for word in words:
        if word not in (vocab if isinstance(word, str) else range(len(vocab))):
            raise ValueError(f"{word!r} is not one of the program's {len(vocab)} tokens")
    if not 0 < len(words) <= longest - prefix:
        raise ValueError(f"the program reads from 1 to {longest - prefix} tokens, not {len(words)}")
    numbers = [vocab.index(word) if isinstance(word, str) else int(word) for word in words]
    return np.array([*range(len(vocab), len(vocab) + prefix), *numbers])


def project(x: np.ndarray, table: np.ndarray) -> np.ndarray:
    return x @ table[: x.shape[1]]


def select(keys: np.ndarray, queries: np.ndarray, table: np.ndarray) -> np.ndarray:
    return project(queries, project(keys, table).T)


def rotary_select(keys: np.ndarray, queries: np.ndarray, table: np.ndarray) -> np.ndarray:
    def turned(x: np.ndarray) -> np.ndarray:
        angles = np.outer(np.arange(n), 10_000.0 ** -(np.arange(0, x.shape[1], 2) / x.shape[1]))
        return (x[:, ::2] + 1j * x[:, 1::2]) * np.exp(1j * angles)

    n = len(keys)
    return (turned(queries @ table.T) @ turned(keys).conj().T).real


def attend(scores: Any, in_sight: np.ndarray, hard: bool = False) -> np.ndarray:
    """A softmax over the keys in sight. A hard select is even over those that it holds on, if any."""
    if hard:
        chosen = in_sight & (scores > 0.5)
        return chosen / np.maximum(1, chosen.sum(1, keepdims=True))
    scores = np.where(in_sight, scores, -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def rms(x: np.ndarray, floor: np.ndarray) -> np.ndarray:
    return np.sqrt((x**2).mean(1, keepdims=True) + floor)


def threshold(x: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return (bounds[0] <= x) & (x < bounds[1])


def lookup(shares: np.ndarray, table: np.ndarray) -> np.ndarray:
    """A share of the tokens so far, times their number, is a count."""
    places = np.arange(len(shares))
    return table[places, np.rint(shares[:, 0] * (places + 1)).astype(int)].astype(int)


def relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


def gelu(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def gelu_new(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
