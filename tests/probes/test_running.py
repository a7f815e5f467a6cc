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


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (torch.tensor([[1, 2], [7, 0]]), "token 7 is outside the model's vocabulary, 0 to 6"),
        (torch.tensor([[1, -100]]), "token -100 is outside the model's vocabulary, 0 to 6"),
    ],
)
def test_a_token_outside_the_vocabulary_is_named(subject, inputs, cause):
    with pytest.raises(ValueError, match=cause):
        probes.capture(subject.model, inputs, subject.stream.format(0), store=False)


@pytest.mark.parametrize("kind", ["ours", "classic", "gpt2-sdpa"])
def test_an_input_past_the_context_is_named(subjects, kind):
    subject, limit = subjects(kind), 1024 if "gpt2" in kind else 12
    with pytest.raises(ValueError, match=rf"has {limit + 3} positions, and the model .* {limit};"):
        probes.capture(subject.model, torch.ones(1, limit + 3).long(), subject.stream.format(0), store=False)


def test_an_error_with_another_cause_is_left_as_it_is(tokens):
    model = nn.Sequential(nn.Embedding(7, 3), nn.Linear(4, 2))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        forward(model, Feed.of(tokens))
