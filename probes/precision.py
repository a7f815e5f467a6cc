"""The two precisions that instruments compute in, whatever the model's own."""

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """In at least single precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def precise(tensor: Tensor) -> Tensor:
    """In double precision, which Apple's GPUs lack."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()
