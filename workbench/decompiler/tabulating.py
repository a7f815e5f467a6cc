"""Where a model counts one token and then decodes the count, all that follows the count can be one table."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.nn.functional import one_hot

from workbench.decompiler.cases import Cases
from workbench.decompiler.code import INDICES, LOGITS, TOKENS, Code, Line, Template, Term
from workbench.decompiler.running import Execution, Inputs

_UNEVENNESS, _MOST_TOKENS = 0.15, 8


def counting_heads(code: Code, inputs: Inputs) -> list[str]:
    """The first layer's heads that spread their attention almost evenly over the positions so far."""
    run, heads = Execution(code, inputs), []
    for name, line in code.of_kind("select").items():
        if line.causal and not line.window and line.source.startswith("L0H"):
            everywhere = name in code.everywhere
            even, used = run.evenly(name, everywhere), run.used(everywhere)
            moved = (run.value(name, everywhere) - even).abs().sum(-1).expand_as(used)[used].mean() / 2
            heads += line.source.split() * bool(moved < _UNEVENNESS)
    return heads if code.sizes[TOKENS] <= _MOST_TOKENS else []


def tabulated(code: Code, heads: list[str], cases: Cases, width: int) -> Iterator[Code]:
    """For each token, the model's commonest answer at each position and count of that token."""
    inputs, n_classes, source = cases.inputs, cases.logits.shape[2], " ".join(heads)
    dtype, places = code.lines[LOGITS].terms[0].table.dtype, inputs.asked[inputs.scored]
    later = [*(line.source for line in code.of_kind("map").values()), "unembed"]
    for token in reversed(range(code.sizes[TOKENS])):
        counts = ((inputs.tokens == token) & inputs.real).cumsum(1).gather(1, inputs.asked)[inputs.scored]
        votes = torch.zeros(width, width + 1, n_classes)
        votes.index_put_((places, counts, cases.answers[inputs.scored]), torch.ones(()), accumulate=True)
        column = one_hot(torch.tensor(token), code.sizes[TOKENS]).to(dtype)[:, None]
        terms = Term(("mean",), column, Template("count", "")), Term((INDICES,), votes.argmax(2).to(dtype))
        lines = {
            "even": Line("select", source, causal=True),
            "mean": Line("aggregate", source, operands=("even", TOKENS)),
            LOGITS: Line("lookup", " ".join(later), terms, after=torch.eye(n_classes, dtype=dtype)),
        }
        yield replace(code, lines=lines, sizes={**code.sizes, INDICES: width})
