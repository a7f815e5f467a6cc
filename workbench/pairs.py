"""What every task's `counterfactual` asks of its two batches."""

import torch
from jaxtyping import Bool
from torch import Tensor

from workbench.errors import InputError
from workbench.task import Batch


def paired_at(base: Batch, source: Batch, position: int) -> Bool[Tensor, "batch 1"]:
    """The pairs in which both sequences have a token at this column."""
    shape, other = list(base.tokens.shape), list(source.tokens.shape)
    if shape != other:
        raise InputError(f"base and source must have the same shape, not {shape} and {other}")
    if not -shape[1] <= position < shape[1]:
        raise InputError(f"position {position} is outside the {shape[1]} positions")
    masks = (torch.ones_like(x.tokens) if x.mask is None else x.mask for x in (base, source))
    return torch.logical_and(*(mask[:, position, None] for mask in masks))
