"""Path patching, against hooks written by hand, and on models of every make."""

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import probes
from benchmarks.circuits import by_hooks, written

SMALL = {"vocab_size": 7, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "intermediate_size": 24}
SMALL |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
NODES = [["embed", "pos"], ["L0H0", "L0H1"], ["L0MLP"], ["L1H0", "L1H1"], ["L1MLP"], ["logits"]]


def edges():
    for depth, receivers in enumerate(NODES):
        for sender in (name for earlier in NODES[:depth] for name in earlier):
            yield from ((sender, name, x) for name in receivers for x in ("qkv" if "H" in name else [""]))


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        weight.copy_(0.4 * torch.randn(weight.shape, generator=generator))
    return model.eval()


def hugging_face(kind, **settings):
    config = getattr(transformers, f"{kind}Config")(**SMALL | settings)
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize("split", [False, True])
def test_every_edge_equals_a_hook_on_transformer_lens(subjects, tokens, others, split, monkeypatch):
    model, expected = subjects("classic").model, {}
    with monkeypatch.context() as patch, torch.no_grad():
        flags = "use_attn_result", "use_split_qkv_input", "use_hook_mlp_in"
        for flag in flags:
            patch.setattr(model.cfg, flag, True)
        before, after = model.run_with_cache(tokens)[1], model.run_with_cache(others)[1]
        for sender, receiver, letter in list(edges())[:: 5 if split else 1]:
            change = written(after, sender) - written(before, sender)
            expected[sender, receiver, letter] = by_hooks(model, tokens, change, receiver, letter)
    for flag in flags * split:
        monkeypatch.setattr(model.cfg, flag, True)
    for edge, logits in expected.items():
        assert_close(probes.patch_path(model, tokens, others, *edge), logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("positions", ["learned", "rotary", "alibi"])
@pytest.mark.parametrize("letter", "qkv")
def test_one_input_of_one_head_is_patched(transformer, tokens, others, positions, letter):
    model, sites = transformer(positions=positions), ["blocks.0.attn.hook_result", "blocks.0.hook_resid_post"]
    (ours, stream), (theirs, _) = (
        probes.capture(model, x, sites, store=False).values() for x in (tokens, others)
    )
    block = model.blocks[1]
    projected = block.attn.queries_keys_values(block.ln1(stream + (theirs - ours)[:, :, 1]))[
        "qkv".index(letter)
    ]
    with probes.edit(
        model, f"blocks.1.attn.hook_{letter}", lambda x: torch.cat([projected[:, :, :1], x[:, :, 1:]], 2)
    ):
        expected = model(tokens)
    assert not expected.allclose(model(tokens), atol=1e-4)
    assert_close(
        probes.patch_path(model, tokens, others, "L0H1", "L1H0", letter), expected, atol=1e-5, rtol=0
    )


def test_all_of_a_first_heads_inputs_patch_the_head(subject, tokens, others):
    expected = probes.patch(subject.model, tokens, others, subject.z.format(0), heads=1)
    assert_close(
        probes.patch_path(subject.model, tokens, others, "embed", "L0H1"), expected, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("GPTNeoX", {}),
        ("Bloom", {}),
        ("OPT", {"ffn_dim": 8}),
        ("Falcon", {}),
        ("Qwen3", {"num_key_value_heads": 1}),
    ],
)
def test_other_families_of_hugging_face(kind, settings, tokens, others):
    model = hugging_face(kind, **settings)
    expected = probes.patch(model, tokens, others, probes.list_sites(model, "*:z")[0], heads=1)
    assert_close(probes.patch_path(model, tokens, others, "embed", "L0H1"), expected, atol=1e-4, rtol=0)


