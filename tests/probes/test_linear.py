import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from torch.testing import assert_close

import probes
from probes import intervals
from probes.linear.data import Target
from probes.linear.scores import score_lookup

TEST = torch.arange(120) % 4 == 0


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def planted(n_classes=4, dtype=torch.float64):
    """Noisy class means, in features of unequal scale that sit far from zero."""
    labels = torch.randint(n_classes, (120, 20))
    features = 0.6 * torch.randn(n_classes, 12)[labels] + torch.randn(120, 20, 12)
    return (features * torch.logspace(-1, 1, 12) + 30).to(dtype), labels * 3 - 1


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("probes.linear.data._PIECE_ELEMENTS", {"cpu": 1})
    monkeypatch.setattr("probes.linear.data.LABEL_PIECE", 500)


def rows(values, chosen):
    return values[chosen].flatten(0, 1).double().numpy()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 2e-3)])
@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("method", ["ridge", "logistic"])
def test_a_classifier_matches_scikit_learn(method, n_classes, dtype, tolerance):
    x, labels = planted(n_classes, dtype)
    probe = probes.linear_probe(x, labels, method=method, alpha=20, held_out=TEST)
    oracle = (
        RidgeClassifier(20)
        if method == "ridge"
        else LogisticRegression(C=1 / 20, solver="newton-cg", tol=1e-10)
    )
    oracle.fit(rows(x, ~TEST), rows(labels, ~TEST))
    weight, bias = probe.weight, probe.bias
    if n_classes == 2:
        weight, bias = (p[1] if method == "ridge" else p[1] - p[0] for p in (weight, bias))
    np.testing.assert_allclose(weight, oracle.coef_.squeeze(), atol=tolerance)
    np.testing.assert_allclose(bias, oracle.intercept_.squeeze(), atol=100 * tolerance)
    assert probe.accuracy == pytest.approx(oracle.score(rows(x, TEST), rows(labels, TEST)), abs=tolerance)
    assert probe.accuracy == pytest.approx((probe.predict(x[TEST]) == labels[TEST]).double().mean().item())
    assert probe.converged


@pytest.mark.parametrize("standardize", [False, True])
def test_a_regression_matches_scikit_learn(standardize):
    x, _ = planted()
    y = x @ torch.randn(12, 3).double() + 8 * torch.randn(120, 20, 3)
    probe = probes.linear_probe(x, y, alpha=50, standardize=standardize, held_out=TEST)
    oracle = make_pipeline(StandardScaler(with_std=standardize), Ridge(50)).fit(
        rows(x, ~TEST), rows(y, ~TEST)
    )
    predicted, truth = oracle.predict(rows(x, TEST)), rows(y, TEST)
    np.testing.assert_allclose(rows(probe.predict(x), TEST), predicted, atol=1e-8)
    assert probe.r2 == pytest.approx(
        1 - np.square(predicted - truth).sum() / np.square(truth - truth.mean(0)).sum()
    )
    assert probe.interval[0] < probe.r2 < probe.interval[1]
    assert max(probe.controls.values()) < 0.02


