"""Sites in modules that others wrote: recurrent states, hand-written attention, indices and layouts."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import probes


def capture(*arguments, **options):
    return probes.capture(*arguments, store=False, **options)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Recurrent(nn.Module):
    def __init__(self, kind, packs=False, **settings):
        super().__init__()
        self.embed, self.rnn, self.packs = nn.Embedding(7, 5), kind(5, 4, **settings), packs

    def read(self, tokens, start=None):
        x = self.embed(tokens)
        if self.packs:
            lengths = [x.shape[1]] * len(x) if self.packs is True else self.packs
            output, final = self.rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=False), start)
            return pad_packed_sequence(output, True)[0], final
        output, final = self.rnn(x if self.rnn.batch_first else x.transpose(0, 1), hx=start)
        return output if self.rnn.batch_first else output.transpose(0, 1), final

    def forward(self, tokens):
        return self.read(tokens)[0]


RECURRENT = {
    "lstm": (nn.LSTM, {}),
    "projected": (nn.LSTM, {"proj_size": 3, "batch_first": True}),
    "gru": (nn.GRU, {"batch_first": True, "bias": False}),
    "packed": (nn.GRU, {"packs": True}),
    "tanh": (nn.RNN, {}),
    "relu": (nn.RNN, {"nonlinearity": "relu"}),
}


@pytest.fixture(params=RECURRENT)
def recurrent(request):
    kind, settings = RECURRENT[request.param]
    return Recurrent(kind, num_layers=2, **settings).requires_grad_(False)


def joined(final):
    return final if isinstance(final, torch.Tensor) else torch.cat(final, -1)


def test_a_state_is_what_torch_returns_for_each_prefix(recurrent, tokens):
    sites = probes.list_sites(recurrent, "*:state*")
    assert sites == ["rnn:state0", "rnn:state1"]
    expected = torch.stack([joined(recurrent.read(tokens[:, : end + 1])[1]) for end in range(6)], 2)
    assert_close(torch.stack(list(capture(recurrent, tokens, sites).values())), expected)
    assert_close(capture(recurrent, tokens, "rnn[1]")["rnn[1]"], torch.cat(list(expected[:, :, -1]), -1))


def test_a_patched_state_changes_every_later_step(recurrent, tokens, others):
    patched = probes.patch(recurrent, tokens, others, ["rnn:state0", "rnn:state1"], positions=2)
    assert_close(patched[:, 2:], recurrent(torch.cat([others[:, :3], tokens[:, 3:]], 1))[:, 2:])
    assert_close(patched[:, :2], recurrent(tokens)[:, :2])


def test_an_initial_state_is_kept_and_the_final_one_takes_edits(recurrent, tokens, others):
    start = recurrent.read(others)[1]
    expected = recurrent.read(tokens, start)
    with probes.edit(recurrent, "rnn:state1", lambda state: state):
        assert_close(recurrent.read(tokens, start), expected)
    with probes.edit(recurrent, "rnn[1]", torch.neg):
        assert_close(joined(recurrent.read(tokens, start)[1]), -joined(expected[1]))


@pytest.mark.parametrize(
    ("settings", "site", "cause"),
    [
        ({"bidirectional": True}, "rnn:state0", "bidirectional"),
        ({"packs": [6, 2] * 5}, "rnn:state0", "packed"),
        ({}, "rnn:state1", "its states are :state0"),
        ({}, "embed:state0", "no nn.LSTM"),
        ({}, "embed[0]", "is one tensor"),
        ({}, "rnn[2]", "gives no tensor"),
    ],
    ids=str,
)
def test_a_site_that_a_module_cannot_give_is_refused(tokens, settings, site, cause):
    with pytest.raises(ValueError, match=cause):
        capture(Recurrent(nn.LSTM, **settings), tokens, site)


@pytest.mark.parametrize(
    "site", ["mlp.hook_post[3]", "mlp.hook_post[9999]", "attn.hook_z[0]", "attn.hook_z:v"]
)
def test_an_option_on_a_hook_point_is_refused(transformer, tokens, site):
    with pytest.raises(ValueError, match=r"is one tensor|takes no"):
        probes.ablate(transformer(), tokens, f"blocks.0.{site}")


def merged_heads(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.bmm(q, k.mT).softmax(-1), v).unflatten(0, (-1, 2))


def heads_last(q, k, v):
    weights = torch.einsum("bhqd,bhkd->bqkh", q, k).softmax(2)
    return torch.einsum("n j i c, n t j i -> n i t c", v.transpose(1, 2), weights)


# From [batch, head, pos, d_head] to the same.
MIXERS = {
    "fused": lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, scale=1),
    "matmul": lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
    "einsum": lambda q, k, v: torch.einsum("...qk,...kd->...qd", (q @ k.mT).softmax(-1), v),
    "bmm": merged_heads,
    "heads last": heads_last,
    "one head": lambda q, k, v: (torch.softmax(q[:, 0] @ k[:, 0].mT, dim=-1) @ v[:, 0])[:, None],
}


class Mixer(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.project = MIXERS[mix], nn.Linear(8, 24)
        self.n_heads = 1 if mix == "one head" else 2

    def parts(self, x):
        return self.project(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        return x + self.mix(*self.parts(x)).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("mix", MIXERS)
def test_hand_written_attention_is_found_read_and_edited(mix, tokens):
    model = nn.Sequential(nn.Embedding(7, 8), Mixer(mix), nn.Linear(8, 6), nn.Softmax(-1)).requires_grad_(
        False
    )
    sites = probes.list_sites(model, "*:*")
    assert sites == ["1:scores", "1:pattern", "1:v", "1:z"]
    q, k, v = model[1].parts(model[0](tokens))
    pattern = (q @ k.mT).softmax(-1)
    expected = [q @ k.mT, pattern, v.transpose(1, 2), (pattern @ v).transpose(1, 2)]
    assert_close(list(capture(model, tokens, sites).values()), expected)
    uniform = model[2:](model[0](tokens) + v.mean(2).flatten(1)[:, None])
    for site, value in ("1:scores", 0), ("1:pattern", 1 / 6), (":pattern", 1 / 6):
        with probes.edit(model, site, lambda x, value=value: torch.full_like(x, value)):
            assert_close(model(tokens), uniform)
    assert len(probes.ablate_heads(model, tokens).table) == 1 + model[1].n_heads


def test_each_attention_in_the_models_own_forward_has_a_site(tokens):
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(7, 8)

        def forward(self, tokens, layers=2):
            x = self.embed(tokens)
            for _ in range(layers):
                x = x + (x @ x.mT).softmax(-1) @ x
            return x

    model = Flat().requires_grad_(False)
    assert probes.list_sites(model, "*:z*") == [":z0", ":z1"]
    assert_close(capture(model, tokens, ":v1")[":v1"][:, :, 0], model(tokens, 1))
    with probes.edit(model, ":z1", torch.zeros_like):
        without = model(tokens)
    assert_close(without, model(tokens, 1))


def test_attention_is_listed_in_a_model_that_takes_no_tokens():
    class Pool(nn.Module):
        def weigh(self, x):
            return (x @ x.mT).softmax(-1)

        def forward(self, x):
            return self.weigh(x) @ x

    model = nn.Sequential(nn.Linear(4, 4), Pool())
    assert probes.list_sites(model, "*:z") == probes.list_sites(model, "*:z", torch.randn(2, 3, 4)) == ["1:z"]


def test_a_softmax_that_mixes_no_values_is_no_attention(tokens):
    model = nn.Sequential(nn.Embedding(7, 6), nn.Softmax(-1), nn.Linear(6, 2))
    assert probes.list_sites(model) == ["0", "1", "2"]
    with pytest.raises(ValueError, match="never fired"):
        capture(model, tokens, ":pattern")


def test_an_input_that_is_passed_by_keyword_is_read_and_edited(subjects, tokens):
    subject, layer = subjects("llama"), "model.layers.0"
    found = capture(subject.model, tokens, [f"{layer}.self_attn:input", f"{layer}.input_layernorm"])
    assert_close(*found.values())
    logits = []
    for site in found:
        with probes.edit(subject.model, site, torch.neg):
            logits.append(subject.logits(tokens))
    assert_close(*logits)
    assert not torch.allclose(logits[0], subject.logits(tokens))


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("n_sequences", [1, 6, 10])
def test_a_row_for_each_token_comes_out_by_sequence(tokens, others, time_major, n_sequences):
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.place, self.mix = nn.Embedding(7, 4), nn.Embedding(6, 4), nn.Linear(4, 3)

        def forward(self, tokens):
            x = (self.embed(tokens) + self.place(torch.arange(tokens.shape[1]))).transpose(0, int(time_major))
            return self.mix(x.flatten(0, 1)).unflatten(0, x.shape[:2]).transpose(0, int(time_major))

    model, tokens, others = Flat().requires_grad_(False), tokens[:n_sequences], others[:n_sequences]
    found = capture(model, tokens, ["mix", "place"])
    assert_close(found["mix"], model(tokens))
    assert_close(found["place"], model.place.weight.expand(n_sequences, -1, -1))
    patched = probes.patch(model, tokens, others, ["mix", "place"], positions=1)
    assert_close(patched, model(tokens.where(torch.arange(6) != 1, others)))


def test_heads_that_are_multiplied_as_rows_keep_their_axis(tokens):
    model = transformers.BloomModel(
        transformers.BloomConfig(vocab_size=7, hidden_size=16, n_layer=1, n_head=2)
    )
    sites = [f"h.0.self_attention{suffix}" for suffix in (":pattern", ":v", ":z", ".dense:input")]
    pattern, v, z, merged = capture(model, tokens, sites).values()
    assert_close(z, torch.einsum("bhqk,bkhd->bqhd", pattern, v))
    assert_close(z.flatten(2), merged)


@pytest.mark.parametrize("n_sequences", [1, 6, 7])
def test_a_time_major_site_that_is_longer_than_the_input_comes_out_batch_first(tokens, n_sequences):
    model = nn.Sequential(nn.ConstantPad1d((1, 0), 0), Recurrent(nn.GRU))
    assert_close(capture(model, tokens[:n_sequences], "1.rnn")["1.rnn"], model(tokens[:n_sequences]))


@pytest.mark.parametrize("n_sequences", [1, 6, 10])
def test_a_time_major_module_that_is_called_step_by_step(tokens, others, n_sequences):
    class Stepping(Recurrent):
        def forward(self, tokens):
            outputs, state = [], None
            for column in tokens.split(1, 1):
                output, state = self.read(column, state)
                outputs.append(output)
            return torch.cat(outputs, 1)

    model, tokens, others = Stepping(nn.GRU).requires_grad_(False), tokens[:n_sequences], others[:n_sequences]
    for site in "rnn", "rnn[1]", "rnn:state0":
        assert_close(capture(model, tokens, site)[site], model(tokens))
    patched = probes.patch(model, tokens, others, "rnn", positions=2)
    assert_close(patched, model(tokens).where(torch.arange(6)[:, None] != 2, model(others)))
