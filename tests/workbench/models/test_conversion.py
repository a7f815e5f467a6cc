import importlib.util
import warnings

import pytest
import torch
import transformer_lens
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

import workbench as wb
from workbench.errors import InputError
from workbench.models.config import EncoderDecoderConfig, TransformerConfig
from workbench.models.conversion import as_workbench, from_upstream, to_upstream

HAS_CLASSIC = importlib.util.find_spec("transformer_lens.HookedTransformer") is not None
needs_classic = pytest.mark.skipif(not HAS_CLASSIC, reason="needs TransformerLens 3.9")
needs_4 = pytest.mark.skipif(HAS_CLASSIC, reason="needs TransformerLens 4")
TARGETS = [pytest.param("classic", marks=needs_classic), pytest.param("bridge", marks=needs_4)]
SOURCES = [TARGETS[0], "bridge"]
SIZE = {"n_layers": 2, "d_model": 16, "n_heads": 2, "d_head": 8, "d_vocab": 7, "d_vocab_out": 5, "n_ctx": 12}
TOKENS = torch.randint(7, (3, 12), generator=torch.Generator().manual_seed(1))


def randomised(model):
    """Biases and gains start at zero and one, where a mistake in converting them would not show."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(0.3 * torch.randn(weight.shape, generator=generator))
    return model


def ours(**settings):
    return randomised(TransformerConfig(**SIZE | settings, device="cpu").build())


def theirs(target, **settings):
    settings = SIZE | {"act_fn": "gelu", "d_mlp": 24, "device": "cpu"} | settings
    if target == "bridge":
        return randomised(TransformerBridge.boot_native(TransformerBridgeConfig(**settings)))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return randomised(transformer_lens.HookedTransformer(settings))


def assert_same_logits(first, second, tokens=TOKENS):
    torch.testing.assert_close(first(tokens), second(tokens), atol=1e-5, rtol=0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"positions": "none", "d_mlp": 0},
        {"positions": "sinusoidal", "act_fn": "gelu_new"},
        {"positions": "rotary", "causal": False},
        {"norm": False, "dtype": "float64", "attn_scale": 3.0},
    ],
    ids=str,
)
def test_a_round_trip_keeps_logits_settings_and_weights(target, settings):
    model = ours(**settings)
    upstream = to_upstream(model, target)
    assert_same_logits(upstream, model)
    back = from_upstream(upstream)
    assert back.cfg == model.cfg
    torch.testing.assert_close(back.state_dict(), model.state_dict(), atol=0, rtol=0)


@needs_classic
@pytest.mark.parametrize("settings", [{"window": 4}, {"positions": "alibi"}], ids=str)
def test_the_classic_model_holds_windows_and_alibi(settings):
    model = ours(**settings)
    upstream = to_upstream(model)
    assert_same_logits(upstream, model)
    assert from_upstream(upstream).cfg == model.cfg


@pytest.mark.parametrize("target", TARGETS)
def test_an_attention_scale_of_one_converts(target):
    model = ours(attn_scale=1.0)
    assert_same_logits(to_upstream(model, target), model)


@pytest.mark.parametrize("target", TARGETS)
def test_no_position_code_stays_none_under_training_and_at_any_length(target):
    model = ours(positions="none")
    upstream = to_upstream(model, target, n_ctx=36)
    assert_same_logits(upstream, model, TOKENS.repeat(1, 3))
    upstream(TOKENS).square().mean().backward()
    torch.optim.SGD(upstream.parameters(), lr=0.1).step()
    assert from_upstream(upstream).cfg.positions == "none"
    assert not torch.allclose(upstream(TOKENS), model(TOKENS), atol=1e-3)


@pytest.mark.parametrize("target", SOURCES)
@pytest.mark.parametrize(
    "settings",
    [{}, {"positional_embedding_type": "rotary"}, {"n_key_value_heads": 1}, {"use_attn_scale": False}],
    ids=str,
)
def test_upstreams_own_model_converts_with_its_layer_norms_folded(target, settings):
    upstream = theirs(target, **settings)
    model = as_workbench(upstream)
    assert_same_logits(model, upstream)
    site = "blocks.0.hook_resid_post"
    streams = [m.run_with_cache(TOKENS, names_filter=site)[1][site] for m in (model, upstream)]
    torch.testing.assert_close(*streams, atol=1e-5, rtol=0)


def test_other_models_pass_through_as_workbench():
    for model in (ours(), torch.nn.Embedding(7, 5)):
        assert as_workbench(model) is model


def test_converting_leaves_the_random_generator_alone():
    model, state = ours(), torch.get_rng_state()
    from_upstream(to_upstream(model))
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("target", "settings", "cause"),
    [
        pytest.param("bridge", {"window": 4}, "a window", marks=needs_4),
        pytest.param("bridge", {"positions": "alibi"}, "ALiBi", marks=needs_4),
        pytest.param("bridge", {"positions": "window", "window": 4}, "window positions", marks=needs_4),
        pytest.param("classic", {"window": 4, "causal": False}, "bidirectional", marks=needs_classic),
        pytest.param(
            "classic", {"positions": "alibi", "causal": False}, "bidirectional", marks=needs_classic
        ),
        pytest.param("classic", {"positions": "alibi", "alibi_slope": 1.0}, "slope", marks=needs_classic),
        ("brige", {}, "did you mean 'bridge'"),
    ],
)
def test_refuses_what_upstream_cannot_hold(target, settings, cause):
    with pytest.raises(InputError, match=cause):
        to_upstream(ours(**settings), target)


def test_refuses_cross_attention():
    with pytest.raises(InputError, match="cross-attention"):
        to_upstream(EncoderDecoderConfig(**SIZE, n_prompts=2).build(0))


def test_names_the_target_that_the_installed_version_has():
    missing, installed = ("bridge", "classic") if HAS_CLASSIC else ("classic", "bridge")
    with pytest.raises(InputError, match=f"target='{installed}'"):
        to_upstream(ours(), missing)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "settings", [{"normalization_type": "RMS"}, {"act_fn": "silu"}, {"eps": 1e-3}], ids=str
)
def test_refuses_what_our_model_cannot_hold(target, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        from_upstream(theirs(target, **settings))


@pytest.mark.parametrize("target", TARGETS)
def test_the_check_on_logits_catches_what_the_config_does_not_show(target):
    upstream = theirs(target)
    upstream.add_hook("blocks.0.hook_attn_out", lambda activation, hook: activation * 0)
    with pytest.raises(InputError, match="logits differ"):
        from_upstream(upstream)


def test_diagnose_names_the_algorithm_in_an_upstream_model():
    parity = wb.automata.from_table([[0, 1], [1, 0]], start=0)
    upstream = to_upstream(wb.automata.construct(parity, "scan", length=16))
    assert wb.diagnose(upstream, wb.automata.Simulation(parity, length=16)).mechanism == "scan"