def test_classes_with_and_without_gaps_give_the_same_probe():
    x, spaced = planted()
    # Held-out classes that the fit never saw, below and above those that it did.
    spaced[0, :2] = torch.tensor([-4, 11])
    with_gaps, without = (probes.linear_probe(x, y, held_out=TEST) for y in (spaced, (spaced + 1) // 3 + 5))
    assert with_gaps.weight.equal(without.weight) and with_gaps.estimates == without.estimates


def test_noise_scores_at_chance():
    found = [probes.linear_probe(torch.randn(120, 20, 12), torch.randint(4, (120, 20))) for _ in range(40)]
    assert np.mean([probe.accuracy for probe in found]) == pytest.approx(0.25, abs=0.01)
    assert np.mean([probe.interval[0] < 0.25 < probe.interval[1] for probe in found]) >= 0.85


def test_the_split_is_by_sequence():
    # Each sequence has its own signature and label, so a split by token would score perfectly.
    x, labels = torch.eye(120)[:, None].expand(-1, 20, -1), torch.randint(2, (120, 1)).expand(-1, 20)
    assert probes.linear_probe(x, labels).accuracy < 0.7


def test_each_control_explains_the_label_that_it_should():
    tokens, position, hidden = (
        torch.randint(5, (120, 20)) * 1000,
        torch.arange(20).expand(120, -1),
        torch.randn(120, 20, 2),
    )
    labels = {
        "token": tokens % 3,
        "place": position // 7,
        "given": hidden[..., 0] > 0,
        "learned": hidden[..., 1] > 0,
    }
    x = torch.cat([torch.nn.functional.one_hot(y.long()) for y in labels.values()], -1).float()
    result = probes.probe_all({"a": x}, labels, tokens=tokens, untrained={"a": x[..., 6:8]})
    table = result.table.set_index("label")
    assert (table.score == 1).all()
    controls = table[["majority", "shuffled", "token_only", "position_only", "untrained"]]
    assert {label: list(row.index[row > 0.65]) for label, row in controls.iterrows()} == {
        "token": ["token_only"],
        "place": ["position_only"],
        "given": ["untrained"],
        "learned": [],
    }


def test_one_call_equals_separate_calls_even_when_labels_skip_different_tokens():
    x, y = planted()
    sites = {"flat": x, "heads": x.flip(-1).unflatten(-1, (3, 4))[..., :2]}
    labels = {"all": y, "some": y.where(torch.rand(120, 20) < 0.5, -100), "number": y.float()}
    result = probes.probe_all(sites, labels)
    assert list(zip(result.table.site, result.table.label, strict=True)) == [
        (s, k) for s in sites for k in labels
    ]
    for (site, label), probe in result.probes.items():
        alone = probes.linear_probe(sites[site].flatten(2), labels[label])
        assert_close(probe.weight, alone.weight)
        assert_close(probe.controls, alone.controls)


def test_masked_and_ignored_tokens_play_no_part():
    x, y = planted()
    keep = torch.arange(20).expand(120, -1) < 15
    expected = probes.linear_probe(x[:, :15], y[:, :15])
    x[~keep] = torch.nan
    for probe in (probes.linear_probe(x, y, mask=keep), probes.linear_probe(x, y.where(keep, -100))):
        assert_close(probe.weight, expected.weight)
        assert probe.estimates == expected.estimates


def test_a_capture_brings_its_mask_and_tokens(transformer):
    tokens = torch.randint(7, (120, 12))
    acts = probes.capture(transformer(positions="none"), tokens, "hook_embed", mask=tokens > 0)
    probe = probes.probe_all(acts, {"token": tokens})["hook_embed", "token"]
    assert probe.classes.tolist() == [1, 2, 3, 4, 5, 6]
    assert probe.accuracy == probe.controls["token_only"] == 1


def noise_with_padding():
    """A capture of noise, and labels that are 0 on the padding, which is 40% of the tokens."""
    mask = torch.arange(20) < torch.randint(4, 21, (120, 1))
    model = torch.nn.Sequential(torch.nn.Identity())
    x = probes.capture(model, 3 + torch.randn(120, 20, 12), "0", mask=mask)["0"]
    return x, torch.randint(4, (120, 20)) * mask, mask


def test_one_sites_tensor_brings_its_padding():
    x, labels, mask = noise_with_padding()
    probe = probes.linear_probe(x, labels)
    assert probe.accuracy == pytest.approx(0.25, abs=0.07)
    assert probe.estimates == probes.linear_probe(x.clone(), labels, mask=mask).estimates
    assert_close(probes.fit_eraser(x, labels).bias, x[mask].mean(0))


def test_a_copy_that_has_lost_its_mask_is_refused():
    x, labels, mask = noise_with_padding()
    for call in (probes.linear_probe, probes.fit_eraser):
        with pytest.raises(ValueError, match="as padding is; pass mask="):
            call(x.flip(1)[:100].numpy(), labels[:100])
    assert probes.linear_probe(x.clone(), labels.where(mask, -100)).accuracy < 0.32
    unpadded = probes.capture(torch.nn.Sequential(torch.nn.Identity()), x, "0")["0"]
    assert probes.linear_probe(unpadded[:, 1:], mask[:, 1:]).accuracy == 1
    scattered = torch.rand(120, 20) < 0.5
    assert probes.linear_probe(scattered[..., None] * torch.ones(12), scattered).accuracy == 1


@pytest.mark.parametrize("by_position", [False, True])
def test_positions_count_from_the_first_real_token(by_position):
    x, _, mask = noise_with_padding()
    right = x, (torch.arange(20) + (torch.rand(120, 20) < 0.2)) % 2, mask
    left = [
        torch.stack([row.roll(int((~m).sum()), 0) for row, m in zip(v, mask, strict=True)]) for v in right
    ]
    tables = [
        probes.probe_all({"a": x}, {"y": y}, mask=m, by_position=by_position).table
        for x, y, m in (right, left)
    ]
    pd.testing.assert_frame_equal(*tables)
    assert by_position or tables[1].position_only[0] > 0.7


def test_a_decoders_sites_bring_the_decoders_mask_and_tokens():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=7, d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model, (read, written) = T5ForConditionalGeneration(config), torch.randint(7, (2, 120, 6))
    masks = torch.arange(6) < torch.randint(2, 7, (2, 120, 1))
    inputs = {"input_ids": read, "attention_mask": masks[0]}
    inputs |= {"decoder_input_ids": written, "decoder_attention_mask": masks[1]}
    sites = ["encoder.block.0", "decoder.block.0"]
    alone = probes.capture(model, inputs, sites[1], positions=-1)
    assert alone.tokens.equal(written[range(120), masks[1].sum(1) - 1]) and alone.mask.all()
    found = probes.probe_all(probes.capture(model, inputs, sites), {"read": read, "written": written})
    for site, label, mask in zip(sites, ("read", "written"), masks, strict=True):
        probe = found[site, label]
        assert probe.controls["token_only"] == 1 and probe.n_train + probe.n_test == mask.sum()
    assert found[sites[1], "read"].controls["token_only"] < 0.3


@pytest.mark.parametrize("width", [(), (2,)])
def test_float_labels_of_minus_100_are_left_out(width):
    x, keep = torch.randn(120, 20, 6), torch.rand(120, 20) < 0.7
    y = x @ torch.randn(6, *width)
    y[~keep] = -100
    probe = probes.linear_probe(x, y)
    assert probe.r2 > 0.999 and probe.n_train + probe.n_test == keep.sum()


@pytest.mark.parametrize("method", ["regression", "ridge", "logistic"])
@pytest.mark.parametrize("scale", [1e-6, 1e-2, 1e4])
def test_the_scale_of_the_activations_does_not_matter(method, scale):
    x, y = planted()
    y, options = (x[..., 5], {}) if method == "regression" else (y, {"method": method})
    usual, scaled = (probes.linear_probe(x * factor, y, **options) for factor in (1, scale))
    assert_close(scaled.outputs(x * scale), usual.outputs(x), atol=1e-4, rtol=0)
    assert usual.score > (0.999 if method == "regression" else 0.6)


def test_a_huge_feature_does_not_drown_the_others_and_a_fixed_penalty_warns():
    x = torch.randn(120, 20, 12)
    assert probes.linear_probe(x * torch.tensor([1e4] + [1] * 11), x[..., 5]).r2 > 0.999
    with pytest.warns(UserWarning, match="alpha=1 shrinks the probe"):
        assert probes.linear_probe(x * 0.01, x[..., 5], alpha=1).r2 < 0.5
    with pytest.warns(UserWarning, match="standardize=True"):
        probes.ProbeRegressor().fit(x[:, 0] * 0.01, x[:, 0, 5])


def test_the_token_control_needs_no_table_of_every_token_and_class():
    # Such a table would take 40 GB. Each token has its usual label twice in training, and another once.
    tokens = torch.arange(200_000).expand(4, -1)
    labels = (tokens % 50_000).clone()
    labels[0] = labels[0].roll(1)
    train, test = torch.arange(800_000).split(600_000)
    target = Target.of(labels, train, test, "labels", regression=False)
    assert score_lookup(lambda rows: rows % 200_000, 200_000, train, test, target, tokens.shape).value == 1


def test_probes_by_position_find_where_the_label_is():
    y = torch.randint(2, (200, 5))
    later = (torch.arange(5) > 1).expand(200, -1)
    x = torch.randn(200, 5, 3)
    x[:, 3, 0] = y[:, 3]
    table = probes.probe_all({"a": x}, {"y": y}, mask=later, by_position=True).table
    assert table.position[table.score > 0.8].tolist() == [3]


def test_the_directions_span_the_planted_code():
    y, basis = torch.randint(3, (120, 20)), torch.linalg.qr(torch.randn(12, 2)).Q.T
    x = torch.tensor([[1.0, 0], [0, 1], [-1, -1]])[y] @ basis
    directions = probes.linear_probe(x, y).directions
    assert_close(directions.T @ directions, basis.T @ basis, atol=1e-2, rtol=0)


def test_a_class_never_seen_in_training_counts_as_wrong():
    y = (torch.arange(120) % 2).where(torch.arange(120) != 0, 7)
    assert (
        probes.linear_probe(y.clamp(max=1)[:, None].float().numpy(), y.tolist(), held_out=TEST).accuracy
        == 29 / 30
    )


@pytest.mark.parametrize("shared", [False, True])
def test_intervals_cover_the_truth_whether_or_not_a_sequences_tokens_agree(shared):
    generator = np.random.default_rng(0)
    draws = (generator.random((1000, 50, 1 if shared else 20)) < 0.8).mean(2) * 20
    found = [intervals.proportion(hits, np.full(50, 20)) for hits in draws]
    assert 0.92 < np.mean([low <= 0.8 <= high for _, low, high in found]) < 0.98


def test_the_interval_of_a_ratio_covers_the_truth():
    generator = np.random.default_rng(0)
    sizes = generator.integers(1, 20, (1000, 100))
    found = map(intervals.ratio, sizes * generator.normal(3, 1, sizes.shape), sizes)
    assert 0.92 < np.mean([low <= 3 <= high for _, low, high in found]) < 0.98


def test_an_untrained_copy_keeps_the_scale_and_loses_the_mechanism(copier, copy_task):
    tokens, twin = copy_task[0], probes.untrained_copy(copier)
    accuracies = [(m(tokens)[:, -1].argmax(-1) == tokens[:, 0]).float().mean() for m in (copier, twin)]
    assert accuracies[0] == 1 and accuracies[1] < 0.4
    assert twin.W_U.norm() == copier.W_U.norm()


def test_an_untrained_copy_is_independent_of_its_original(subject, tokens):
    site, before = subject.stream.format(1), subject.logits(tokens)
    found = [
        probes.capture(m, tokens, site)[site] for m in (probes.untrained_copy(subject.model), subject.model)
    ]
    assert not torch.allclose(*found, atol=0.1)
    assert subject.logits(tokens).equal(before)


def with_nan(row):
    x = torch.randn(120, 20, 4)
    x[row, 3, 1] = torch.nan
    return x


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"activations": with_nan(0)}, "activations hold NaN"),
        ({"activations": with_nan(1)}, "activations hold NaN"),
        ({"activations": torch.zeros(0, 20, 4)}, "empty"),
        ({"labels": torch.full((120, 20), 3)}, r"only one class \(3\)"),
        ({"labels": torch.ones(120, 20)}, "only one value"),
        ({"labels": torch.full((120, 20), -100)}, "all are masked"),
        ({"labels": with_nan(1)}, "labels hold NaN"),
        ({"labels": torch.arange(120)}, "one label per sequence"),
        ({"labels": torch.arange(2400).view(20, 120)}, r"need \[120, 20\]"),
        ({"labels": torch.rand(120, 20), "regression": False}, "classes must be integers"),
        ({"method": "lasso"}, "method must be"),
        ({"alpha": 0}, "alpha"),
        ({"held_out": 1.5}, "between 0 and 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(change, cause):
    usual = {"activations": torch.randn(120, 20, 4), "labels": torch.randint(3, (120, 20)), "held_out": TEST}
    with pytest.raises(ValueError, match=cause):
        probes.linear_probe(**usual | change)


@pytest.mark.parametrize(
    ("probe", "oracle"),
    [
        (probes.ProbeClassifier(), RidgeClassifier()),
        (probes.ProbeClassifier("logistic"), LogisticRegression(tol=1e-8)),
        (probes.ProbeRegressor(), Ridge()),
    ],
    ids=str,
)
def test_a_probe_is_a_scikit_learn_estimator(probe, oracle):
    x, y = (values.flatten(0, 1).numpy() for values in planted())
    options = {"groups": np.arange(2400) // 20, "cv": GroupKFold(3)}
    scores = [cross_val_score(make_pipeline(StandardScaler(), e), x, y, **options) for e in (probe, oracle)]
    np.testing.assert_allclose(*scores, atol=1e-9)
    check_estimator(probe, on_skip=None)
