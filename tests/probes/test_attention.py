import math

import pandas as pd
import pytest
import torch
import transformers
from torch.testing import assert_close

import probes
from workbench.models.config import EncoderDecoderConfig

PATTERN = "blocks.0.attn.hook_pattern"


@pytest.mark.parametrize("n_roles", [3, 100])
def test_attention_by_role_sums_over_the_keys_of_each_role(n_roles):
    torch.manual_seed(0)
    pattern, roles = torch.rand(2, 3, 4, 50), torch.randint(-1, n_roles + 1, (2, 50))
    expected = [(pattern * (roles == role)[:, None, None]).sum(-1) for role in range(n_roles)]
    assert_close(probes.attention_by_role(pattern, roles, n_roles), torch.stack(expected, -1))


def test_role_attention_is_the_mean_over_real_queries(subject, tokens):
    site, mask = subject.pattern.format(1), torch.arange(6) < (torch.arange(10) % 3 + 4)[:, None]
    table = probes.role_attention(subject.model, tokens, site, mask=mask, batch_size=4).table
    pattern = probes.capture(subject.model, tokens, site, mask=mask)[site]
    for row in table.itertuples():
        shares = (pattern[:, row.head] * (tokens == int(row.role))[:, None]).sum(-1)
        assert row.attention == pytest.approx(shares[mask].mean().item(), abs=1e-6)
        n_seen = (tokens == int(row.role)).cumsum(1)
        assert row.per_token == pytest.approx((shares[mask].sum() / n_seen[mask].sum()).item(), abs=1e-6)


@pytest.mark.parametrize("causal", [True, False])
def test_a_head_with_no_preference_has_the_uniform_shares(transformer, tokens, causal):
    model = transformer(causal=causal).requires_grad_(False)
    model.blocks[0].attn.W_K.zero_()
    mask = torch.arange(6) < (torch.arange(10) % 3 + 4)[:, None]
    table = probes.role_attention(model, tokens, PATTERN, query_roles=tokens % 2, mask=mask).table
    assert table.attention.tolist() == pytest.approx(table.uniform.tolist(), abs=1e-6)


def test_finds_the_planted_sink_and_none_in_an_untrained_model(copier, copy_task):
    sinks = probes.attention_sinks(copier, copy_task[0])
    assert sinks.dominant == "first position"
    assert sinks.table.is_sink.tolist() == [True, False]
    assert probes.attention_sinks(copier.cfg.build(0), copy_task[0]).dominant is None


def test_a_common_role_with_a_larger_excess_does_not_hide_a_sink(copier):
    # The last query gives 35% to position 0 (6% if uniform), and 65% to the four 1s (25%).
    attention = copier.blocks[0].attn
    attention.b_Q[0, 0], attention.W_K[0, :, 0] = 2, 0
    attention.W_K[0, 8, 0], attention.W_K[0, 1, 0] = 20 + math.log(0.35), 20 + math.log(0.65 / 4)
    tokens, last = torch.tensor([[0] * 12 + [1] * 4]), torch.tensor([-100] * 15 + [0])
    head = probes.attention_sinks(copier, tokens, query_roles=last).table.iloc[0]
    assert (head.role, head.is_sink, head.attention) == (
        "first position",
        True,
        pytest.approx(0.35, abs=1e-4),
    )


def test_finds_a_bias_token_beside_the_tokens_that_are_counted(copier):
    attention = copier.blocks[0].attn
    attention.W_K.zero_()
    attention.W_K[0, [1, 3], 0] = 8
    tokens = torch.randint(3, (50, 16), generator=torch.Generator().manual_seed(0))
    tokens[:, 1] = 3
    last = torch.full([16], -100).index_fill(0, torch.tensor(15), 0)
    options = {"roles": tokens, "names": ["0", "1", "2", "bias"], "query_roles": last}
    assert probes.attention_sinks(copier, tokens, **options).dominant is None
    assert probes.attention_sinks(copier, tokens, exclude=["1"], **options).dominant == "bias"


def test_hiding_a_role_equals_masking_its_scores(subjects, tokens):
    for subject, scores in [
        (subjects("ours"), "blocks.0.attn.hook_attn_scores"),
        (subjects("llama"), "model.layers.0.self_attn:scores"),
    ]:
        roles = (torch.arange(6) > 0) * (tokens % 2)
        effect = probes.ablate_roles(
            subject.model, tokens, subject.pattern.format(0), roles, ["a", "b"], tokens, metric="loss"
        )
        with probes.edit(
            subject.model, scores, lambda x, roles=roles: x.masked_fill(roles[:, None, None] == 1, -torch.inf)
        ):
            expected = torch.nn.functional.cross_entropy(subject.logits(tokens).mT, tokens)
        assert effect["b"] == pytest.approx(expected.item(), abs=1e-5)
        assert abs(effect["b"] - effect["intact"]) > 1e-4


def test_a_pattern_is_drawn_with_a_row_per_query(copier, copy_task):
    found = probes.attention_pattern(copier, copy_task[0][0, :3], PATTERN, list("abc"))
    assert_close(torch.tensor(found.plot().data[0].z), torch.tensor([[1.0, 0, 0]] * 3))
    assert "'a' (position 0)" in found.summary()


def test_a_bidirectional_pattern_is_drawn_whole(transformer, tokens):
    figure = probes.attention_pattern(transformer(causal=False), tokens[0], PATTERN, list("abcdef")).plot()
    assert (figure.data[0].z > 0).all()
    assert figure.layout.xaxis.ticktext == tuple("abcdef")


