"""The measurements behind the chapter, each as a tidy table. Single sequences are decoded on the CPU."""

import hashlib
import math
import random
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice, product, zip_longest

import pandas as pd
import torch

import probes
from workbench.devices import Device
from workbench.models.generate import generate
from workbench.models.transformer import HookedTransformer
from workbench.turing.catalogue import CATALOGUE
from workbench.turing.direct import Direct
from workbench.turing.encoding import Reader
from workbench.turing.formats import bbchallenge
from workbench.turing.machine import TuringMachine
from workbench.turing.running import decode, run
from workbench.turing.tracing import Trace, trace
from workbench.turing.weights import (
    construct,
    construct_universal,
    count_parameters,
    largest_exact_window,
    stored_in,
)

SITES = {
    "blocks.0.hook_resid_pre": "in the embedding",
    "blocks.0.hook_resid_mid": "after attention",
    "blocks.0.hook_resid_post": "after the MLP",
}
REMAINDER = bbchallenge.parse("0RA1RB_0RC1RD_0RE1RA_0RB1RC_0RD1RE", "remainder")
"""Its state is the binary number so far, modulo 5. It reads no cell twice, so no token foretells a symbol."""


def random_machine(seed: int) -> TuringMachine:
    """Up to five states and four symbols, with stay moves, missing rules and an input of its own."""
    draw = random.Random(seed)
    states, symbols = "ABCDE"[: draw.randint(1, 5)], "_abc"[: draw.randint(2, 4)]
    rules = {
        key: (draw.choice(symbols), draw.choice("LLRRS"), draw.choice(states))
        for key in product(states, symbols)
        if draw.random() < 0.92
    }
    return TuringMachine(
        rules, "A", "_", f"random {seed}", "".join(draw.choices(symbols, k=draw.randint(0, 6)))
    )


def wrong_steps(traced: Trace, tape: str | None = None) -> int:
    """How many configurations differ from the plain simulator's. Halting too soon counts as one."""
    length = len(traced.configurations) + (traced.status == "halted")
    expected = islice(traced.encoding.machine.configurations(tape), length)
    return sum(ours != theirs for ours, theirs in zip_longest(traced.configurations, expected))


def agreement(machines: Iterable[TuringMachine], max_steps: int) -> pd.DataFrame:
    """Each stage against the one before: steps against the simulator's, and tokens against the queue's."""
    rows = []
    for machine in machines:
        queue = trace(machine, max_steps=max_steps, stage="queue")
        model = trace(machine, max_steps=max_steps, device="cpu")
        wrong = sum(a != b for a, b in zip_longest(queue.tokens.tolist(), model.tokens.tolist()))
        rows.append(
            (machine.name, len(queue.configurations) - 1, wrong_steps(queue), len(queue.table), wrong)
        )
    return pd.DataFrame(rows, columns=["machine", "steps", "wrong_steps", "tokens", "wrong_tokens"])


def digest(model: HookedTransformer) -> str:
    """The start of the SHA-256 of the weights' bytes."""
    content = b"".join(weight.cpu().numpy().tobytes() for weight in model.state_dict().values())
    return hashlib.sha256(content).hexdigest()[:12]


