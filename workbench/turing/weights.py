"""A queue machine as a transformer with one layer and one head. The window is the queue."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from workbench.devices import Device
from workbench.errors import InputError
from workbench.models.affine import Affine, concat
from workbench.models.builder import Builder
from workbench.models.transformer import HookedTransformer
from workbench.turing.direct import Direct
from workbench.turing.machine import TuringMachine
from workbench.turing.post import QueueMachine
from workbench.turing.universal import interpreter

MAX_PARAMETERS = 50_000_000
OLDEST_SCORE = 127
"""The oldest token's attention score, where the others' is 0: the largest number in a signed byte."""


def construct(
    machine: TuringMachine, window: int = 16, *, oldest_score: float = OLDEST_SCORE, device: Device = "auto"
) -> HookedTransformer:
    """A transformer that runs this machine in `window` cells of tape. No weight depends on the window."""
    return transformer(Direct(machine).queue, window, device, oldest_score)


def construct_universal(window: int = 64, *, device: Device = "auto") -> HookedTransformer:
    """The transformer that runs any machine of up to eight symbols from a description in its prompt."""
    return transformer(interpreter(), window, device)


def largest_exact_window(model: HookedTransformer) -> int:
    """The window up to which a construction's softmax provably gives the tokens that hardmax would.

    A share ε < window × exp(-score) of the attention misses the oldest token. That moves a unit by at most
    2ε and its vote by 4ε, and the right value of a field leads by 1.
    """
    newest, oldest, other = model.blocks[0].attn.b_window[0].tolist()
    return int(math.exp(min(oldest - max(newest, other), 700)) / (4 * (model.cfg.d_mlp + 1)))


def stored_in(model: HookedTransformer, dtype: torch.dtype) -> HookedTransformer:
    """A copy whose weights have been through a narrower type, such as `torch.int8`, with no rescaling."""
    weights = {name: w.cpu().to(dtype).to(w.dtype).clone() for name, w in model.state_dict().items()}
    narrowed = model.cfg.build(weights=weights)
    narrowed.subspaces = dict(model.subspaces)
    return narrowed


def count_parameters(model: HookedTransformer) -> int:
    return sum(weight.numel() for weight in model.parameters())


def transformer(
    queue: QueueMachine, window: int, device: Device, oldest_score: float = OLDEST_SCORE
) -> HookedTransformer:
    """Attention pops the queue, the MLP has one unit for each rule, and the next token is the push."""
    _check_size(queue)
    builder = Builder(len(queue.vocabulary), n_ctx=1)
    codes = {
        name: _codes(queue, name, ([token[place]] for token in queue.vocabulary))
        for place, name in enumerate(queue.fields)
    }
    stream = {name: builder.store(name, builder.token(code)) for name, code in codes.items()}

    oldest = builder.attend(
        0, 0, 0, concat(*(stream[name] for name in queue.cell)), window_scores=(0, oldest_score, 0)
    )
    for name, part in _split(oldest, {name: len(values) for name, values in queue.cell.items()}).items():
        stream[f"popped_{name}"] = builder.store(f"popped_{name}", part)

    # A unit counts the conditions of its rule that hold, less all but one.
    conditions = torch.cat(
        [
            _codes(queue, name, (rule.when.get(seen, ()) for rule in queue.rules))
            for name, seen in zip(queue.fields, queue.inputs, strict=True)
        ],
        dim=1,
    )
    met = concat(*(stream[seen] for seen in queue.inputs)) @ conditions.T
    settings = [
        _codes(queue, name, ([rule.then[name]] if name in rule.then else [] for rule in queue.rules))
        for name in queue.fields
    ]
    votes = builder.relu(0, met - [len(rule.when) - 1 for rule in queue.rules], torch.cat(settings, 1))

    # A rule's vote counts twice, and so beats the copy.
    scores = [
        2 * builder.store(f"next_{name}", vote) + stream[queue.sources[name]]
        for name, vote in _split(votes, {name: len(values) for name, values in queue.fields.items()}).items()
    ]
    logits = concat(*scores) @ torch.cat(list(codes.values()), 1).T
    return builder.build(logits, positions="window", window=window, device=str(device))


def _codes(queue: QueueMachine, name: str, rows: Iterable[Iterable[object]]) -> Tensor:
    """A row for each set of a field's values, with ones at those values."""
    columns, sets = {value: column for column, value in enumerate(queue.fields[name])}, list(rows)
    ones = [(row, columns[value]) for row, values in enumerate(sets) for value in values]
    codes = torch.zeros(len(sets), len(columns), dtype=torch.float64)
    codes[torch.tensor(ones, dtype=torch.long).reshape(-1, 2).unbind(1)] = 1
    return codes


def _split(vector: Affine, widths: dict[str, int]) -> dict[str, Affine]:
    parts, start = {}, 0
    for name, width in widths.items():
        parts[name], start = vector[start : start + width], start + width
    return parts


def _check_size(queue: QueueMachine) -> None:
    d_model = sum(map(len, [*queue.cell.values(), *queue.fields.values(), *queue.fields.values()]))
    size = 2 * d_model * (len(queue.vocabulary) + len(queue.rules))
    if size > MAX_PARAMETERS:
        raise InputError(
            f"the machine's transformer would have over {size:,} parameters; the limit is {MAX_PARAMETERS:,}"
        )
