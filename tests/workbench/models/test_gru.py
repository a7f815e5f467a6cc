import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state, vmap

import probes
from workbench.devices import resolve_device
from workbench.errors import InputError
from workbench.models.gru import GRUConfig, GRUEncoderDecoderConfig

TOKENS = torch.randint(7, (5, 6), generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([6, 1, 3, 5, 2])
MASK = torch.arange(6) < LENGTHS[:, None]
SIZES = {"d_vocab": 7, "d_vocab_out": 4, "d_model": 8, "d_embed": 3, "dtype": "float64", "device": "cpu"}
STATE = "layers.0.hook_state"


def stacked(seed=0, **changes):
    return GRUConfig(**SIZES | {"n_layers": 2} | changes).build(seed)


def encoder_decoder(seed=0):
    return GRUEncoderDecoderConfig(**SIZES).build(seed)


def torch_gru(*layers):
    peer = nn.GRU(layers[0].W_ih.shape[1], 8, len(layers), batch_first=True).double()
    names = {"weight_ih": "W_ih", "weight_hh": "W_hh", "bias_ih": "b_ih", "bias_hh": "b_hh"}
    peer.load_state_dict(
        {
            f"{theirs}_l{number}": getattr(layer, ours)
            for number, layer in enumerate(layers)
            for theirs, ours in names.items()
        }
    )
    return peer


def run(model, hooked, *inputs):
    return model.run_with_cache(*inputs)[0] if hooked else model(*inputs)


@pytest.mark.parametrize("hooked", [False, True])
def test_outputs_and_gradients_are_those_of_torch(hooked):
    model = stacked()
    peer = torch_gru(*model.layers)
    ours, theirs = run(model, hooked, TOKENS), model.unembed(peer(model.embed(TOKENS))[0])
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours.square().sum(), model.layers[0].W_hh),
        torch.autograd.grad(theirs.square().sum(), peer.weight_hh_l0),
    )


@pytest.mark.parametrize("hooked", [False, True])
def test_padding_gives_what_torch_gives_for_packed_sequences(hooked):
    model = encoder_decoder()
    packed = nn.utils.rnn.pack_padded_sequence(model.embed(TOKENS), LENGTHS, True, enforce_sorted=False)
    encoding = torch_gru(model.encoder)(packed)[1]
    expected = model.unembed(torch_gru(model.decoder)(torch.zeros(5, 6, 1).double(), encoding)[0])
    torch.testing.assert_close(run(model, hooked, TOKENS, MASK), expected)


def test_padding_may_come_first():
    model = encoder_decoder()
    padded = model.states(TOKENS, (torch.arange(6) >= 2).expand(5, 6))
    torch.testing.assert_close(padded[:, 2:], model.states(TOKENS[:, 2:]))


def test_a_patched_state_is_continued_from():
    model, other = stacked(n_layers=1), TOKENS.flip(0)
    donor = model.run_with_cache(other)[1][STATE][:, 2]
    with model.edit_step(STATE, 2, lambda _: donor):
        patched = model(TOKENS)
    torch.testing.assert_close(patched[:, :2], model(TOKENS)[:, :2])
    torch.testing.assert_close(patched[:, 2:], model(torch.cat([other[:, :3], TOKENS[:, 3:]], 1))[:, 2:])


def test_a_shut_update_gate_skips_a_token():
    model = stacked(n_layers=1)
    with model.edit_step("layers.0.hook_update", 2, torch.ones_like):
        skipped = model(TOKENS)
    torch.testing.assert_close(skipped[:, 3:], model(TOKENS[:, [0, 1, 3, 4, 5]])[:, 2:])


def test_cached_gates_obey_the_equations():
    model = stacked()
    cache = model.run_with_cache(TOKENS)[1]
    z, n, h = (cache[f"layers.1.hook_{name}"] for name in ("update", "candidate", "state"))
    torch.testing.assert_close(h[:, 1:], (1 - z[:, 1:]) * n[:, 1:] + z[:, 1:] * h[:, :-1])
    torch.testing.assert_close(h, cache["layers.1.hook_out"])
    torch.testing.assert_close(probes.capture(model, TOKENS, STATE, store=False)[STATE], cache[STATE])


@pytest.mark.parametrize("build", [stacked, encoder_decoder])
def test_seeds_run_together_as_they_do_alone(build):
    models = [build(seed) for seed in range(2)]
    together = vmap(lambda weights: functional_call(models[0], weights, (TOKENS, MASK)))
    alone = torch.stack([model(TOKENS, MASK) for model in models])
    torch.testing.assert_close(together(stack_module_state(models)[0]), alone)


@pytest.mark.parametrize(
    ("site", "position", "message"),
    [
        (STATE, 6, "never reached"),
        ("hook_embed", 0, "outside the recurrence"),
        ("layers.0.hook_sate", 0, STATE),
    ],
)
def test_an_edit_that_would_do_nothing_is_refused(site, position, message):
    model = stacked()
    with pytest.raises(InputError, match=message), model.edit_step(site, position, torch.zeros_like):
        model(TOKENS)


def test_a_mask_of_another_shape_is_refused():
    with pytest.raises(InputError, match="the mask has shape"):
        stacked()(TOKENS, MASK[:, :3])


@pytest.mark.gpu
@pytest.mark.parametrize("hooked", [False, True])
def test_the_gpu_agrees_with_the_cpu(hooked):
    model = encoder_decoder().float()
    expected = model(TOKENS, MASK)
    logits = run(model.to(resolve_device()), hooked, TOKENS, MASK)
    logits.sum().backward()
    torch.testing.assert_close(logits.cpu(), expected)
