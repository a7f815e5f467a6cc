import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import probes
from workbench.models.gru import GRUConfig
from workbench.task import Batch

PRE, POST, Z = "blocks.0.hook_resid_pre", "blocks.0.hook_resid_post", "blocks.0.attn.hook_z"


def first_logit(logits, targets):
    return logits[..., 0].reshape(len(logits), -1).mean(1)


def patched_by_hand(model, base, source, site, where, **options):
    """The oracle: TransformerLens's own hooks, and a whole forward pass."""
    theirs = model.run_with_cache(source, names_filter=site, **options)[1][site]

    def hook(activation, hook):
        activation[where] = theirs[where]

    with torch.no_grad():
        return model.run_with_hooks(base, fwd_hooks=[(site, hook)], **options)


def test_patching_a_whole_stream_gives_the_sources_logits(subject, tokens, others):
    site = subject.stream.format(0)
    assert_close(probes.patch(subject.model, tokens, others, site, batch_size=4), subject.logits(others))
    recovery = probes.patch_sweep(
        subject.model, tokens, others, subject.stream.format("*"), by="prefix", metric=first_logit
    ).recovery
    assert_close(recovery[:, -1], torch.ones(2))
    assert not recovery[1, :-1].abs().max() > 1e-4


@pytest.mark.parametrize("output", [-1, 2, None])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"positions": "rotary"},
        {"positions": "alibi", "d_mlp": 0},
        {"positions": "none"},
        {"window": 2},
        {"causal": False},
    ],
    ids=str,
)
def test_a_sweep_that_skips_work_equals_whole_passes(transformer, tokens, others, settings, output):
    model, sites = transformer(**settings), [POST, "blocks.1.hook_resid_post", PRE, "blocks.1.hook_resid_pre"]
    found = probes.patch_sweep(
        model, tokens, others, sites, metric=first_logit, output=output, batch_size=7 if output else None
    )
    for (number, site), position in itertools.product(enumerate(sites), range(6)):
        logits = patched_by_hand(model, tokens, others, site, (slice(None), position))
        assert_close(
            found.patched[number, position],
            first_logit(logits if output is None else logits[:, output], None),
        )


@pytest.mark.parametrize(
    ("by", "site", "where"),
    [
        ("prefix", "blocks.1.hook_resid_pre", lambda step: (slice(None), slice(step + 1))),
        ("position", "blocks.0.mlp.hook_post", lambda step: (slice(None), step)),
        ("position", "blocks.0.attn.hook_pattern", lambda step: (slice(None), slice(None), step)),
        ("head", "blocks.1.attn.hook_v", lambda step: (slice(None), slice(None), step)),
        ("head", "blocks.0.attn.hook_pattern", lambda step: (slice(None), step)),
        ("layer", "blocks.1.hook_attn_out", lambda step: slice(None)),
        ("position", "hook_embed", lambda step: (slice(None), step)),
    ],
)
def test_every_kind_of_sweep_equals_patching_by_hand_on_padded_input(
    transformer, tokens, others, by, site, where
):
    model, lengths = transformer(causal=False), torch.arange(10) % 3 + 4
    mask = torch.arange(6) < lengths[:, None]
    others = others.where(mask, tokens)
    found = probes.patch_sweep(model, tokens, others, site, by=by, metric=first_logit, mask=mask)
    for step, scores in enumerate(found.patched[0]):
        logits = patched_by_hand(model, tokens, others, site, where(step), mask=mask)
        assert_close(scores, logits[range(10), lengths - 1, 0])


@pytest.mark.parametrize("site", ["blocks.1.hook_resid_pre", "blocks.1.hook_resid_post"])
def test_a_sweep_can_start_at_a_late_layer_and_leaves_no_hook_if_its_metric_fails(
    transformer, tokens, others, site
):
    model = transformer()
    with pytest.raises(ZeroDivisionError):
        probes.patch_sweep(model, tokens, others, site, metric=lambda *_: 1 / 0)
    found = probes.patch_sweep(model, tokens, others, site, metric=first_logit, positions=[2, 5])
    for scores, position in zip(found.patched[0], [2, 5], strict=True):
        assert_close(scores, patched_by_hand(model, tokens, others, site, (slice(None), position))[:, -1, 0])


def test_a_sweep_respects_the_users_hooks(transformer, tokens, others):
    model = transformer()
    model.add_perma_hook("blocks.1.hook_attn_out", lambda x, hook: x * torch.arange(6.0)[:, None])
    found = probes.patch_sweep(model, tokens, others, PRE, metric=first_logit, positions=[3])
    assert_close(found.patched[0, 0], patched_by_hand(model, tokens, others, PRE, (slice(None), 3))[:, -1, 0])


