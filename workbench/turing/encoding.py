"""How a Turing machine is laid out in a queue, and how its run is read back from the tokens."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Literal

from workbench.errors import InputError
from workbench.turing.machine import MOVES, Configuration, TuringMachine
from workbench.turing.post import QueueMachine, Token

MAX_WINDOW = 16_384
MAX_STEPS, MAX_TOKENS = 5_000, 1_000_000
FREE = ""
"""A cell that has never been used. It reads as the blank."""

Status = Literal["halted", "out of space", "out of steps", "out of tokens"]


def check_limits(max_steps: int, max_tokens: int) -> None:
    for what, limit in (("steps", max_steps), ("tokens", max_tokens)):
        if not isinstance(limit, Integral) or not 1 <= limit <= 10**18:
            raise InputError(f"the limit on {what} must be an integer from 1 to 10^18, not {limit!r}")


class Encoding(ABC):
    """The tape is a ring of space + 1 cells. One must stay free, or its two ends would meet."""

    machine: TuringMachine
    queue: QueueMachine
    overhead = 0
    """By how many tokens the window is longer than the space."""

    @abstractmethod
    def prompt(self, tape: str, space: int) -> list[Token]:
        """One window of tokens."""

    @abstractmethod
    def event(self, previous: Token, token: Token) -> str | None:
        """The move ("L", "R" or "S") if this token completes a step, "halt", "full", or else None."""

    @abstractmethod
    def view(self, window: Sequence[Token]) -> tuple[str, list[str]]:
        """At an event: the state, and the ring from the cell that was last read."""

    @abstractmethod
    def carried(self, token: Token) -> str:
        """What a diagram shows for a token: the symbol that it has just read or written, or a word."""

    @abstractmethod
    def turn(self, space: int) -> int:
        """The number of tokens after which the same cell comes round again."""

    def check_space(self, tape: str, space: int) -> None:
        if not isinstance(space, Integral) or space < 2:
            raise InputError(f"the space must be an integer, at least 2 cells, not {space!r}")
        if space + self.overhead > MAX_WINDOW:
            raise InputError(
                f"the window would be {space + self.overhead:,} tokens; the limit is {MAX_WINDOW:,}"
            )
        if len(tape) > space:
            raise InputError(f"out of space: the input has {len(tape):,} cells, and the space is {space:,}")


class Reader:
    """Follows a run in its tokens, keeping one window of them. It never consults the machine's rules."""

    def __init__(self, encoding: Encoding, tape: str, space: int) -> None:
        encoding.check_space(tape, space)
        self.encoding, self.prompt = encoding, encoding.prompt(tape, space)
        self.status: Status = "out of tokens"
        self.steps = self.tokens = 0
        self._window = deque(self.prompt, maxlen=len(self.prompt))
        self._head = self._last_read = self._left = 0
        self._right = len(tape)

    def follow(self, tokens: Iterable[Token], max_steps: int) -> Iterator[Token]:
        """Pass the tokens on until the run ends. `status` then says why."""
        for token in tokens:
            event = self.encoding.event(self._window[-1], token)
            if event in MOVES and self.steps == max_steps:
                self.status = "out of steps"
                return
            self._window.append(token)
            self.tokens += 1
            if event is not None:
                self._last_read = self._head
                if event not in MOVES:
                    self.status = "halted" if event == "halt" else "out of space"
                    yield token
                    return
                self.steps += 1
                self._left, self._right = min(self._left, self._head), max(self._right, self._head + 1)
                self._head += MOVES[event]
            yield token

    def configuration(self) -> Configuration:
        """Valid just after a step's token, and after the halt's."""
        state, ring = self.encoding.view(self._window)
        used = range(self._left - self._last_read, self._right - self._last_read)
        return Configuration(state, self._head, self._left, "".join(ring[cell % len(ring)] for cell in used))
