"""Every route through attention computes the same outputs and gradients."""

from unittest.mock import Mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from workbench.models import attention, stack

SIZES = {"n_layers": 2, "d_model": 12, "n_heads": 3, "d_vocab": 5, "n_ctx": 11, "dtype": "float64"}
TOKENS = torch.randint(5, (3, 11), generator=torch.Generator().manual_seed(0))
VARIANTS = [
    {"positions": positions, "causal": causal}
    for positions in ("none", "learned", "sinusoidal", "rotary", "alibi")
    for causal in (True, False)
] + [
    {"positions": "none", "norm": False, "d_mlp": 0},
    {"positions": "none", "d_model": 24},
    {"positions": "none", "d_model": 24, "act_fn": "gelu"},
    {"positions": "none", "window": 4},
    {"positions": "window", "window": 4},
]


def random_model(config=wb.TransformerConfig, **settings):
    model = config(**SIZES | settings, device="cpu").build(seed=0)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.3 * torch.randn(weight.shape, generator=generator)
    return model


def outputs_and_gradients(model, hooks, **inputs):
    with model.hooks(hooks):
        logits = model(TOKENS, **inputs)
    return logits, torch.autograd.grad(logits.sin().sum(), list(model.parameters()), materialize_grads=True)


def watch(activation, hook):
    return None


def disturb(activation, hook):
    activation[:, 2] *= torch.linspace(-1, 2, activation.shape[-1])


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
@pytest.mark.parametrize(("masked", "threads"), [(False, 1), (False, 2), (True, 1)])
def test_fast_paths_equal_the_explicit_one(settings, masked, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    thirds = Mock(wraps=attention.causal_by_thirds)
    monkeypatch.setattr(attention, "causal_by_thirds", thirds)
    model = random_model(**settings)
    mask = (torch.arange(11) >= torch.tensor([[0], [2], [5]])) if masked else None
    explicit = outputs_and_gradients(model, [(lambda name: True, watch)], mask=mask)
    torch.testing.assert_close(outputs_and_gradients(model, [], mask=mask), explicit)
    cfg = model.cfg
    assert thirds.called == (threads == 2 and cfg.causal and not cfg.window and cfg.positions != "alibi")


@pytest.mark.parametrize("settings", [{"positions": "rotary"}, {"positions": "none", "d_model": 24}], ids=str)
def test_fast_paths_give_about_the_same_gradient_in_mixed_precision(settings, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model = random_model(**settings, dtype="float32")
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(TOKENS).float()
    rough, exact = (torch.autograd.grad(x.logsumexp(-1).sum(), model.W_E)[0] for x in (mixed, model(TOKENS)))
    assert (rough - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize("kind", ["transformer", "encoder-decoder"])
def test_a_patch_at_any_site_acts_alike_on_every_path(kind):
    extra = {"config": wb.EncoderDecoderConfig, "n_prompts": 4, "decoder_d_mlp": 8}
    model = random_model(positions="none", d_model=24, **(extra if kind == "encoder-decoder" else {}))
    clean = model(TOKENS)
    for site in model.hook_dict:
        edit = (lambda x, hook: x.nan_to_num(neginf=-1e9) * 2) if site.endswith("scores") else disturb
        patched = outputs_and_gradients(model, [(site, edit)])
        explicit = outputs_and_gradients(model, [(lambda name: True, watch), (site, edit)])
        torch.testing.assert_close(patched, explicit, msg=site)
        assert not torch.allclose(patched[0], clean), site


def test_the_first_layer_costs_linear_time_unless_watched():
    model = random_model(positions="none", n_layers=1)

    def operations(length):
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, length, dtype=torch.long))
        return counter.get_total_flops()

    assert operations(2000) < 2.001 * operations(1000)
    with model.hooks([("blocks.0.attn.hook_pattern", watch)]):
        assert operations(2000) > 3 * operations(1000)


def test_an_unwatched_first_mlp_reads_the_few_types_and_not_the_wide_stream():
    model = random_model(positions="none", n_layers=1, n_heads=1, d_model=96)

    def operations():
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, 2000, dtype=torch.long))
        return counter.get_total_flops()

    unwatched = operations()
    with model.hooks([("blocks.0.hook_resid_mid", watch)]):
        assert unwatched < 0.65 * operations()


def test_which_models_take_the_linear_path(monkeypatch):
    taken, original = [], stack.by_token_type
    monkeypatch.setattr(stack, "by_token_type", lambda *given: taken.append(1) or original(*given))
    for settings in [*VARIANTS, {"positions": "none", "d_vocab": 500}]:
        taken.clear()
        model = random_model(**settings)
        model(TOKENS)
        cfg = model.cfg
        assert bool(taken) == (cfg.positions == "none" and cfg.causal and not cfg.window and cfg.d_vocab == 5)


def test_the_linear_path_survives_huge_scores_in_float32():
    model = random_model(positions="none", n_layers=1, attn_scale=1e-6, dtype="float32")
    with model.hooks([("blocks.0.attn.hook_pattern", watch)]):
        explicit = model(TOKENS)
    torch.testing.assert_close(model(TOKENS), explicit, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings", [variant for variant in VARIANTS if variant.get("causal", True)], ids=str
)
def test_reading_piece_by_piece_equals_reading_at_once(settings):
    model = random_model(**settings)
    past = model.new_cache()
    pieces = [model(piece, past=past) for piece in TOKENS.split([5, 1, 1, 4], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model(TOKENS))


@pytest.mark.parametrize("positions", ["none", "rotary", "alibi"])
def test_padding_changes_nothing(positions):
    model = random_model(wb.EncoderDecoderConfig, n_prompts=2, causal=False, positions=positions)
    mask = (torch.arange(11) < 7).expand(3, -1)
    torch.testing.assert_close(model(TOKENS, mask), model(TOKENS[:, :7]))


def test_cross_attention_equals_torchs():
    model = random_model(wb.EncoderDecoderConfig, n_prompts=4)
    attn, reference = (
        model.decoder.blocks[0].attn,
        torch.nn.MultiheadAttention(12, 3, batch_first=True).double(),
    )
    reference.load_state_dict(
        {
            "in_proj_weight": torch.cat([W.mT.flatten(0, 1) for W in (attn.W_Q, attn.W_K, attn.W_V)]),
            "in_proj_bias": torch.cat([attn.b_Q, attn.b_K, attn.b_V]).flatten(),
            "out_proj.weight": attn.W_O.flatten(0, 1).T,
            "out_proj.bias": attn.b_O,
        }
    )
    memory, prompt = model.encoder(TOKENS), model.decoder.W_E.expand(3, -1, -1)
    expected = model.decoder.unembed(prompt + reference(prompt, memory, memory)[0])
    torch.testing.assert_close(model(TOKENS), expected)
