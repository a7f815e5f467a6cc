"""Checkpoints are checked against a forward pass written out here, and against Hugging Face's."""

import collections
import json
from importlib.metadata import version

import pytest
import torch
import torch.nn.functional as F
import transformer_lens
from safetensors.torch import save_file
from transformers import GPT2Config, GPT2ForTokenClassification, GPT2LMHeadModel

import workbench as wb

TOKENS = torch.randint(7, (5, 9), generator=torch.Generator().manual_seed(0))


def classic(norm=True, mlp=True):
    shapes = {"embed.W_E": (7, 12), "pos_embed.W_pos": (9, 12), "unembed.W_U": (12, 4), "unembed.b_U": (4,)}
    norms = ["ln_final"]
    for block in ("blocks.0", "blocks.1"):
        shapes |= {f"{block}.attn.W_{x}": (3, 12, 6) for x in "QKV"} | {
            f"{block}.attn.b_{x}": (3, 6) for x in "QKV"
        }
        shapes |= {f"{block}.attn.W_O": (3, 6, 12), f"{block}.attn.b_O": (12,)}
        norms += [f"{block}.ln1", f"{block}.ln2"][: 1 + mlp]
        if mlp:
            sizes = {"W_in": (12, 20), "b_in": (20,), "W_out": (20, 12), "b_out": (12,)}
            shapes |= {f"{block}.mlp.{name}": size for name, size in sizes.items()}
    shapes |= {f"{name}.{part}": (12,) for name in norms for part in "wb" if norm}
    generator = torch.Generator().manual_seed(1)
    state = {name: 0.4 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    buffers = {"mask": torch.ones(9, 9).tril().bool(), "IGNORE": torch.tensor(-1e5)}
    return state | {f"blocks.{n}.attn.{name}": x.clone() for n in range(2) for name, x in buffers.items()}


def written_out(state, causal=True, activation=F.relu):
    def norm(x, name):
        return F.layer_norm(x, [12], state[f"{name}.w"], state[f"{name}.b"]) if f"{name}.w" in state else x

    x = state["embed.W_E"][TOKENS] + state["pos_embed.W_pos"]
    for block in ("blocks.0", "blocks.1"):
        w = {name.rpartition(".")[2]: value for name, value in state.items() if name.startswith(block)}
        q, k, v = (norm(x, f"{block}.ln1")[:, None] @ w[f"W_{n}"] + w[f"b_{n}"][:, None] for n in "QKV")
        z = F.scaled_dot_product_attention(q, k, v, attn_mask=w["mask"] if causal else None)
        x = x + (z @ w["W_O"]).sum(1) + w["b_O"]
        if "W_in" in w:
            x = x + activation(norm(x, f"{block}.ln2") @ w["W_in"] + w["b_in"]) @ w["W_out"] + w["b_out"]
    return norm(x, "ln_final") @ state["unembed.W_U"] + state["unembed.b_U"]


def agrees(model, logits):
    return model(TOKENS).allclose(logits.float(), atol=1e-4)


@pytest.mark.parametrize("norm", [True, False])
@pytest.mark.parametrize("mlp", [True, False])
def test_sizes_are_inferred_and_norms_folded(norm, mlp, tmp_path):
    torch.save(state := classic(norm, mlp), tmp_path / "model.pt")
    assert agrees(wb.import_model(tmp_path / "model.pt", device="cpu"), written_out(state))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"model": state, "step": 3, "optimizer": {"m": torch.ones(1), "v": torch.ones(1)}},
        lambda state: {"run": {"state_dict": collections.OrderedDict(state)}},
        lambda state: {f"module.{name}": x for name, x in state.items()},
    ],
)
def test_a_state_dict_is_found_under_a_key_or_a_prefix(wrap, tmp_path):
    torch.save(wrap(classic()), tmp_path / "model.PTH")
    assert agrees(wb.import_model(str(tmp_path / "model.PTH"), device="cpu"), written_out(classic()))


def test_keywords_replace_what_is_assumed_and_only_the_rest_is_printed(tmp_path, capsys):
    save_file(classic(), tmp_path / "model.safetensors")
    model = wb.import_model(tmp_path / "model.safetensors", causal=False, device="cpu")
    assert agrees(model, written_out(classic(), causal=False))
    printed = capsys.readouterr().out
    assert "act_fn='relu'" in printed
    assert "causal" not in printed
    assert "norm" not in printed


def test_a_config_beside_the_tensors_is_believed(capsys):
    config = {"attention_dir": "bidirectional", "act_fn": "gelu", "use_attn_scale": True}
    model = wb.import_model({"model": classic(), "config": config}, device="cpu")
    assert agrees(model, written_out(classic(), causal=False, activation=F.gelu))
    assert not capsys.readouterr().out