def test_the_tables_of_a_first_layer_without_positions_are_products_of_weights(transformer, tokens):
    model = transformer(positions="none", window=4).requires_grad_(False)
    attention, x = model.blocks[0].attn, model.blocks[0].ln1(model.W_E)
    q, k, v = (x @ getattr(attention, f"W_{n}") + getattr(attention, f"b_{n}")[:, None] for n in "QKV")
    everything = torch.cartesian_prod(*[torch.arange(7)] * 2).repeat(1, 3)
    assert_close(probes.qk_table(model, everything, PATTERN, batch_size=9).values, q @ k.mT / 8**0.5)
    centred = model.W_U - model.W_U.mean(0)
    assert_close(probes.ov_table(model, tokens, PATTERN, batch_size=4).values, v @ attention.W_O @ centred)


def test_the_qk_table_gives_the_pattern_back(subject):
    tokens, site = torch.arange(7)[None], subject.pattern.format(1)
    scores = probes.qk_table(subject.model, tokens, site).values
    assert_close(
        scores.nan_to_num(-torch.inf).softmax(-1), probes.capture(subject.model, tokens, site)[site][0]
    )


def test_the_terms_account_for_all_but_the_last_mlp(subject, tokens):
    site = subject.pattern.format(1)
    assert probes.value_decomposition(subject.model, tokens, site).error > 0.02
    hooked = hasattr(subject.model, "hook_dict")
    with probes.edit(
        subject.model, "blocks.1.hook_mlp_out" if hooked else subject.stream.format("1.mlp"), torch.zeros_like
    ):
        parts = probes.value_decomposition(
            subject.model, tokens, site, queries=[1, -1], classes=[5, 0, 2], batch_size=4
        )
        logits = subject.logits(tokens)
    assert_close(
        parts.contributions.sum(2) + parts.bypass, logits[:, [1, -1]][..., [5, 0, 2]], atol=1e-5, rtol=0
    )


def test_padding_changes_no_part_of_a_decomposition(transformer, tokens):
    model, lengths = transformer(), torch.arange(10) % 3 + 4
    mask = torch.arange(6) < lengths[:, None]
    last = probes.value_decomposition(model, tokens, PATTERN, mask=mask, queries=[-1], batch_size=4)
    assert_close(last.logits[:, 0], model(tokens)[range(10), lengths - 1])
    padded = probes.value_decomposition(model, tokens, PATTERN, mask=(torch.arange(6) < 4).expand(10, -1))
    pd.testing.assert_frame_equal(
        padded.table, probes.value_decomposition(model, tokens[:, :4], PATTERN).table
    )


def test_a_role_contributes_what_zeroing_its_values_removes(tokens):
    size = {"n_layers": 1, "d_model": 16, "n_heads": 2, "d_vocab": 7, "n_ctx": 6, "n_prompts": 3}
    model = EncoderDecoderConfig(**size, device="cpu").build(0).requires_grad_(False)
    parts = probes.value_decomposition(model, tokens, f"decoder.{PATTERN}", tokens % 2, ["even", "odd"])
    with probes.edit(model, "decoder.blocks.0.attn.hook_v", lambda v: v * (tokens % 2 == 0)[..., None, None]):
        without = model(tokens)
    assert_close(parts.contributions[:, :, 1], model(tokens) - without)
    assert parts.error < 1e-6


def test_the_shapes_are_the_planted_values(copier, copy_task):
    tokens = copy_task[0]
    roles = tokens.where(torch.arange(16) == 0, -100)
    parts = probes.value_decomposition(copier, tokens, PATTERN, roles)
    # The heads' mean attention on position 0 is (1 + 1/16) / 2 at the last query.
    assert_close(parts.shapes[-1], 5 * torch.eye(4) / ((1 + 1 / 16) / 2))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m, x: probes.role_attention(m, x, "blocks.0.attn.hook_z"), "not an attention pattern"),
        (lambda m, x: probes.role_attention(m, x, roles=x[:, :3]), "cover 3 positions"),
        (lambda m, x: probes.role_attention(m, x, names=["a"]), "names does not cover"),
        (
            lambda m, x: probes.role_attention(torch.nn.Sequential(torch.nn.Embedding(4, 2)), x),
            "no attention",
        ),
        (lambda m, x: probes.ov_table(m, x, PATTERN, class_names=["a"]), "class_names does not cover"),
        (lambda m, x: probes.attention_sinks(m, x, exclude=["nine"]), "no such role"),
        (lambda m, x: probes.attention_pattern(m, x, PATTERN), "one sequence"),
        (lambda m, x: probes.attention_pattern(m, x[0], PATTERN, ["a"]), "16 key labels"),
        (lambda m, x: probes.value_decomposition(m, x, PATTERN, classes=[4]), "from 0 to 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(copier, copy_task, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(copier, copy_task[0])


@pytest.mark.parametrize(
    ("kind", "settings", "adds_up"),
    [
        ("GPTNeoX", {}, True),
        ("GPTNeo", {"attention_types": [[["global"], 1]]}, True),
        ("OPT", {"ffn_dim": 8}, True),
        ("Gemma3Text", {"num_key_value_heads": 2, "head_dim": 8}, False),
        ("Olmo2", {}, False),
        ("Granite", {"residual_multiplier": 0.5}, False),
    ],
)
def test_a_decomposition_adds_up_or_is_refused(tokens, kind, settings, adds_up):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": 7, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = getattr(transformers, f"{kind}Config")(**sizes, **ids, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.zero_() if "mlp" in name or ".fc" in name else weight.normal_(std=0.3)
    (site,) = probes.list_sites(model, "*:pattern")
    if adds_up:
        assert probes.value_decomposition(model, tokens, site).error < 1e-4
        return
    for instrument in probes.value_decomposition, probes.ov_table:
        with pytest.raises(ValueError, match="a norm, a gate or a factor"):
            instrument(model, tokens, site)
