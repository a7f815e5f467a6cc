"""Which outputs a causal test scores, and against what. The oracles are plain forward passes."""

import gc

import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import probes
from workbench.task import Batch

PRE, POST, Z = "blocks.0.hook_resid_pre", "blocks.0.hook_resid_post", "blocks.0.attn.hook_z"
PATTERN, CODE = "blocks.0.attn.hook_pattern", torch.eye(48)[4:8]
TESTS = {
    "ablate": lambda m, x, **k: probes.ablate(m, x, POST, **k),
    "heads": lambda m, x, **k: probes.ablate_heads(m, x, **k),
    "roles": lambda m, x, **k: probes.ablate_roles(m, x, **k),
    "steer": lambda m, x, **k: probes.steer(m, x, POST, 2 * CODE[0], **k),
    "swap": lambda m, x, **k: probes.swap_subspace(m, x, x, POST, CODE, **k),
    "erase": lambda m, x, **k: probes.erase(
        m, x, POST, getattr(x, "tokens", x), held_out=torch.arange(200) < 100, **k
    ),
}


def first(tokens):
    return tokens[:, :1].expand_as(tokens).clone()


def right_mask(tokens):
    n, length = tokens.shape
    return torch.arange(length) < (length - torch.arange(n) % 4)[:, None]


def to_left(values, mask):
    return torch.stack([row.roll(int((~real).sum())) for row, real in zip(values, mask, strict=True)])


@pytest.mark.parametrize("test", TESTS)
def test_a_batch_brings_its_targets_and_padding_is_not_scored(copier, copy_task, test):
    tokens = copy_task[0]
    mask, targets = right_mask(tokens), first(tokens)
    targets[:, :4], targets[:, 4], targets[~mask] = (targets[:, :4] + 1) % 4, -100, 99
    effect = TESTS[test](copier, Batch(tokens, targets, mask=mask))
    # Of 14.5 real tokens a sequence, one has no target and four have a wrong one.
    assert effect["intact"] == pytest.approx(9.5 / 13.5)
    assert "takes accuracy over all positions with a target from" in effect.summary()
    given = TESTS[test](copier, tokens, targets=targets, mask=mask)
    pd.testing.assert_frame_equal(given.table, effect.table)


@pytest.mark.parametrize("test", TESTS)
def test_without_targets_the_score_is_called_agreement(copier, copy_task, test):
    summary = TESTS[test](copier, copy_task[0]).summary()
    assert "agreement with the intact model" in summary and "over all positions" in summary
    assert "accuracy" not in summary


@pytest.mark.parametrize("test", TESTS)
def test_an_edit_at_each_last_token_is_scored_there(copier, copy_task, test):
    tokens = copy_task[0]
    mask = right_mask(tokens)
    batch = Batch(tokens, first(tokens), mask=mask)
    effect, everywhere = (TESTS[test](copier, batch, positions=-1, output=o) for o in ("edited", None))
    for condition, predicted in effect.predictions.items():
        if condition != "random":
            n = len(predicted)
            right = predicted == tokens[:n, :1]
            assert effect[condition] == pytest.approx(right[range(n), mask[:n].sum(1) - 1].float().mean())
            assert everywhere[condition] == pytest.approx(right[mask[:n]].float().mean())
    assert effect.table.elsewhere.eq(1).all() and "at the edited positions" in effect.summary()


def test_labels_or_a_shift_at_one_position_are_an_edit_there(copier, copy_task):
    tokens = copy_task[0]
    labels = first(tokens).where(torch.arange(16) == 15, -100)
    assert probes.erase(copier, tokens, POST, labels)["edited"] < 0.45
    shift = torch.zeros(1, 16, 48).index_copy(1, torch.tensor([3]), 2 * CODE[None, :1])
    assert probes.steer(copier, tokens, POST, shift)["edited"] == (tokens[:, 0] == 0).double().mean()


