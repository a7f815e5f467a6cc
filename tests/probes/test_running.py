"""The one runner: what it passes to a model, and what it takes from it."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import probes
from probes.hooks.running import Feed, evaluating, forward, logits_of


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, **options):
        return self.inner(x, **options)


WRAPPERS = {
    "inner.": Wrapper,
    "module.": nn.DataParallel,
    "_orig_mod.": lambda model: torch.compile(model, backend="eager"),
}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: SimpleNamespace(logits=x),
        lambda x: {"hidden": -x, "logits": x},
        lambda x: {"loss": x.sum(), "scores": x},
        lambda x: (x, None),
        lambda x: (x.sum(), x),
    ],
)
def test_finds_the_logits_in_an_output(wrap):
    logits = torch.ones(2, 3)
    assert logits_of(wrap(logits)) is logits


def test_an_output_without_logits_is_refused():
    with pytest.raises(ValueError, match="NoneType with no logits"):
        logits_of(None)


def test_gradients_can_stay_on_in_eval_mode():
    model, x = nn.Sequential(nn.Linear(3, 4, bias=False), nn.Dropout(0.5)), torch.ones(1, 3)
    with evaluating(model, gradients=True):
        forward(model, Feed.of(x)).sum().backward()
    assert_close(model[0].weight.grad, torch.ones(4, 3))
    assert model[1].training


@pytest.mark.parametrize("prefix", WRAPPERS)
def test_the_mask_reaches_a_wrapped_model(prefix, transformer, tokens):
    model, mask = transformer(causal=False), (torch.arange(6) < 4).expand(10, -1)
    wrapped, site = WRAPPERS[prefix](model), f"{prefix}blocks.1.hook_resid_post"
    inputs = {"input_ids": tokens, "attention_mask": mask.long()}
    found = probes.capture(wrapped, inputs, site, store=False)[site]
    assert_close(found[:, :4], model(tokens[:, :4], stop_at_layer=2))


def test_a_graph_that_is_compiled_already_does_not_skip_a_site(tokens):
    model = nn.Sequential(nn.Embedding(7, 3), nn.ReLU()).eval().requires_grad_(False)
    compiled = torch.compile(model, backend="eager")
    assert compiled(tokens).any()
    with probes.edit(compiled, "_orig_mod.0", torch.zeros_like):
        assert not compiled(tokens).any()