def size_by_input(windows: Sequence[int]) -> pd.DataFrame:
    """Increment numbers that fill each window, on a model built for that window and stored in bytes."""
    rows, machine = [], CATALOGUE["increment"]
    for window in windows:
        model = stored_in(construct(machine, window, device="cpu"), torch.int8)
        tape = "1" + "01" * (window // 2 - 1)
        outcome = run(machine, tape, space=window, model=model)
        right, size = outcome.tape == f"{int(tape, 2) + 1:b}", outcome.parameters
        window_bits = window * math.ceil(math.log2(model.cfg.d_vocab))
        rows.append((len(tape), window, size, 8 * size, window_bits, digest(model), right))
    columns = ["input_length", "window", "parameters", "weight_bits", "window_bits", "digest", "right"]
    return pd.DataFrame(rows, columns=columns)


def tokens_by_space(machines: Iterable[TuringMachine], spaces: Sequence[int]) -> pd.DataFrame:
    rows = []
    for machine in machines:
        model = construct(machine, device="cpu")
        for space in spaces:
            outcome = run(machine, space=space, model=model)
            rows.append((machine.name, space, outcome.steps, outcome.tokens, outcome.tokens / outcome.steps))
    return pd.DataFrame(rows, columns=["machine", "space", "steps", "tokens", "tokens_per_step"])


def window_by_score(scores: Sequence[int]) -> pd.DataFrame:
    """For scores too soft, the widest window at which bb2's tokens are still the queue machine's."""
    rows, encoding = [], Direct(CATALOGUE["bb2"])
    for score in scores:
        model = construct(encoding.machine, oldest_score=score, device="cpu")
        windows = range(4, 4 * round(math.exp(score)))
        first_wrong = bisect_left(windows, True, key=partial(_strays, encoding, model))
        rows.append((score, windows.start + first_wrong - 1, largest_exact_window(model)))
    return pd.DataFrame(rows, columns=["score", "measured", "guaranteed"])


def guarantee_by_score(scores: Sequence[int]) -> pd.DataFrame:
    """Whether bb2's tokens are the queue machine's at the widest window that each score guarantees."""
    rows, encoding = [], Direct(CATALOGUE["bb2"])
    for score in scores:
        model = construct(encoding.machine, oldest_score=score, device="cpu")
        window = largest_exact_window(model)
        rows.append((score, window, not _strays(encoding, model, window)))
    return pd.DataFrame(rows, columns=["score", "window", "exact"])


def _strays(encoding: Direct, model: HookedTransformer, space: int) -> bool:
    reader = Reader(encoding, "", space)
    expected = reader.follow(encoding.queue.run(reader.prompt), max_steps=100)
    return any(a != b for a, b in zip(expected, decode(encoding.queue, model, reader.prompt), strict=False))


def universality(machines: Iterable[TuringMachine]) -> pd.DataFrame:
    """Different machines on one model."""
    rows, model = [], construct_universal(device="cpu")
    for machine in machines:
        traced = trace(machine, universal=True, model=model)
        last, steps = traced.configurations[-1], len(traced.configurations) - 1
        result = (traced.status, steps, last.cells.strip(machine.blank), wrong_steps(traced))
        rows.append((machine.name, *result, traced.window, len(traced.table), count_parameters(model)))
    columns = ["machine", "status", "steps", "tape", "wrong_steps", "window", "tokens", "parameters"]
    return pd.DataFrame(rows, columns=columns)


def probe_steps(
    machine: TuringMachine = REMAINDER, runs: int = 400, length: int = 24, device: Device = "auto"
) -> probes.ProbeTable:
    """Probe the positions at which a step is computed, over `length` tokens on random tapes that long.

    The labels come from the plain simulator, and not from the tokens.
    """
    draw, encoding, model = random.Random(0), Direct(machine), construct(machine, length, device=device)
    tapes = ["".join(draw.choices(machine.symbols, k=length)) for _ in range(runs)]
    readers = [Reader(encoding, tape, length) for tape in tapes]
    prompts = model.to_tokens([[encoding.queue.numbers[token] for token in r.prompt] for r in readers])
    new = generate(model, prompts, length)

    labels = torch.full((3, runs, 2 * length), -100)
    for row, (tape, reader, numbers) in enumerate(zip(tapes, readers, new.tolist(), strict=True)):
        truth, done = list(islice(machine.configurations(tape), length + 1)), 0
        for _ in reader.follow((encoding.queue.vocabulary[number] for number in numbers), length):
            if reader.steps > done:
                now, then, done = truth[done], truth[done + 1], reader.steps
                symbol, states = machine.symbols.index(now.scanned(machine.blank)), machine.states
                # A token is computed at the position before its own.
                values = [states.index(now.state), symbol, states.index(then.state)]
                labels[:, row, length + reader.tokens - 2] = torch.tensor(values)
    tokens = torch.cat([prompts, new], 1)
    acts, untrained = (
        probes.capture(m, tokens, list(SITES), store=False) for m in (model, probes.untrained_copy(model, 0))
    )
    named = dict(zip(("state", "scanned symbol", "next state"), labels, strict=True))
    return probes.probe_all(acts, named, untrained=untrained)
