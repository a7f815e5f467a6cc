"""The four propositions of Golkar et al., each as a measurement."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from workbench.counting.construction import construct
from workbench.counting.reading import checked, decode, draw, memory_site, record, regions_of_ones, share
from workbench.counting.task import Counting


def solves_given_regions(task: Counting, n: int = 128) -> float:
    """Proposition 1: the accuracy of the constructed decoder alone, on true regions and token types."""
    model, batch = construct(task, device="cpu"), draw(task, n, 0)
    memory = torch.zeros(*batch.tokens.shape, model.cfg.d_model, dtype=torch.float64)
    where = model.encoder.subspaces
    memory[..., where["token"]] = nn.functional.one_hot(batch.tokens, len(task.vocab)).double()
    memory[..., where["region"]] = _true_code(task, batch.tokens)
    return share((decode(model, memory) == batch.targets)[:, : task.regions])


def region_code_error(task: Counting, n: int = 128) -> float:
    """Proposition 2: the largest difference between the constructed encoder's code and the true one."""
    model, tokens = construct(task, device="cpu"), draw(task, n, 0).tokens
    code = record(model, tokens, memory_site(model))[..., model.encoder.subspaces["region"]]
    return float((code - _true_code(task, tokens)).abs().max())


def _true_code(task: Counting, tokens: Tensor) -> Float[Tensor, "batch pos region"]:
    return (regions_of_ones(tokens)[..., None] == torch.arange(1, task.max_regions + 1)).double()


@torch.no_grad()
def under_shuffling(model: nn.Module, task: Counting, n: int = 512, seed: int = 0) -> dict[str, float]:
    """Proposition 3: what changes when the same tokens are dealt in another valid order.

    The delimiters move to new places, and the bits are shuffled between them.
    """
    model, batch, layout = checked(model, task), draw(task, n, seed), draw(task, n, seed + 1).tokens
    is_bit, bits = layout <= 1, batch.tokens[batch.tokens <= 1].view(len(batch), -1)
    order = torch.rand(bits.shape, generator=torch.Generator().manual_seed(seed)).argsort(1)
    shuffled = task.label(layout.masked_scatter(is_bit, bits.gather(1, order)))
    before, after = (model(one.tokens)[:, : task.regions].cpu() for one in (batch, shuffled))
    return {
        "counts_changed": share((batch.targets != shuffled.targets)[:, : task.regions]),
        "answers_changed": share(before.argmax(-1) != after.argmax(-1)),
        "largest_probability_change": float((before.softmax(-1) - after.softmax(-1)).abs().max()),
    }


def causal_imitation(length: int) -> pd.DataFrame:
    """Proposition 4: how well position codes of each width can imitate a causal mask.

    Scores made from position codes of width d form a matrix of rank d at most, so the truncated SVD of the
    mask is the best imitation. Softmax ignores a constant in each row, so the rows are centred first.

    `score_error` is the relative error of those scores. `pattern_error` is the mean total variation between
    their softmax and uniform attention on the past, at the best of a wide range of temperatures.
    """
    mask = torch.ones(length, length, dtype=torch.float64).tril()
    target = mask / mask.sum(1, keepdim=True)
    left, values, right = torch.linalg.svd(mask - mask.mean(1, keepdim=True))
    sharpness = torch.logspace(0, 2, 25, dtype=torch.float64)[:, None, None]
    rows = []
    for width in range(1, length + 1):
        scores = (left[:, :width] * values[:width]) @ right[:width]
        distance = ((sharpness * scores).softmax(-1) - target).abs().sum(-1).mean(-1) / 2
        rows.append((length, width, float(values[width:].norm() / values.norm()), float(distance.min())))
    return pd.DataFrame(rows, columns=["length", "width", "score_error", "pattern_error"])