def test_an_edit_where_nothing_is_scored_shows_in_the_other_answers(copier, copy_task):
    tokens = copy_task[0]
    batch = Batch(tokens, first(tokens).where(torch.arange(16) > 7, -100))
    effect = probes.ablate(copier, batch, PRE, positions=0)
    assert effect["edited"] < 0.4 and "elsewhere" not in effect.table
    chosen = probes.ablate(copier, batch, PRE, positions=0, output=-1)
    assert chosen["edited"] == effect["edited"] and "at the last position" in chosen.summary()
    with pytest.raises(ValueError, match="nothing to score at position 2"):
        probes.ablate(copier, batch, PRE, positions=0, output=2)


def test_a_function_gets_targets_that_mark_the_padding(copier, copy_task):
    tokens = copy_task[0]
    effect = probes.ablate(
        copier, tokens, Z, tokens, mask=right_mask(tokens), metric=lambda _, t: (t != -100).sum(1)
    )
    assert effect["edited"] == 14.5


@pytest.mark.parametrize("method", ["zero", "mean", "resample"])
@pytest.mark.parametrize("site", [Z, PATTERN, "blocks.0.attn.hook_attn_scores"])
@pytest.mark.parametrize("causal", [True, False])
def test_ablation_does_not_depend_on_the_padding(transformer, tokens, others, method, site, causal):
    model, mask = transformer(positions="none", causal=causal), right_mask(tokens)
    right = Batch(tokens, others, mask=mask)
    moved = (to_left(x, mask) for x in (tokens.where(mask, others), others, mask))
    left = Batch(
        **{k: nn.functional.pad(x, (2, 0)) for k, x in zip(("tokens", "targets", "mask"), moved, strict=True)}
    )
    tables = [
        probes.ablate(model, batch, site, method=method, metric="loss", batch_size=size).table
        for batch, size in ((right, None), (left, 3))
    ]
    pd.testing.assert_frame_equal(*tables, atol=1e-5)
    assert abs(tables[0].score.diff()[1]) > 1e-5


def test_resampling_leaves_no_activations_for_the_collector(transformer, tokens):
    def alive():
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    model = transformer()
    probes.ablate(model, tokens, Z, method="resample")
    gc.collect()
    gc.disable()
    try:
        before = alive()
        probes.ablate_heads(model, tokens, method="resample")
        assert alive() == before
    finally:
        gc.enable()


def test_a_sweep_patches_each_sequences_own_last_token(copier, copy_task):
    mask = right_mask(copy_task[0])
    base, source = (Batch(x * mask, first(x), mask=mask) for x in copy_task)
    found = probes.patch_sweep(copier, base, source, POST, positions=[-1, 2, -2], metric="accuracy")
    assert dict(zip(found.table.position, found.table.score, strict=True)) == {2: 0, -2: 0, -1: 1}
    assert found.summary().endswith(
        "position -1 recovers the most: 100% of the accuracy at the last position"
    )
    prefixes = probes.patch_sweep(copier, base, source, [PRE, POST], by="prefix", positions=[0, -2, -1])
    assert prefixes.summary().endswith(": 1, up to position -1")


@pytest.mark.parametrize("output", [-1, None])
def test_a_sweep_leaves_out_pairs_without_a_target(copier, copy_task, output):
    targets = first(copy_task[1]).where((torch.arange(200) % 2 == 0)[:, None], -100)
    for given in (targets, targets[:, -1]) if output else (targets,):
        found = probes.patch_sweep(copier, *copy_task, PRE, metric="accuracy", targets=given, output=output)
        assert found.scores[0, 0] == found.source.mean() == 1
        assert found.pairs.tolist() == list(range(0, 200, 2))
    own = probes.patch_sweep(copier, *copy_task, PRE, metric="accuracy", output=output)
    assert "agreement with the intact model on the source" in own.summary()