def test_patching_one_state_of_a_recurrence_splices_the_inputs(tokens, others):
    model = GRUConfig(d_vocab=7, d_model=8, device="cpu").build(0)
    found = probes.patch_sweep(model, tokens, others, "layers.0.hook_state", metric=first_logit)
    for step in range(6):
        spliced = torch.cat([others[:, : step + 1], tokens[:, step + 1 :]], 1)
        assert_close(found.patched[0, step], model(spliced)[:, -1, 0])


def test_a_patch_reaches_only_its_heads_and_each_sequences_own_last_token(transformer, tokens, others):
    model, lengths = transformer(), torch.arange(10) % 3 + 4
    mask = torch.arange(6) < lengths[:, None]
    others = others.where(mask, tokens)
    found = probes.patch(model, tokens, others, Z, positions=-1, heads=1, mask=mask, batch_size=4)
    assert_close(found, patched_by_hand(model, tokens, others, Z, (range(10), lengths - 1, 1), mask=mask))


def test_sweeps_find_the_planted_path(copier, copy_task):
    by_position = probes.patch_sweep(copier, *copy_task, [PRE, POST])
    assert_close(by_position.recovery, torch.eye(16)[[0, 15]])
    assert_close(torch.tensor(by_position.table.recovery.to_numpy()).float(), by_position.recovery.flatten())
    assert_close(probes.patch_sweep(copier, *copy_task, Z, by="head").recovery, torch.tensor([[1.0, 0]]))


def test_a_sweep_scores_the_logit_difference_and_names_the_shortest_prefix(copier, copy_task):
    found = probes.patch_sweep(copier, *copy_task, [PRE, POST], by="prefix")
    assert (found.base.mean(), found.source.mean()) == pytest.approx((-5, 5))
    assert found.summary().endswith(": 1, 16")


@pytest.mark.parametrize("method", ["zero", "mean", "resample"])
def test_ablation_finds_the_planted_head(copier, copy_task, method):
    effect = probes.ablate_heads(copier, copy_task[0], method=method, batch_size=64)
    assert effect["intact"] == effect["L0H1"] == 1
    assert effect["L0H0"] == pytest.approx(0.25, abs=0.09)


def test_ablating_a_head_equals_editing_it(subject, tokens):
    site = subject.z.format(0)
    effect = probes.ablate(
        subject.model, tokens, site, tokens, heads=1, positions=[2, -1], metric="loss", batch_size=3
    )

    def to_mean(z):
        z[:, [2, 5], 1] = z[:, [2, 5], 1].mean(0)

    with probes.edit(subject.model, site, to_mean):
        losses = torch.nn.functional.cross_entropy(subject.logits(tokens).mT, tokens, reduction="none")
    assert effect["edited"] == pytest.approx(losses[:, [2, 5]].mean().item(), abs=1e-5)
    assert effect.table.elsewhere[1] == pytest.approx(losses[:, [0, 1, 3, 4]].mean().item(), abs=1e-5)
    assert abs(effect["edited"] - effect["intact"]) > 1e-4


def test_resampling_gives_each_sequence_anothers_activations(copier):
    tokens = torch.arange(4)[:, None].expand(-1, 3)
    for seed in range(5):
        effect = probes.ablate(copier, tokens, Z, method="resample", seed=seed, batch_size=3)
        assert effect["edited"] == 0
        assert sorted(effect.predictions["edited"][:, -1].tolist()) == [0, 1, 2, 3]


def test_padding_stays_out_of_the_mean_and_the_score(copier):
    tokens = torch.tensor([[1, 0], [1, 0], [2, 0], [2, 0], [2, 0]])
    effect = probes.ablate(copier, tokens, Z, positions=1, mask=torch.tensor([[1, 1]] * 2 + [[1, 0]] * 3))
    assert effect["edited"] == 1
    # The two real tokens there are alike, so their mean changes nothing.
    assert effect.table.edit_size.max() < 1e-6


def test_swapping_the_planted_subspace_moves_the_answer_and_others_do_not(copier, copy_task):
    skewed = torch.eye(48)[4:8].cumsum(0)[[0, 1, 2, 3, 3]]
    effect = probes.swap_subspace(copier, *copy_task, POST, skewed, batch_size=64)
    assert (effect["intact"], effect["edited"], effect["random"]) == (0, 1, 0)
    assert "rank 4" in effect.edit
    assert probes.swap_subspace(copier, *copy_task, POST, torch.eye(48)[:4])["edited"] == 0


def test_steering_has_a_control_of_equal_size(copier, copy_task):
    tokens = copy_task[0]
    effect = probes.steer(copier, tokens, POST, 1.5 * torch.eye(48)[6], torch.full_like(tokens, 2))
    assert effect["edited"] == 1 and effect["random"] == pytest.approx(effect["intact"], abs=0.05)
    assert effect.table.edit_size.tolist() == pytest.approx([0, 1.5 / 48**0.5, 1.5 / 48**0.5])


def test_steering_acts_only_at_its_positions(copier, copy_task):
    tokens = copy_task[0]
    effect = probes.steer(copier, tokens, POST, 1.5 * torch.eye(48)[6], positions=[3])
    assert effect.predictions["edited"].equal(tokens[:, :1].where(torch.arange(16) != 3, 2))


