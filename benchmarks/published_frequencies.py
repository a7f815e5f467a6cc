"""The frequencies of Zhong et al.'s clock and pizza models, read from their activations."""

import torch
from torch import nn

import probes
from probes.hooks.anatomy import anatomy_of
from probes.hooks.running import Feed

MODULUS = 59
# Those with over 5% of the embedding's power.
FREQUENCIES = {"zhong/clock.pt": (13, 16, 17, 21), "zhong/pizza.pt": (3, 6, 15, 17, 25, 29)}


def recovered_frequencies(name: str, model: nn.Module) -> tuple[str, bool]:
    """What the code for the first addend looks like at the embedding, and whether that is as expected."""
    tokens = torch.cartesian_prod(torch.arange(MODULUS), torch.arange(MODULUS))
    anatomy = anatomy_of(model, Feed.of(tokens[:5]))
    site = dict(anatomy.streams)["embedding"]
    vectors = probes.capture(anatomy.model, tokens, site, positions=0, store=False)[site]
    found = probes.code_geometry(vectors, tokens[:, 0])
    return found.summary(), found.shape == "circles" and found.frequencies == FREQUENCIES[name]
