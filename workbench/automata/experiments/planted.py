"""Models whose mechanism is known because it was put there, for testing a diagnosis."""

from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from workbench.automata.algebra.quotients import quotient
from workbench.automata.automaton import Automaton, from_table
from workbench.automata.constructions import construct
from workbench.automata.diagnosis.tracking import Classes
from workbench.models.config import TransformerConfig
from workbench.models.transformer import HookedTransformer

# The axes of each weight, by the last part of its name.
_AXES = {
    "W_E": "vm", "W_pos": "pm", "W_U": "mc", "b_U": "c",
    "W_Q": "hmd", "W_K": "hmd", "W_V": "hmd", "b_Q": "hd", "b_K": "hd", "b_V": "hd", "W_O": "hdm", "b_O": "m",
    "W_in": "mu", "b_in": "u", "W_out": "um", "b_out": "m",
}  # fmt: skip


def axes_of(name: str) -> str:
    return _AXES[name.rpartition(".")[2]]


def _in_float64(cfg: TransformerConfig) -> TransformerConfig:
    return cfg.replace(dtype="float64", device="cpu" if cfg.device.startswith("mps") else cfg.device)


def rotated(model: HookedTransformer, seed: int) -> HookedTransformer:
    """A construction in a random basis of its residual stream: the same function, with no telltale axes.

    It is in float64, since a rotation mixes a construction's large and small numbers.
    """
    size = model.cfg.d_model
    noise = torch.randn(size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    turn, weights = torch.linalg.qr(noise).Q, {}
    for name, weight in model.state_dict().items():
        weight, axis = weight.cpu().double(), axes_of(name).find("m")
        weights[name] = weight if axis < 0 else (weight.movedim(axis, -1) @ turn).movedim(-1, axis)
    return _in_float64(model.cfg).build(weights=weights).eval()


def on_quotient(automaton: Automaton, classes: Classes, method: str, length: int) -> HookedTransformer:
    """Exact on a quotient and blind within its classes: it answers with each class's first state."""
    model = construct(quotient(automaton, classes), method, length, "cpu")
    weights, firsts = model.state_dict(), np.unique(classes, return_index=True)[1]
    for name in ("unembed.W_U", "unembed.b_U"):
        weights[name] = weights[name][..., classes]
    weights["unembed.b_U"][firsts] += 0.5
    return model.cfg.replace(d_vocab_out=automaton.n_states).build(weights=weights).eval()


def side_by_side(first: HookedTransformer, second: HookedTransformer) -> HookedTransformer:
    """Two constructions in one stream, for the product of their automata. Each reads its half of a token."""
    a, b = first.cfg, second.cfg
    sizes = {name: getattr(a, name) + getattr(b, name) for name in ("d_model", "n_heads", "d_mlp")}
    sizes |= {name: max(getattr(a, name), getattr(b, name)) for name in ("n_layers", "d_head")}
    sizes |= {name: getattr(a, name) * getattr(b, name) for name in ("d_vocab", "d_vocab_out")}
    cfg = _in_float64(a.replace(**sizes))
    shapes = cfg.replace(device="meta").build().state_dict()
    weights = {name: torch.zeros(weight.shape, dtype=torch.float64) for name, weight in shapes.items()}
    tokens = np.divmod(np.arange(cfg.d_vocab), b.d_vocab)
    classes = np.divmod(np.arange(cfg.d_vocab_out), b.d_vocab_out)
    for side, model in enumerate((first, second)):
        starts = {"m": side * a.d_model, "h": side * a.n_heads, "u": side * a.d_mlp}
        for name, weight in model.state_dict().items():
            part: Tensor = weight.cpu()
            part = part[tokens[side]] if "v" in axes_of(name) else part
            part = part[..., classes[side]] if "c" in axes_of(name) else part
            corner = (starts.get(axis, 0) for axis in axes_of(name))
            weights[name][tuple(slice(s, s + n) for s, n in zip(corner, part.shape, strict=True))] += part
    return cfg.build(weights=weights).eval()


def random_automaton(seed: int) -> Automaton:
    """Three or four states and two or three symbols, redrawn until early symbols can matter for ever.

    Where the last few symbols fix the state, all algorithms come to the same thing.
    """
    random = np.random.default_rng(seed)
    n_states, n_symbols = random.integers(3, 5), random.integers(2, 4)
    while True:
        table = random.integers(n_states, size=(n_states, n_symbols))
        states = {0}
        for _ in range(n_states**2):
            states = set(table[list(states)].ravel().tolist())
        pairs = set(combinations(states, 2))
        for _ in range(n_states**2):
            pairs = {(a, b) for p, q in pairs for a, b in zip(table[p], table[q], strict=True) if a != b}
        if pairs:
            return from_table(table, name=f"random {seed}")
