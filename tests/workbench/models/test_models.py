import pytest
import torch
from transformer_lens import ActivationCache

import workbench as wb
from workbench.models.affine import concat
from workbench.models.builder import Builder

SIZES = {"n_layers": 2, "d_model": 8, "n_heads": 2, "d_vocab": 5, "n_ctx": 6, "device": "cpu"}
TOKENS = torch.tensor([[0, 1, 2, 3, 4, 1], [4, 4, 0, 2, 1, 3]])


def transformer(**settings):
    return wb.HookedTransformer(wb.TransformerConfig(**SIZES | settings), seed=0)


def test_each_side_of_an_encoder_decoder_works_with_upstreams_cache():
    model = wb.EncoderDecoderConfig(**SIZES, n_prompts=3, decoder_d_mlp=4).build(seed=0)
    _, cache = model.run_with_cache(TOKENS)
    assert type(cache) is ActivationCache
    for side, last in (("encoder", 1), ("decoder", 0)):
        parts = model.side_cache(cache, side).decompose_resid()
        torch.testing.assert_close(parts.sum(0), cache[f"{side}.blocks.{last}.hook_resid_post"])
    assert model.hook_dict["encoder.blocks.1.attn.hook_z"].layer() == 1


def test_an_edit_in_place_spares_what_was_cached_before_it():
    model = transformer(positions="none")
    with model.hooks([("blocks.0.hook_resid_pre", lambda x, hook: x.zero_())]):
        _, cache = model.run_with_cache(TOKENS)
    torch.testing.assert_close(cache["hook_embed"], model.W_E[TOKENS])


def test_caching_keeps_the_users_hooks_and_leaves_none_of_its_own():
    model = transformer()
    model.add_hook("hook_embed", lambda x, hook: None)
    model.run_with_cache(TOKENS)
    with pytest.raises(wb.InputError):
        model.run_with_cache(TOKENS + 5)
    assert [name for name, site in model.hook_dict.items() if site.hooked] == ["hook_embed"]


def test_the_config_follows_the_weights():
    model = transformer().double().to("meta")
    assert (model.cfg.dtype, model.cfg.device) == ("float64", "meta")


@pytest.mark.parametrize("positions", ["none", "sinusoidal", "rotary", "alibi"])
def test_only_learned_positions_limit_the_length(positions):
    model = transformer(positions=positions)
    torch.testing.assert_close(model(TOKENS.repeat(1, 3))[:, :6], model(TOKENS))


def test_sinusoidal_positions_follow_their_formula():
    code = transformer(positions="sinusoidal").run_with_cache(TOKENS)[1]["hook_pos_embed"][0, 3]
    angles = torch.tensor([3, 0.3, 0.03, 0.003])
    torch.testing.assert_close(code, torch.stack([angles.sin(), angles.cos()], 1).flatten())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: m.run_with_cache(TOKENS, names_filter="blocks.0.hook_resid_pots"), "mean '.*_post'"),
        (lambda m: m.run_with_hooks(TOKENS, fwd_hooks=[("hook_embd", print)]), "mean 'hook_embed'"),
        (lambda m: m.add_hook(lambda name: False, print), "matches no hook"),
        (lambda m: m(TOKENS + 1), "outside the model's vocabulary"),
        (lambda m: m(TOKENS - 1), "outside the model's vocabulary"),
        (lambda m: m(TOKENS.float()), "must be integers"),
        (lambda m: m(TOKENS.repeat(1, 2)), "12 positions"),
        (lambda m: m.cfg.build(weights={}), "do not fit"),
        (lambda m: transformer(n_head=2), "mean 'n_heads'"),
        (lambda m: transformer(n_heads=0), "n_heads = 0"),
        (lambda m: transformer(n_heads=9), "do not fit in d_model"),
        (lambda m: transformer(d_head=3, positions="rotary"), "even d_head"),
        (lambda m: transformer(d_model=100_000), "the limit is"),
    ],
)  # fmt: skip
def test_a_mistake_gets_one_line(mistake, message):
    with pytest.raises(wb.InputError, match=message) as caught:
        mistake(transformer())
    assert "\n" not in str(caught.value)


def test_the_builder_sets_weights_that_compute_what_was_written():
    b = Builder(d_vocab=5, n_ctx=6)
    value = b.store("value", b.token(range(5)))
    place = b.store("place", b.position(torch.eye(6)))
    previous = b.attend(0, query=50 * place[1:], key=place[:-1], value=value)
    mean = b.store("mean", b.attend(0, query=0, key=0, value=2 * value + 1) - 3)
    rise = b.store("rise", b.relu(1, value - b.store("previous", previous)) + 0.5)
    model = b.build(concat(mean, rise), dtype="float64", device="cpu")

    logits, cache = model.run_with_cache(TOKENS)
    means = TOKENS.cumsum(1) / torch.arange(1, 7, dtype=torch.float64)
    torch.testing.assert_close(logits[..., 0], 2 * means - 2)
    torch.testing.assert_close(logits[:, 1:, 1], TOKENS.diff().relu().double() + 0.5)
    torch.testing.assert_close(cache["resid_post", 1][..., model.subspaces["rise"]], logits[..., 1:])
