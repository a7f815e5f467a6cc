"""TransformerLens as the oracle for our transformer, and our transformer under TransformerLens's tools."""

import importlib.util
import itertools
import warnings

import pytest
import torch
import transformer_lens
from transformer_lens import patching

from workbench.models.config import EncoderDecoderConfig, TransformerConfig

needs_classic = pytest.mark.skipif(
    importlib.util.find_spec("transformer_lens.HookedTransformer") is None, reason="needs TransformerLens 3.9"
)
SIZE = {"n_layers": 2, "d_model": 16, "n_heads": 2, "d_head": 8, "d_vocab": 7, "d_vocab_out": 5, "n_ctx": 6}
CLEAN, CORRUPT = torch.randint(7, (2, 3, 6), generator=torch.Generator().manual_seed(1))
# Our settings, and upstream's for the same model. Written out here, so that the oracle is not our converter.
MODELS = {
    "learned": ({}, {}),
    "none": ({"positions": "none"}, {}),
    "rotary": (
        {"positions": "rotary"},
        {"positional_embedding_type": "rotary", "rotary_adjacent_pairs": True},
    ),
    "alibi": ({"positions": "alibi"}, {"positional_embedding_type": "alibi"}),
    "bidirectional": (
        {"causal": False, "act_fn": "gelu"},
        {"attention_dir": "bidirectional", "act_fn": "gelu"},
    ),
    "window": ({"window": 3}, {"use_local_attn": True, "window_size": 3, "attn_types": ["local"] * 2}),
    "bare": ({"norm": False, "d_mlp": 0}, {"normalization_type": None, "attn_only": True}),
}


def close(found, expected, what=""):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0, msg=lambda message: f"{what}: {message}")


def build(config):
    model, generator = config.build().eval().requires_grad_(False), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.copy_(0.25 * torch.randn(weight.shape, generator=generator))
    return model


@pytest.fixture(scope="module")
def model():
    return build(TransformerConfig(**SIZE, device="cpu"))


@pytest.fixture(scope="module", params=MODELS)
def pair(request):
    settings, their_settings = MODELS[request.param]
    ours = build(TransformerConfig(**SIZE, **settings, device="cpu"))
    defaults = {"act_fn": "relu", "normalization_type": "LNPre", "use_attn_result": True, "device": "cpu"}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        theirs = (
            transformer_lens.HookedTransformer(SIZE | defaults | their_settings).eval().requires_grad_(False)
        )
    for name, weight in theirs.named_parameters():
        weight.copy_(ours.state_dict().get(name, torch.zeros(())))
    return ours, theirs


@needs_classic
def test_logits_match(pair):
    ours, theirs = pair
    close(ours(CLEAN), theirs(CLEAN))


@needs_classic
def test_every_activation_matches(pair):
    ours, theirs = pair
    found, expected = (
        ours.run_with_cache(CLEAN, names_filter=lambda _: True)[1],
        theirs.run_with_cache(CLEAN)[1],
    )
    assert set(expected) - set(found) <= {"hook_pos_embed", "unembed.hook_in", "unembed.hook_out"}
    for name in found:
        close(found[name], expected[name], name)


@needs_classic
def test_a_patch_at_any_one_site_matches(pair):
    ours, theirs = pair
    source, untouched = theirs.run_with_cache(CORRUPT)[1], theirs(CLEAN)

    def patch(activation, hook):
        edited = activation.clone()
        where = (slice(None), 1, 3) if hook.name.endswith(("pattern", "scores")) else (slice(None), 3)
        # The factor makes a difference even where the two inputs agree, as their positions do.
        edited[where] = 1.5 * source[hook.name][where]
        return edited

    for name in ours.hook_dict:
        expected = theirs.run_with_hooks(CLEAN, fwd_hooks=[(name, patch)])
        assert (expected - untouched).abs().max() > 1e-3, name
        close(ours.run_with_hooks(CLEAN, fwd_hooks=[(name, patch)]), expected, name)


def test_decompose_resid_gives_each_layers_output_and_sums_to_the_stream(model):
    _, cache = model.run_with_cache(CLEAN)
    parts, labels = cache.decompose_resid(return_labels=True)
    assert labels == ["embed", "pos_embed", "0_attn_out", "0_mlp_out", "1_attn_out", "1_mlp_out"]
    close(parts[0], model.W_E[CLEAN])
    close(parts[:4].sum(0), model(CLEAN, stop_at_layer=1))
    close(parts.sum(0), model(CLEAN, stop_at_layer=2))


def test_heads_sum_to_the_attention_output(model):
    _, cache = model.run_with_cache(CLEAN)
    heads = cache.stack_head_results(layer=1)
    close(heads.sum(0) + model.blocks[0].attn.b_O, cache["blocks.0.hook_attn_out"])


@pytest.mark.parametrize("full", [False, True])
def test_logit_attrs_sum_to_the_logit_difference(model, full):
    logits, cache = model.run_with_cache(CLEAN)
    right, wrong = torch.tensor([0, 3, 4]), torch.tensor([1, 2, 0])
    parts = cache.get_full_resid_decomposition(pos_slice=-1) if full else cache.decompose_resid(pos_slice=-1)
    attributions = cache.logit_attrs(parts, right, wrong, pos_slice=-1)
    unbiased = logits[:, -1] - model.b_U
    close(attributions.sum(0), unbiased[range(3), right] - unbiased[range(3), wrong])


def test_the_decoders_attributions_include_its_cross_attention():
    model = build(EncoderDecoderConfig(**SIZE, n_prompts=2, decoder_d_mlp=8, device="cpu"))
    logits, cache = model.run_with_cache(CLEAN)
    decoder = model.side_cache(cache, "decoder")
    attributions = decoder.logit_attrs(decoder.decompose_resid(), 2)
    close(attributions.sum(0), logits[..., 2] - model.decoder.b_U[2])


def metric(logits):
    return (logits[:, -1, 0] - logits[:, -1, 1]).mean()


def test_upstreams_sweep_over_the_stream_matches_splicing_it_by_hand(model):
    found = patching.get_act_patch_resid_pre(model, CORRUPT, model.run_with_cache(CLEAN)[1], metric)
    assert found.std() > 1e-2
    for layer, position in itertools.product(range(2), range(6)):
        stream = model(CORRUPT, stop_at_layer=layer)
        stream[:, position] = model(CLEAN, stop_at_layer=layer)[:, position]
        close(found[layer, position], metric(model(stream, start_at_layer=layer)))


def test_upstreams_sweep_over_heads_matches_adding_each_heads_change(model):
    clean, corrupt = (model.run_with_cache(tokens)[1] for tokens in (CLEAN, CORRUPT))
    found = patching.get_act_patch_attn_head_out_all_pos(model, CORRUPT, clean, metric)
    for layer, head in itertools.product(range(2), range(2)):
        change = (clean["z", layer] - corrupt["z", layer])[:, :, head] @ model.blocks[layer].attn.W_O[head]
        hook = (f"blocks.{layer}.hook_attn_out", lambda out, hook, change=change: out + change)
        close(found[layer, head], metric(model.run_with_hooks(CORRUPT, fwd_hooks=[hook])))


@needs_classic
@pytest.mark.parametrize("pair", ["learned"], indirect=True)
@pytest.mark.parametrize("sweep", ["get_act_patch_block_every", "get_act_patch_attn_head_all_pos_every"])
def test_upstreams_sweeps_give_the_same_on_both_models(pair, sweep):
    close(*(getattr(patching, sweep)(m, CORRUPT, m.run_with_cache(CLEAN)[1], metric) for m in pair))
