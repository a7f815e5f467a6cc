"""Post machines: a finite control that pops one cell from a queue and pushes one, at every step."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

Token = tuple[Any, ...]
"""The pushed cell's fields, then the control's."""


@dataclass(frozen=True)
class QueueRule:
    """When each named input has one of the listed values, set these fields of the next token."""

    when: Mapping[str, Collection[Any]]
    then: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class QueueMachine:
    """A step sees the control's fields, and the popped cell's as `popped_NAME`. Exactly one rule applies.

    A field that the rule does not set is copied: a cell's from the popped cell, and the control's from
    the last control, unless `copies` names another input.
    """

    cell: Mapping[str, Sequence[Any]]
    """The fields of a cell, with the values that each can take."""
    control: Mapping[str, Sequence[Any]]
    rules: Sequence[QueueRule]
    prompt_tokens: Sequence[Token]
    """Every token that a prompt may contain."""
    copies: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def fields(self) -> dict[str, Sequence[Any]]:
        return {**self.cell, **self.control}

    @cached_property
    def inputs(self) -> dict[str, Sequence[Any]]:
        return {f"popped_{name}": values for name, values in self.cell.items()} | dict(self.control)

    @cached_property
    def sources(self) -> dict[str, str]:
        """The input from which each field is copied."""
        return dict(zip(self.fields, self.inputs, strict=True)) | dict(self.copies)

    @cached_property
    def vocabulary(self) -> list[Token]:
        """Every token that a prompt may contain or a rule may give."""
        tokens = dict.fromkeys(self.prompt_tokens)
        for rule in self.rules:
            options = [
                [rule.then[name]] if name in rule.then else rule.when.get(source, self.inputs[source])
                for name, source in self.sources.items()
            ]
            tokens.update(dict.fromkeys(product(*options)))
        return list(tokens)

    @cached_property
    def numbers(self) -> dict[Token, int]:
        return {token: number for number, token in enumerate(self.vocabulary)}

    def run(self, prompt: Sequence[Token]) -> Iterator[Token]:
        """The tokens after a prompt, which gives the first queue and, in its last token, the control."""
        width = len(self.cell)
        queue, control = deque(token[:width] for token in prompt), prompt[-1][width:]
        known = self._known_steps
        while True:
            seen = queue.popleft() + control
            token = known[seen] if seen in known else known.setdefault(seen, self._step(seen))
            queue.append(token[:width])
            control = token[width:]
            yield token

    @cached_property
    def _known_steps(self) -> dict[Token, Token]:
        return {}

    def _step(self, values: Token) -> Token:
        seen = dict(zip(self.inputs, values, strict=True))
        rules = [r for r in self.rules if all(seen[name] in allowed for name, allowed in r.when.items())]
        if len(rules) != 1:
            raise ValueError(f"{len(rules)} rules apply to {seen}")
        return tuple(rules[0].then.get(name, seen[source]) for name, source in self.sources.items())
