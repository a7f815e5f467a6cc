"""In each of our models, a padded sequence gives what it gives alone."""

import pytest
import torch
from torch.testing import assert_close

from workbench.errors import InputError
from workbench.models.generate import GENERATE, generate
from workbench.models.kinds import CONFIGS
from workbench.task import Batch

MASK = torch.tensor(
    [[1, 1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1], [0, 1, 0, 0, 1, 1, 0], [0, 0, 0, 0, 0, 0, 1]]
).bool()
TOKENS = torch.randint(9, MASK.shape, generator=torch.Generator().manual_seed(0))
TRANSFORMERS = [
    *({"positions": code} for code in ("none", "learned", "sinusoidal", "rotary", "alibi")),
    {"positions": "window", "window": 3},
]


def build(kind="transformer", **settings):
    if "gru" not in kind:
        settings = {"n_layers": 2, "n_heads": 2, "n_ctx": 20} | settings
    model = CONFIGS[kind](d_vocab=9, d_model=8, dtype="float64", device="cpu", **settings).build(0)
    generator = torch.Generator().manual_seed(1)
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(generator=generator)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        *TRANSFORMERS,
        {"n_ctx": 5},
        {"causal": False, "positions": "alibi", "window": 2},
        {"kind": "gru", "n_layers": 2},
        {"kind": "gru-encoder-decoder"},
        {"kind": "encoder-decoder", "n_prompts": 3},
    ],
    ids=str,
)
def test_logits_do_not_depend_on_the_padding(settings):
    model = build(**settings)
    for logits, row, real in zip(model(TOKENS, mask=MASK), TOKENS, MASK, strict=True):
        assert_close(logits if "n_prompts" in settings else logits[real], model(row[real])[0])


def test_real_tokens_past_the_context_and_a_mask_of_another_shape_are_refused():
    with pytest.raises(InputError, match="has 5 positions, and the model learned only 4"):
        build(n_ctx=4)(TOKENS, mask=MASK)
    with pytest.raises(InputError, match="the mask has shape"):
        build()(TOKENS, mask=MASK[:, 1:])


def continued(model, row, steps):
    for _ in range(steps):
        row = torch.cat([row, model(row[None])[0, -1:].argmax(-1)])
    return row[-steps:]


@pytest.mark.parametrize("settings", [*TRANSFORMERS, {"kind": "gru"}], ids=str)
@pytest.mark.parametrize("wrap", [lambda model: model, torch.nn.DataParallel], ids=["bare", "wrapped"])
def test_each_prompt_continues_as_it_would_alone(settings, wrap):
    model = build(**settings)
    expected = torch.stack([continued(model, row[real], 6) for row, real in zip(TOKENS, MASK, strict=True)])
    assert generate(wrap(model), Batch(TOKENS, TOKENS, mask=MASK), 6).equal(expected)
    given = expected.masked_fill(torch.eye(4, 6).bool(), GENERATE)
    assert generate(wrap(model), TOKENS, given=given, mask=MASK).equal(expected)


def test_a_prompt_that_is_all_padding_is_refused():
    with pytest.raises(InputError, match="all padding"):
        generate(build(), TOKENS[:, :2], 1, mask=MASK[:, :2])