def test_a_random_subspace_has_the_rank_of_the_real_one():
    # In white noise, an edit's mean square is its share of the dimensions; twice that for a swap.
    model, (base, source) = (
        nn.Sequential(nn.Identity()),
        torch.randn(2, 400, 10, 16, generator=torch.manual_seed(0)),
    )
    swapped = probes.swap_subspace(model, base, source, "0", torch.eye(16)[:3])
    erased = probes.erase(model, base, "0", base[..., :3])
    assert (swapped.table.edit_size**2).tolist() == pytest.approx([0, 6 / 16, 6 / 16], rel=0.08)
    assert (erased.table.edit_size**2).tolist() == pytest.approx([0, 3 / 16, 3 / 16], rel=0.08)


def test_an_eraser_is_fitted_on_the_sequences_that_are_not_scored():
    # The label is in dimensions 2 and 3 of the fitted sequences, and in 0 and 1 of the others.
    labels, held_out = torch.arange(400).view(40, 10) % 2, torch.arange(40) < 20
    x = torch.eye(4)[labels + 2 * ~held_out[:, None]]
    effect = probes.erase(nn.Sequential(nn.Identity()), x, "0", labels, labels, held_out=held_out)
    assert effect["edited"] == 1 and effect.table.edit_size[1] < 1e-4


@pytest.mark.parametrize("n_classes", [3, 120])
def test_no_linear_probe_beats_the_majority_after_erasure(n_classes):
    torch.manual_seed(0)
    labels = torch.randint(n_classes, (300, 20))
    x = (torch.randn(n_classes, 150)[labels] + torch.randn(300, 20, 150)) @ torch.randn(150, 160)
    eraser = probes.fit_eraser(x, labels)
    assert len(eraser.proj_right) == n_classes - 1
    means = torch.stack([eraser(x[labels == label]).mean(0) for label in range(n_classes)])
    assert_close(means, x.mean((0, 1)).expand_as(means), atol=1e-2, rtol=0)
    before, after = (probes.linear_probe(values, labels) for values in (x, eraser(x)))
    assert before.accuracy > 0.99 and after.accuracy < after.controls["majority"] + 0.02


def test_erasure_hurts_only_for_the_concept_that_the_model_uses(copier, copy_task):
    tokens = copy_task[0]
    used = probes.erase(copier, tokens, POST, tokens[:, :1].expand_as(tokens), batch_size=32)
    assert used["edited"] < 0.45 and used["random"] == used["intact"] == 1
    assert len(used.predictions["edited"]) == 100
    assert probes.erase(copier, tokens, POST, tokens, positions=slice(1, None))["edited"] == 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m, x: probes.patch(m, x, x[:, :3], PRE), "same shape"),
        (lambda m, x: probes.patch(m, x, x, PRE, positions=16), "position 16 is outside"),
        (
            lambda m, x: probes.patch(m, x, x, PRE, positions=-9, mask=x * 0 + torch.arange(16) < 8),
            "too short",
        ),
        (lambda m, x: probes.patch(m, {"tokens": x}, {"tokens": x, "mask": x > 0}, PRE), "same position"),
        (lambda m, x: probes.patch(m, x, x.flip(1), PRE, mask=x * 0 + torch.arange(16) < 8), "one mask"),
        (lambda m, x: probes.patch(m, Batch(x, x), Batch(x, x, mask=x > 0), PRE), "same position"),
        (lambda m, x: probes.patch(m, x, x, PRE, heads=0), "no head axis"),
        (lambda m, x: probes.patch_sweep(m, x, x), "nothing to recover"),
        (lambda m, x: probes.patch_sweep(m, x, x, by="token"), "by must be"),
        (lambda m, x: probes.ablate(m, x, Z, heads=2), "from -2 to 1"),
        (lambda m, x: probes.ablate(m, x, Z, x[:, :3]), "targets must be"),
        (lambda m, x: probes.ablate(m, x, Z, x + 1), "classes from 0 to 3"),
        (lambda m, x: probes.ablate(m, x, Z, x * 0 - 100), "nothing to score"),
        (
            lambda m, x: probes.ablate(m, x, Z, metric=lambda logits, _: logits.mean()),
            "one number per sequence",
        ),
        (lambda m, x: probes.ablate(m, x[:1], Z), "two sequences"),
        (lambda m, x: probes.steer(m, x, POST, torch.full([48], torch.nan)), "NaN"),
        (lambda m, x: probes.steer(m, x, POST, torch.ones(7)), "shift has shape"),
        (lambda m, x: probes.swap_subspace(m, x, x, POST, torch.ones(48, 2)), r"\[rank, 48\]"),
        (lambda m, x: probes.erase(m, x, POST, x * 0), "only one class"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(copier, copy_task, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(copier, copy_task[0])
