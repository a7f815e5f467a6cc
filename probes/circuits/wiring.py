"""Find, in a recorded pass, the terms that add up to the residual stream, and what each one reads."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from probes.circuits.tape import Tape
from probes.hooks.calling import call, evaluating, logits_of
from probes.hooks.feed import Feed
from probes.hooks.limits import explained
from probes.hooks.taps import TAPS, tapped

Stream = Float[Tensor, "batch pos d_model"]
_ADDS, _COPIES = ("add", "iadd", "radd"), ("clone", "contiguous", "dropout", "to", "view", "reshape")


def not_additive(cause: str) -> ValueError:
    return ValueError(
        f"a circuit needs an additive residual stream, as in a pre-norm transformer, and {cause}; "
        "patch_sweep and ablate work on any model"
    )


@dataclass(frozen=True)
class Branch:
    """An MLP or one call of attention, by the numbers of its values on the tape."""

    reads: int
    writes: int
    attention: dict[str, int] | None


class Wiring:
    """One pass of a model over sequences that it can run together, and not as many as they have positions."""

    def __init__(self, model: nn.Module, feed: Feed) -> None:
        self.tape, self.logits, attentions = _recorded(model, feed)
        tape, self.terms = self.tape, dict[int, frozenset[int]]()
        used = tape.behind([self.logits])
        attentions = [each for each in attentions if each[":z"] in used]
        if not attentions or any(-1 in each.values() for each in attentions):
            raise not_additive("this model has no softmax attention that can be read")
        self.grid = tape.values[attentions[0][":z"]].shape[:2]
        self.final = max((n for n in used if len(self._summed(n)) == 2), default=0)
        self.branches: list[Branch] = []
        for term in sorted(self._terms(self.final)):
            inside = tape.behind([term], self.terms.keys() - {term})
            reads = [number for number in inside if number in self.terms and number != term]
            if len(reads) > 1:
                raise not_additive("a part of this model reads it in two places")
            own: list[dict[str, int] | None] = [each for each in attentions if each[":z"] in inside]
            self.branches += [Branch(read, term, each) for read in reads for each in own or [None]]
        if sum(branch.attention is not None for branch in self.branches) != len(attentions):
            raise not_additive("in this model a norm, a gate, a factor or a decoder interrupts it")
        self.time_major = tape.values[self.branches[0].reads].shape[:2] == self.grid[::-1] != self.grid

    def stream(self, number: int) -> Stream:
        return self.batch_first(self.tape.values[number])

    def batch_first(self, x: Tensor) -> Stream:
        return (
            x.reshape(*self.grid[::-1], -1).transpose(0, 1) if self.time_major else x.reshape(*self.grid, -1)
        )

    def embeddings(self) -> dict[str, Stream]:
        """What the first layer reads: the part that depends on the tokens, and any that is added to it."""
        first = self.branches[0].reads
        steps = [self.tape.steps[n] for n in self.tape.behind([first]) if self._summed(n) and n in self.terms]
        codes = [
            x for step in steps if step.name in _ADDS for x in step.arguments[0] if isinstance(x, Tensor)
        ]
        if not codes:
            return {"embed": self.stream(first)}
        code = self.batch_first(sum(codes, torch.zeros_like(self.tape.values[first])))
        return {"embed": self.stream(first) - code, "pos": code}

    def _summed(self, number: int) -> list[int]:
        """The values that this one is a copy or a sum of, constants aside."""
        step, value = self.tape.steps[number], self.tape.values[number]
        plain = step.name in _COPIES or (step.name in _ADDS and not step.arguments[1])
        # Some models lay the stream out with a row for each token.
        layouts = (self.grid, self.grid[::-1], (self.grid.numel(),))
        alike = (x.shape[:-1] in layouts for x in (value, *(self.tape.values[n] for n in step.parents)))
        return step.parents if plain and value.is_floating_point() and all(alike) else []

    def _terms(self, number: int) -> frozenset[int]:
        if number not in self.terms:
            parts = [self._terms(parent) for parent in self._summed(number)]
            self.terms[number] = frozenset().union(*parts) or frozenset([number])
        return self.terms[number]


def _recorded(model: nn.Module, feed: Feed) -> tuple[Tape, int, list[dict[str, int]]]:
    """The tape, and the numbers of the logits and of the sites in each attention; -1 for a constant."""
    tape, latest, attentions = Tape(feed.main), dict[str, int](), []
    if feed.keywords:
        # The tape follows one tensor, and the keyword that holds the tokens is a copy.
        main = "input_ids" if "input_ids" in feed.keywords else next(iter(feed.keywords))
        feed = replace(feed, keywords={**feed.keywords, main: feed.main})

    def note(where: str, activation: Tensor) -> None:
        latest[where] = tape.numbers.get(id(activation), -1)
        if where == ":z":
            attentions.append(dict(latest))

    with ExitStack() as stack, evaluating(model), explained(model, feed):
        for where in TAPS:
            stack.enter_context(tapped(model, where, partial(note, where)))
        # A hooked model may take a fused route past what nobody listens to.
        for name, module in model.named_modules():
            if name.endswith(("hook_pattern", "hook_post")):
                stack.enter_context(module.register_forward_hook(lambda *_: None))
        with tape:
            logits = logits_of(call(model, feed))
    return tape, tape.numbers.get(id(logits), 0), attentions
