import pytest
import torch

from workbench.devices import resolve_device
from workbench.errors import InputError
from workbench.models.config import TransformerConfig
from workbench.models.generate import GENERATE, PiecewiseReader, generate, stream, with_window


def random_model(**settings):
    sizes = {"n_layers": 2, "d_model": 16, "n_heads": 2, "d_vocab": 11, "n_ctx": 200}
    model = TransformerConfig(**{**sizes, "dtype": "float64", "device": "cpu", **settings}).build(seed=0)
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if ".b_" in name:
            weight.data.normal_(std=0.3, generator=generator)
    return model


def random_tokens(*shape):
    return torch.randint(11, shape, generator=torch.Generator().manual_seed(2))


CASES = [
    *(
        {"positions": p, "window": w}
        for p in ("none", "learned", "sinusoidal", "rotary", "alibi")
        for w in (None, 5)
    ),
    {"positions": "window", "window": 2},
    {"positions": "window", "window": 7, "norm": False, "act_fn": "gelu"},
    {"positions": "alibi", "window": 1, "d_mlp": 0},
]


@pytest.mark.parametrize("settings", CASES, ids=str)
def test_logits_match_the_forward_pass_however_the_sequence_is_cut(settings):
    model, cuts = random_model(**settings), [2, *[1] * 17, 3, *[1] * 9, 140, 1]
    tokens = random_tokens(3, sum(cuts))
    decoder = PiecewiseReader(model)
    logits = torch.stack([decoder.read(piece) for piece in tokens.split(cuts, 1)], 1)
    torch.testing.assert_close(logits, model(tokens)[:, torch.tensor(cuts).cumsum(0) - 1])


@pytest.mark.parametrize("settings", CASES, ids=str)
def test_each_token_is_the_forward_pass_s_favourite(settings):
    model, prompt = random_model(**settings), random_tokens(3, 4)
    new = generate(model, prompt, 20)
    assert torch.equal(new, model(torch.cat([prompt, new], 1)).argmax(-1)[:, 3:-1])


def test_given_tokens_are_kept_and_the_rest_are_written_through_class_tokens():
    model, prompt = random_model(positions="alibi", d_vocab_out=4), random_tokens(3, 1)
    given = random_tokens(3, 12)
    given[:, ::2] = given[1, 5] = GENERATE
    new = generate(model, prompt, given=given, class_tokens=[7, 8, 9, 10])
    chosen = 7 + model(torch.cat([prompt, new], 1)).argmax(-1)[:, :-1]
    assert torch.equal(new, torch.where(given == GENERATE, chosen, given))


def test_a_window_argument_is_the_model_built_with_that_window():
    model, prompt = random_model(positions="window", window=9), random_tokens(8, 6)
    narrow = generate(model, prompt, 20, window=3)
    assert torch.equal(narrow, generate(random_model(positions="window", window=3), prompt, 20))
    assert not torch.equal(narrow, generate(model, prompt, 20))
    assert with_window(model, 3).W_E is model.W_E
    assert model.cfg.window == model.blocks[0].attn.cfg.window == 9


def test_a_hook_acts_from_when_it_is_added_until_it_is_removed():
    model, tokens = random_model(positions="alibi"), random_tokens(2, 30)
    decoder, site = PiecewiseReader(model, window=4), "blocks.0.hook_attn_out"
    logits = []
    for position, token in enumerate(tokens.split(1, 1)):
        with model.hooks([(site, lambda x, hook: x * 0)] if position in (13, 14) else []):
            logits.append(decoder.read(token))

    def ablate(x, hook):
        x[:, 13:15] = 0
        return x

    expected = with_window(model, 4).run_with_hooks(tokens, fwd_hooks=[(site, ablate)])
    torch.testing.assert_close(torch.stack(logits, 1), expected)


def test_no_steps_give_no_tokens():
    assert generate(random_model(), [[1], [2]], 0).tolist() == [[], []]


@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        ({}, {}, "either steps or given"),
        ({}, {"steps": -1}, "-1 tokens"),
        ({}, {"given": [[11]]}, "given has a token outside"),
        ({}, {"given": [[1], [1]]}, "1 rows and given has 2"),
        ({}, {"steps": 1, "class_tokens": [0]}, "needs 11 entries"),
        ({}, {"steps": 1, "window": 0}, "window"),
        ({"d_vocab_out": 12}, {"steps": 1}, "pass class_tokens"),
        ({"causal": False}, {"steps": 1}, "causal"),
    ],
)
def test_bad_requests_name_their_cause(settings, arguments, cause):
    with pytest.raises(InputError, match=cause):
        generate(random_model(**settings), [1, 2], **arguments)


def test_a_stream_checks_its_prompt_before_the_first_token_is_asked_for():
    with pytest.raises(InputError, match="prompt has a token outside"):
        stream(random_model(), [1, -1])


@pytest.mark.gpu
def test_the_gpu_generates_what_the_cpu_does():
    model, prompt = random_model(positions="window", window=4).float(), random_tokens(3, 4)
    expected = generate(model, prompt, 20)
    assert torch.equal(generate(model.to(resolve_device()), prompt, 20).cpu(), expected)


def test_prompts_of_unequal_length_need_padding():
    model = TransformerConfig(n_layers=1, d_model=8, n_heads=2, d_vocab=4, n_ctx=8).build(0)
    with pytest.raises(InputError, match="differ in length"):
        generate(model, [[1, 2], [3]], 3)