def test_folded_norms_are_recognised_by_their_centred_weights():
    folded = wb.import_model(classic(), device="cpu").state_dict()
    readers = [name for name in folded if name.endswith(("W_Q", "W_K", "W_V", "W_in", "W_U"))]
    centred = folded | {name: folded[name] - folded[name].mean(-2, keepdim=True) for name in readers}
    assert agrees(wb.import_model(centred, device="cpu"), written_out(classic()))
    assert agrees(wb.import_model(folded, norm=True, device="cpu"), written_out(classic()))


def test_a_window_is_read_from_the_mask():
    state = {name: x.triu(-2) if name.endswith("mask") else x for name, x in classic().items()}
    assert agrees(wb.import_model(state, device="cpu"), written_out(state))


@pytest.mark.skipif(not version("transformer-lens").startswith("3."), reason="needs TransformerLens 3")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"positional_embedding_type": "rotary"},
        {"positional_embedding_type": "rotary", "rotary_adjacent_pairs": True},
        {"normalization_type": "LN"},
    ],
)
def test_upstreams_own_state_dict(settings):
    sizes = {"n_layers": 2, "d_model": 12, "d_head": 6, "n_ctx": 9, "d_vocab": 7, "act_fn": "relu"}
    config = transformer_lens.HookedTransformerConfig(**sizes, **settings, seed=0, device="cpu")
    upstream = transformer_lens.HookedTransformer(config)
    assert agrees(wb.import_model(upstream.state_dict(), device="cpu"), upstream(TOKENS))
    before = upstream(TOKENS).log_softmax(-1)
    upstream.process_weights_()
    after = wb.import_model(upstream.state_dict(), device="cpu")(TOKENS).log_softmax(-1)
    assert after.allclose(before, atol=1e-4)


def test_a_live_upstream_model():
    ours = wb.import_model(classic(), device="cpu")
    assert agrees(wb.import_model(wb.to_upstream(ours), device="cpu"), written_out(classic()))


def gpt2(kind=GPT2LMHeadModel, **settings):
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 12, "n_head": 3, "vocab_size": 7, "n_positions": 9}
    model = kind(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **settings)).eval()
    for weight in model.parameters():
        weight.detach().normal_(std=0.4)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": False, "n_inner": 10, "activation_function": "relu"},
        {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_weights": False},
    ],
)
def test_a_gpt2_folder_file_or_model(settings, tmp_path, capsys):
    model = gpt2(**settings)
    model.save_pretrained(tmp_path)
    for source in (tmp_path, tmp_path / "model.safetensors", model):
        assert agrees(wb.import_model(source, device="cpu"), model(TOKENS).logits)
    assert not capsys.readouterr().out


class NeedsCode:
    def __reduce__(self):
        return print, ("the code ran",)


def without(*names):
    return {name: x for name, x in classic().items() if name not in names}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (without("blocks.1.attn.W_O"), "missing tensors: blocks.1.attn.W_O; "),
        (without("blocks.0.ln1.b"), "missing tensors: blocks.0.ln1.b"),
        (without("pos_embed.W_pos"), "pass positions="),
        (without("embed.W_E"), "embed.W_E is missing"),
        (classic() | {"blocks.0.mlp.W_gate": torch.ones(12, 20)}, "unknown tensors: blocks.0.mlp.W_gate"),
        (classic() | {"blocks.1.attn.b_O": torch.ones(5)}, r"b_O has shape \[5\], not \[12\]"),
        (classic() | {"unembed.b_U": torch.ones(4) / 0}, "NaN or infinity"),
        ({"first": classic(), "last": classic()}, "first, last.*key="),
        ({"model": classic(), "config": {"act_fn": "solu"}}, "act_fn='solu'"),
        ({"model": classic(), "extra": NeedsCode()}, "needs code"),
        (torch.nn.Linear(2, 2), "needs code.*state_dict"),
        (torch.ones(3), "no state dict"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_gets_one_line(content, cause, tmp_path, capsys):
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(wb.InputError, match=f"model.pt: .*{cause}") as refusal:
        wb.import_model(tmp_path / "model.pt")
    assert "\n" not in str(refusal.value)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: b"version 1\noid 3"])
def test_a_damaged_file_is_named(name, damage, tmp_path):
    path = tmp_path / name
    (torch.save if name.endswith("pt") else save_file)(classic(), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(wb.InputError, match=f"{name}: the file is damaged"):
        wb.import_model(path)


def test_a_folder_that_is_no_whole_gpt2_is_refused(tmp_path):
    gpt2(GPT2ForTokenClassification).save_pretrained(tmp_path)
    with pytest.raises(wb.InputError, match=r"unknown tensors: classifier\.bias"):
        wb.import_model(tmp_path)
    gpt2().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for change, cause in (({"n_layer": 3}, "missing tensors: blocks.2"), ({"model_type": "llama"}, "llama")):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(wb.InputError, match=cause):
            wb.import_model(tmp_path)


def test_a_setting_of_none_in_the_config_is_left_open():
    config = {"attn_scale": None, "n_layers": None, "attention_dir": None}
    model = wb.import_model({"model": classic(), "config": config}, device="cpu")
    assert model(TOKENS).allclose(written_out(classic()), atol=1e-4)