def test_a_shorter_sources_padding_is_neither_copied_nor_scored(transformer, tokens, others):
    model, mask = transformer(), right_mask(tokens).flip(1)
    found = []
    for padding in (0, 5):
        source = {"tokens": others.where(mask, padding), "mask": mask}
        swapped = probes.swap_subspace(model, tokens, source, PRE, torch.eye(16), metric="loss")
        swept = probes.patch_sweep(model, tokens, source, PRE, output=None)
        found.append([probes.patch(model, tokens, source, PRE), swapped["edited"], swept.patched])
    assert_close(*found)
    assert_close(found[0][0][0], model(others)[0])


def test_a_sweep_refuses_equal_answers_before_it_patches(copier, copy_task, monkeypatch):
    monkeypatch.setattr("probes.causal.patching._by_hooks", lambda *_: pytest.fail("it swept"))
    with pytest.raises(ValueError, match="same answers"):
        probes.patch_sweep(copier, copy_task[0], first(copy_task[0]), by="prefix", batch_size=64)


def test_an_encoder_decoder_is_scored_at_its_decoders_tokens(tokens, others):
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    config = T5Config(vocab_size=7, d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model, mask = T5ForConditionalGeneration(config).eval(), right_mask(tokens)
    inputs = {"input_ids": tokens, "attention_mask": mask.roll(1, 0)}
    inputs |= {"decoder_input_ids": others, "decoder_attention_mask": mask}
    losses = nn.functional.cross_entropy(model(**inputs).logits.mT, tokens, reduction="none").detach()
    expected = {"decoder.block.0": losses[range(10), mask.sum(1) - 1], "encoder.block.0": losses[mask]}
    for site, scored in expected.items():
        effect = probes.ablate(model, inputs, site, tokens, positions=-1, metric="loss")
        assert effect["intact"] == pytest.approx(scored.mean().item(), abs=1e-5)


class Ending(nn.Module):
    def __init__(self, layer, finish=lambda y: y):
        super().__init__()
        self.embed, self.layer, self.finish = nn.Embedding(7, 8), layer, finish

    def forward(self, tokens):
        return self.finish(self.layer(self.embed(tokens)))


def headless_gpt2():
    from transformers import GPT2Config, GPT2Model

    return GPT2Model(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=7, bos_token_id=0, eos_token_id=0))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Ending(nn.Linear(8, 1)), "one number"),
        (lambda: Ending(nn.Linear(8, 1), lambda y: y[..., 0].sigmoid()), "one number"),
        (lambda: Ending(nn.Linear(8, 1), lambda y: y[:, -1, 0]), "one number"),
        (lambda: Ending(nn.LSTM(8, 9, batch_first=True)), "no head"),
        (lambda: Ending(nn.GRU(8, 9, batch_first=True), lambda y: y[0].mean(1)), "no head"),
        (lambda: Ending(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=True)), "no head"),
        (headless_gpt2, "no head"),
    ],
)
def test_a_model_without_class_logits_needs_a_metric(tokens, others, build, cause):
    model = build()
    site = "embed" if isinstance(model, Ending) else "wte"
    with pytest.raises(ValueError, match=f"{cause}.*pass metric="):
        probes.ablate(model, tokens, site)
    with pytest.raises(ValueError, match=cause):
        probes.patch_sweep(model, tokens, others, site)
    effect = probes.ablate(
        model, tokens, site, method="zero", metric=lambda y, _: y.reshape(len(y), -1)[:, -1]
    )
    assert effect["edited"] != effect["intact"]


def test_a_head_as_wide_as_the_stream_is_a_head_and_a_classifier_takes_a_batch(tokens):
    model = Ending(nn.Linear(8, 8), lambda y: y[:, -1])
    assert probes.ablate(model, tokens, "embed")["intact"] == 1
    effect = probes.ablate(model, Batch(tokens, tokens[:, :1]), "embed", positions=-1, metric="loss")
    assert_close(
        effect["intact"], nn.functional.cross_entropy(model(tokens), tokens[:, 0]).item(), atol=1e-5, rtol=0
    )