class KeysFirst(nn.Module):
    """Written with einsum, the keys before the queries, and a stream that grows in place."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(7, 8), nn.Linear(8, 7)
        self.W, self.W_O = nn.Parameter(torch.empty(3, 2, 8, 4)), nn.Parameter(torch.empty(2, 4, 8))

    def forward(self, tokens, asking=None):
        x = self.embed(tokens)
        q = torch.einsum("bpm,hmd->bhpd", x if asking is None else self.embed(asking), self.W[0])
        k, v = (torch.einsum("bpm,hmd->bhpd", x, W) for W in self.W[1:])
        q = torch.stack([q[:, 0], torch.einsum("bpm,md->bpd", x, self.W[0, 1])], 1)
        z = torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhkd,bhqd->bhqk", k, q).softmax(-1), v)
        x += torch.einsum("bhqd,hdm->bqm", z, self.W_O)
        return self.out(x)


def test_queries_are_told_from_keys_in_a_plain_module(tokens, others):
    model = randomised(KeysFirst())
    assert_close(probes.patch_path(model, tokens, others, "embed", "L0H0", "q"), model(tokens, others))


class Torchs(nn.Module):
    """Time-major, with no mask, and every token sees every other."""

    def __init__(self, norm_first=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 8), nn.Linear(8, 7)
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, norm_first=norm_first)

    def forward(self, tokens):
        return self.head(self.layer(self.embed(tokens.T))).transpose(0, 1)


@pytest.mark.parametrize("n", [1, 6, 10])
def test_torchs_own_layer_at_any_batch_size(tokens, others, n):
    model = randomised(Torchs())
    expected = probes.patch(model, tokens[:n], others[:n], "layer.self_attn:z", heads=0)
    assert_close(probes.patch_path(model, tokens[:n], others[:n], "embed", "L0H0"), expected)


@pytest.mark.parametrize("left", [False, True])
def test_a_padded_pair_gives_what_it_gives_alone(subject, left, tokens, others):
    assert_as_alone(subject.model, left, tokens, others)


def test_a_model_that_reads_padding_runs_without_it(tokens, others):
    assert_as_alone(randomised(Torchs()), True, tokens, others)


def assert_as_alone(model, left, tokens, others):
    mask = torch.arange(6) < torch.tensor([3, 6, 4, 3, 1])[:, None]
    mask = mask.flip(1) if left else mask
    base, source = tokens[:5] * mask, others[:5] * mask
    found = probes.patch_path(model, base, source, "embed", "L0H1", "k", mask=mask)
    for row, real in enumerate(mask):
        alone = probes.patch_path(model, base[row, real][None], source[row, real][None], "embed", "L0H1", "k")
        assert_close(found[row, real], alone[0], atol=1e-4, rtol=0)


def test_nothing_is_patched_where_a_shorter_source_is_padding(tokens, others):
    model, source = (
        hugging_face("GPT2"),
        {"input_ids": others, "attention_mask": (torch.arange(6) > 1).expand(10, -1)},
    )
    found, intact = probes.patch_path(model, tokens, source, "embed", "logits"), model(tokens).logits
    assert_close(found[:, :2], intact[:, :2])
    assert not found[:, 2:].allclose(intact[:, 2:], atol=1e-2)


class NoAttention(Torchs):
    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(8, 8), nn.Tanh())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Torchs(norm_first=False), "a norm, a gate"),
        (lambda: hugging_face("Gemma2", num_key_value_heads=1, head_dim=8), "do not follow from the sum"),
        (NoAttention, "no softmax attention"),
    ],
)
def test_a_stream_that_is_not_additive_is_refused(make, cause, tokens, others):
    model = randomised(make())
    with pytest.raises(ValueError, match=f"additive residual stream.*{cause}"):
        probes.patch_path(model, tokens, others, "embed", "logits")
    with pytest.raises(ValueError, match=f"additive residual stream.*{cause}"):
        probes.find_circuit(model, tokens, others)


@pytest.mark.parametrize(
    ("edge", "cause"),
    [
        (("L2H0", "logits"), "no node 'L2H0'; its nodes are embed, pos, L0H0"),
        (("L1H0", "L0H0", "q"), "L0H0 does not read L1H0"),
        (("L0H0", "L0H1", "q"), "does not read"),
        (("embed", "L0MLP", "k"), "only a head"),
        (("embed", "L0H0", "key"), "'q', 'k' or 'v'"),
    ],
)
def test_an_edge_that_does_not_exist_is_refused(transformer, tokens, others, edge, cause):
    with pytest.raises(ValueError, match=cause):
        probes.patch_path(transformer(), tokens, others, *edge)
