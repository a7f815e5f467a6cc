"""Running a machine on its transformer, in the memory of one window."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice, repeat
from typing import Any

import torch
from tqdm.auto import tqdm

from workbench.devices import VARIABLE, Device
from workbench.errors import InputError
from workbench.models.generate import stream
from workbench.models.transformer import HookedTransformer
from workbench.turing.direct import Direct
from workbench.turing.encoding import (
    MAX_STEPS,
    MAX_TOKENS,
    MAX_WINDOW,
    Encoding,
    Reader,
    Status,
    check_limits,
)
from workbench.turing.machine import TuringMachine
from workbench.turing.post import QueueMachine, Token
from workbench.turing.universal import Universal
from workbench.turing.weights import count_parameters, transformer

_FIRST_SPACE = 8
_TOKENS_PER_WAIT = 128


@dataclass(frozen=True)
class Outcome:
    """How a run ended, as read from its tokens. The fields from `state` on are None unless it halted."""

    machine: str
    status: Status
    steps: int
    """The machine's steps, the halting move among them."""
    tokens: int
    """Tokens generated, not counting the prompt or the windows that proved too small."""
    space: int
    """Cells of tape that were allowed."""
    window: int
    parameters: int
    state: str | None = None
    accepted: bool | None = None
    """Whether the state is a final one, if the machine has any."""
    tape: str | None = None
    """From the first non-blank cell to the last."""
    marks: int | None = None
    """The number of non-blank cells."""
    head: int | None = None
    """The head's position, counted from the input's first cell."""
    space_used: int | None = None

    @property
    def halted(self) -> bool:
        return self.status == "halted"

    def to_json(self) -> dict[str, Any]:
        return {"halted": self.halted, **asdict(self)}

    def __str__(self) -> str:
        cost = f"{self.tokens:,} tokens, window {self.window:,}, {self.parameters:,} parameters"
        if not self.halted:
            return f"{self.machine} ran {self.status} after {self.steps:,} steps, with no result\n{cost}"
        verdict = {None: "", True: " (accepted)", False: " (rejected)"}[self.accepted]
        ending = f"{self.machine} halted in state {self.state}{verdict} after {self.steps:,} steps"
        return f"{ending}\ntape: {self.tape or '(blank)'}\nmarks: {self.marks:,}\n{cost}"


def run(
    machine: TuringMachine,
    tape: str | None = None,
    *,
    space: int | None = None,
    universal: bool = False,
    model: HookedTransformer | None = None,
    max_steps: int = MAX_STEPS,
    max_tokens: int = MAX_TOKENS,
    device: Device = "auto",
    progress: bool = False,
) -> Outcome:
    """Decode greedily until the machine halts or runs out of space, steps or tokens.

    Without `space`, the run starts again with twice as much whenever the transformer says that it is full;
    `max_tokens` covers all attempts. With `universal`, the machine is in the prompt and not in the weights.
    `model` replaces a fresh construction, such as one that you have quantised or hooked.
    Here "auto" is the CPU, unless `WORKBENCH_DEVICE` names a device.
    """
    tape, encoding = machine.checked(tape), encoding_for(machine, universal)
    check_limits(max_steps, max_tokens)
    largest = MAX_WINDOW - encoding.overhead if space is None else space
    if space is None:
        space = max(min(max(_FIRST_SPACE, len(tape) + 2), largest), len(tape), 2)
    encoding.check_space(tape, space)
    model = model_for(encoding.queue, model, device)
    while True:
        reader = Reader(encoding, tape, space)
        tokens = islice(decode(encoding.queue, model, reader.prompt), max_tokens)
        _read_to_the_end(reader, reader.follow(tokens, max_steps), progress)
        max_tokens -= reader.tokens
        if reader.status != "out of space" or space >= largest:
            return _outcome(reader, space, count_parameters(model))
        space = min(2 * space, largest)


def encoding_for(machine: TuringMachine, universal: bool) -> Encoding:
    return Universal(machine) if universal else Direct(machine)


def model_for(queue: QueueMachine, given: HookedTransformer | None, device: Device) -> HookedTransformer:
    if given is None:
        # One sequence is a chain of tiny operations, which a GPU is slower to launch than a CPU is to do.
        is_open = device == "auto" and os.environ.get(VARIABLE, "").strip() in ("", "auto")
        return transformer(queue, 2, "cpu" if is_open else device)
    if given.cfg.d_vocab != len(queue.vocabulary) or given.cfg.positions != "window":
        raise InputError(
            "the model was not constructed for this machine; a universal one needs universal=True"
        )
    return given


def decode(queue: QueueMachine, model: HookedTransformer, prompt: Sequence[Token]) -> Iterator[Token]:
    """The transformer's counterpart of `QueueMachine.run`."""
    numbers = stream(model, [queue.numbers[token] for token in prompt], window=len(prompt))
    if model.W_E.is_cpu:
        return (queue.vocabulary[int(number)] for number in numbers)
    blocks = (torch.cat(list(islice(numbers, _TOKENS_PER_WAIT))).tolist() for _ in repeat(None))
    return (queue.vocabulary[number] for block in blocks for number in block)


def _outcome(reader: Reader, space: int, parameters: int) -> Outcome:
    machine = reader.encoding.machine
    ending = Outcome(
        machine.name, reader.status, reader.steps, reader.tokens, space, len(reader.prompt), parameters
    )
    if not ending.halted:
        return ending
    last = reader.configuration()
    return replace(
        ending,
        state=last.state,
        accepted=last.state in machine.accepting if machine.accepting else None,
        tape=last.cells.strip(machine.blank),
        marks=len(last.cells) - last.cells.count(machine.blank),
        head=last.head,
        space_used=len(last.cells),
    )


def _read_to_the_end(reader: Reader, tokens: Iterator[Token], progress: bool) -> None:
    # In a log file every refresh is a new piece of text, so they come seldom there.
    interval = 0.1 if sys.stderr.isatty() else 2
    with tqdm(
        desc=f"window {len(reader.prompt):,}", unit=" tokens", mininterval=interval, disable=not progress
    ) as bar:
        while count := sum(1 for _ in islice(tokens, 256)):
            bar.set_postfix_str(f"step {reader.steps:,}", refresh=False)
            bar.update(count)
        bar.set_postfix_str(f"step {reader.steps:,}, {reader.status}", refresh=False)
