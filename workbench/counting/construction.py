"""Hand-set weights for Propositions 1 and 2 of Golkar et al.: a model whose mechanism is known."""

import math
from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.counting.task import BOS, CLOSE, ONE, OPEN, Counting
from workbench.devices import Device
from workbench.errors import InputError, unknown
from workbench.models.affine import Affine, concat
from workbench.models.builder import Builder
from workbench.models.encoder_decoder import EncoderDecoder
from workbench.models.transformer import HookedTransformer

Bias = str | Mapping[str, float]
MAX_REGIONS = 64
# exp(-1000) is exactly zero in float64, so ignored tokens add nothing however many there are.
_ATTENDED = 1000.0
# A hair above one half, so that no ratio of token counts falls on the border between two answers.
_ROUND_AT = 0.5 + 1e-3 / math.pi


def construct(
    task: Counting, bias: Bias | Sequence[Bias] | None = None, device: Device = "auto"
) -> EncoderDecoder | HookedTransformer:
    """A causal model with no position code that counts against a bias token of your choice.

    `bias` is "BoS", "[", "]" or "0", a mixture such as `{"BoS": 0.7, "]": 0.3}`, or a list with one of
    these for each region. By default it is BoS, or "]" if the task has none.

    With BoS the model is exact at any length, for up to `task.max_regions` regions (64 at most) and counts
    up to `task.max_count`. With a bracket it is exact while there are `task.regions` regions. With "0" it
    is approximate, because the number of zeros varies.

    If the task's `answers_at` is "brackets" or "queries", the model is decoder-only, with two layers.
    """
    if task.max_regions > MAX_REGIONS:
        raise InputError(f"the construction takes up to {MAX_REGIONS} regions, not {task.max_regions}")
    if bias is None:
        bias = "BoS" if task.bos else "]"
    biases = [bias] * task.max_regions if isinstance(bias, str | Mapping) else list(bias)
    if len(biases) != task.max_regions:
        raise InputError(
            f"give one bias, or one for each of the {task.max_regions} regions, not {len(biases)}"
        )

    if task.answers_at == "brackets" and not task.bos:
        raise InputError("the construction numbers each `]` by weighing it against BoS; use bos=True")

    encoder = Builder(len(task.vocab), task.model_shape()["n_ctx"])
    token = encoder.store("token", encoder.token())
    region = _region_code(encoder, token, task.max_regions)
    if task.answers_at == "prompts":
        decoder, layer = Builder(task.max_regions, task.max_regions), 0
        prompt = decoder.store("prompt", decoder.token())
    else:
        decoder, layer, prompt = encoder, 1, _region_asked(encoder, token, task)

    # Proposition 1: each prompt attends to its region's n ones, and to bias tokens of total weight 1.
    scores = torch.stack([_bias_scores(task, one, number) for number, one in enumerate(biases, 1)])
    query = concat(_ATTENDED * prompt, prompt @ scores)
    rest = decoder.store("bias share", decoder.attend(layer, query, concat(region, token), 1 - token[ONE]))
    logits = _read_count(rest, task.max_count)
    settings = {"positions": "none", "dtype": "float64", "device": str(device)}
    if decoder is encoder:
        return encoder.build(logits, **settings).eval()
    return encoder.build_with_decoder(decoder, logits, **settings).eval()


def _region_code(encoder: Builder, token: Affine, regions: int) -> Affine:
    """Proposition 2: a one-hot code of the region on each 1 inside one, and zeros on every other token."""
    # Equal attention on the delimiters so far gives `[` an excess of 1/(2r − 1) in region r, and 0 outside.
    is_delimiter, sign = token[OPEN] + token[CLOSE], token[OPEN] - token[CLOSE]
    excess = encoder.store("excess of [", encoder.attend(0, _ATTENDED, is_delimiter, sign))
    levels = 1 / (2 * torch.arange(1, regions + 2, dtype=torch.float64) - 1)
    # Tokens other than 1 are pushed below every level.
    return encoder.store("region", _one_hot(encoder, excess - 2 * (1 - token[ONE]), levels))


def _region_asked(builder: Builder, token: Affine, task: Counting) -> Affine:
    """A one-hot code of the region that an answering position is about."""
    if task.answers_at == "queries":
        return token[len(task.vocab) - task.max_regions :]
    # At the r-th `]`, equal attention on BoS and on each `]` leaves 1/(r + 1) on BoS.
    on_bos = builder.store("BoS share", builder.attend(0, _ATTENDED, token[BOS] + token[CLOSE], token[BOS]))
    levels = 1 / torch.arange(2, task.max_regions + 3, dtype=torch.float64)
    return builder.store("prompt", _one_hot(builder, on_bos, levels))


def _one_hot(builder: Builder, value: Affine, levels: Float[Tensor, " level"]) -> Affine:
    """A tent on each of some falling levels, but for the last, which only bounds the one before it."""
    offset = (value - levels[:-1]) * (2 / -levels.diff())
    return builder.relu(0, offset + 1) - 2 * builder.relu(0, offset) + builder.relu(0, offset - 1)


def _bias_scores(task: Counting, bias: Bias, region: int) -> Float[Tensor, " vocab"]:
    """Scores that make the bias tokens of a typical sequence weigh, together, as much as a single 1."""
    zeros = (task.length - 2 * task.regions) * (1 - task.density)
    brackets = task.regions
    if task.answers_at == "brackets":
        # A `]` sees only what comes before it.
        zeros, brackets = zeros * 2 * region / (2 * task.regions + 1), region
    typical = {"BoS": float(task.bos), "[": brackets, "]": brackets, "0": zeros}
    shares = {bias: 1.0} if isinstance(bias, str) else bias
    if not shares or not all(0 < share < math.inf for share in shares.values()):
        raise InputError(f"a mixture of bias tokens needs positive shares, not {bias}")
    scores = torch.zeros(len(task.vocab), dtype=torch.float64)
    for name, share in shares.items():
        if name not in typical:
            raise unknown("bias token", name, typical)
        if not typical[name]:
            raise InputError(f"{name!r} cannot be the bias token: this task's sequences hold none")
        scores[task.vocab.index(name)] = _ATTENDED + math.log(share / sum(shares.values()) / typical[name])
    return scores


def _read_count(bias_share: Affine, max_count: int) -> Affine:
    """Logits that peak at n when the bias has 1/(n + 1) of the attention.

    Class k + 1 beats class k when that share is below the border between them.
    """
    borders = 1 / (torch.arange(max_count, dtype=torch.float64) + _ROUND_AT + 1)
    passed = torch.arange(max_count + 1, dtype=torch.float64)
    return 100 * (torch.cat([borders.new_zeros(1), borders.cumsum(0)]) - bias_share * passed)
