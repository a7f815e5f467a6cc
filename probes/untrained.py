"""The control that tells what training taught a model from what its architecture gives for free."""

import copy
from typing import TypeVar

import torch
from torch import nn

from probes.hooks.feed import device_of, moved_together

Model = TypeVar("Model", bound=nn.Module)


def untrained_copy(model: Model, seed: int = 0) -> Model:
    """A copy of any model in which the entries of each weight tensor are shuffled.

    This keeps every layer's scale and destroys what it has learned, with no need to know how the
    model was initialised. Buffers are unchanged.
    """
    if any(getattr(module, "fwd_hooks", None) for module in model.modules()):
        raise ValueError("the model has hooks attached, which its copy would share; remove them first")
    twin = copy.deepcopy(model)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        shuffled = moved_together({w: w.detach() for w in twin.parameters()}, torch.device("cpu"))
        for weight, values in shuffled.items():
            # Block by block, which stays in the CPU's cache and is several times as fast.
            blocks = [x[torch.randperm(len(x), generator=generator)] for x in values.flatten().split(2**17)]
            shuffled[weight] = torch.cat(blocks).view_as(values)
        for weight, values in moved_together(shuffled, device_of(twin)).items():
            weight.copy_(values)
    return twin
