import json
from unittest.mock import patch

import pytest
import torch

import probes
import workbench as wb
from workbench.counting import Counting, construct
from workbench.counting.diagnosis import answers, diagnose, fit_formulas, measure
from workbench.counting.diagnosis.drift import ScoreTable
from workbench.counting.diagnosis.forecast import standard_shifts
from workbench.counting.reading import ENCODER_PATTERN, record
from workbench.models.kinds import config_for


@pytest.fixture(scope="module")
def bracket(task):
    return diagnose(construct(task, "]"), task)


@pytest.fixture(scope="module")
def trained(linear):
    return wb.diagnose(linear.model, linear.task)


@pytest.mark.parametrize("planted", ["BoS", "[", "0", ["BoS", {"]": 0.6, "0": 0.4}, "[", "0"]], ids=str)
def test_predicts_every_answer_of_a_construction(task, planted):
    model = construct(task, planted)
    diagnosis = diagnose(model, task)
    assert diagnosis.doubt is None
    for changes in [{}, {"regions": 1}, {"length": 300, "regions": 2}, *standard_shifts(task).values()]:
        tokens = task.vary(**changes).sample(100, seed=9).tokens
        assert torch.equal(diagnosis.predict(tokens), model(tokens).argmax(-1))


def test_names_the_planted_failure_and_no_other(bracket, task):
    assert "Regions 1, 2, 3 and 4 lean on `]` (100%)" in bracket.mechanism
    assert "region 2:  #1₂ + 0.25 #]\n" in bracket.formula
    forecasts = dict(bracket.forecasts)
    failure = forecasts.pop("fewer_regions")
    assert (
        failure.reason
        == "regions 1, 2 and 3 lean on `]`, so with 3 regions their counts come out 4/3 too high"
    )
    assert failure.accuracy == pytest.approx(
        wb.accuracy(construct(task, "]"), task.vary(regions=3)), abs=0.02
    )
    assert {forecast.accuracy for forecast in forecasts.values()} == {1}


def test_verifying_runs_the_given_model_on_fresh_sequences(bracket, task):
    own, other = (
        bracket.verify(construct(task, bias)).set_index("shift").loc["fewer_regions"] for bias in ("]", "BoS")
    )
    assert own.agreement == own.wrong_matched == 1
    # The formula is exact here, so only other sequences can give another accuracy.
    assert own.measured != pytest.approx(own.forecast, abs=1e-6)
    assert (other.measured, other.wrong) == (1, 0)
    assert other.agreement == pytest.approx(own.measured)


def test_faithfulness_is_scored_on_sequences_that_were_not_fitted(task):
    with (
        patch("workbench.counting.diagnosis.fit_formulas", wraps=fit_formulas) as fitting,
        patch("workbench.counting.diagnosis.answers", wraps=answers) as scoring,
    ):
        diagnose(construct(task), task)
    tokens = torch.cat([fitting.call_args.args[2], scoring.call_args.args[2].tokens])
    assert len(tokens.unique(dim=0)) == len(tokens)


def test_blames_each_region_on_its_own_token(task):
    diagnosis = diagnose(construct(task, ["BoS", "0", "[", "BoS"]), task)
    assert diagnosis.forecasts["longer"].reason.startswith(
        "region 2 leans on `0`, so with length 60 its counts"
    )
    assert diagnosis.forecasts["longer"].reason.endswith("too low")
    assert diagnosis.forecast(regions=3).by_region[0] == 1
    assert "region 3 leans on `[`" in diagnosis.forecast(regions=3).reason


def test_an_untrained_model_has_no_mechanism(task, untrained):
    diagnosis = wb.diagnose(untrained, task)
    assert diagnosis.mechanism == "undetermined"
    assert "does not count" in str(diagnosis)
    assert "undetermined" in diagnosis.plot().layout.title.text


def test_a_model_that_the_formula_cannot_follow_is_undetermined(task):
    """A hook makes the read-out depend on the order of the bits, which no role count holds."""
    model = construct(task)

    def stumble(memory):
        token = memory[..., model.encoder.subspaces["token"]]
        repeated = token[..., 1] * token[..., 1].roll(1, 1) * token[..., 1].roll(2, 1)
        return memory * (1 - repeated[..., None])

    with probes.edit(model, "encoder.blocks.0.hook_resid_post", stumble):
        diagnosis = diagnose(model, task)
    assert diagnosis.faithfulness.true_count > 0.5
    assert diagnosis.mechanism == "undetermined"
    assert "the formula gives the model's answer only" in diagnosis.doubt


def test_the_model_sees_only_its_own_distribution_and_predict_never_runs_it(task, monkeypatch):
    model, seen = construct(task, "]"), []
    model.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    diagnosis = diagnose(model, task)
    tokens = torch.cat(seen)
    assert tokens.shape[1] == task.length + 1
    assert ((tokens == task.vocab.index("]")).sum(1) == 4).all()
    assert (tokens == 1).sum() / (tokens <= 1).sum() == pytest.approx(0.5, abs=0.01)

    shifted = task.vary(regions=3).sample(50).tokens
    expected = model(shifted).argmax(-1)
    for weight in model.parameters():
        weight.data.zero_()
    for part in (model.encoder, model.encoder.blocks[0].attn, model.decoder.blocks[0].attn):
        monkeypatch.delattr(type(part), "forward")
    monkeypatch.delattr("workbench.models.stack.by_token_type")
    assert torch.equal(diagnosis.predict(shifted), expected)


def test_forecasts_a_trained_models_failures(trained, linear):
    checked = trained.verify(linear.model)
    assert (checked.forecast - checked.measured).abs().max() < 0.03
    assert checked.agreement.min() > 0.95


def test_padding_changes_no_prediction(trained, linear):
    texts = ["0[101]00[1]1[]0[0110]", "[11][1]", "1[]"]
    batch = linear.task.encode(texts)
    alone = torch.cat([trained.predict(linear.task.encode(text).tokens[0]) for text in texts])
    assert torch.equal(trained.predict(batch.tokens, batch.mask), alone)


@pytest.mark.parametrize(
    "settings",
    [{}, {"causal": False}, {"positions": "rotary"}, {"positions": "alibi", "alibi_slope": 0.1}],
    ids=str,
)
def test_drift_is_the_encoders_attention_by_type_where_bits_can_be_counted(settings):
    """With a distance code, bits enter by number alone, so only the brackets' ratio is exact."""
    task = Counting(length=20)
    model, tokens = config_for(task, settings).build(seed=1), task.sample(8, device="cpu").tokens
    real = probes.attention_by_role(record(model, tokens, ENCODER_PATTERN), tokens, 5)[:, 0].double()
    drift = ScoreTable.of(model).shares(tokens)
    if "positions" in settings:
        drift, real = (x[..., 3] / (x[..., 2] + x[..., 3] + 1e-12) for x in (drift, real))
    assert torch.allclose(drift, real, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task_settings", "settings"),
    [
        ({}, {"n_heads": 2, "n_layers": 2}),
        ({"bos": False}, {"positions": "learned", "decoder_d_mlp": 0}),
        ({"regions": 1}, {"positions": "rotary", "causal": False, "window": 4, "norm": False}),
        ({"regions": 2, "max_regions": 3}, {"positions": "sinusoidal", "decoder_layers": 2}),
        ({"length": 8, "density": 0}, {"positions": "alibi"}),
    ],
    ids=str,
)
def test_any_encoder_decoder_gets_a_diagnosis_that_prints(task_settings, settings):
    task = Counting(**{"length": 12, **task_settings})
    diagnosis = diagnose(config_for(task, settings).build(seed=0), task)
    assert json.loads(json.dumps(diagnosis.to_json(), allow_nan=False))["mechanism"] == "undetermined"
    assert diagnosis.doubt in " ".join(str(diagnosis).split())
    assert diagnosis.plot().data
    assert (diagnosis.forecasts["longer"].accuracy is None) == (settings.get("positions") == "learned")


@pytest.mark.slow
def test_the_formula_follows_several_heads():
    task = Counting(length=16)
    model = config_for(task, {"n_heads": 4}).build(seed=3)
    tokens = task.sample(64, seed=5, device="cpu").tokens
    rebuilt = diagnose(model, task)._formula.mix(tokens).logits
    real = model(tokens).cpu()
    assert (rebuilt - real).abs().mean() < 0.2 * real.std(0).mean()


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ([[4, 2, 2, 3, 3]], "balanced and not nested"),
        ([[4, 2, 1]], "balanced and not nested"),
        ([[4, 2, 7, 3]], "outside the model's vocabulary"),
        ([[2, 1, 3]], "start with BoS"),
        ([[4] + [2, 3] * 5], "4 regions"),
        ([[4.0, 2.0, 3.0]], "must be integers"),
    ],
)
def test_predict_refuses_what_the_formula_does_not_cover(bracket, tokens, cause):
    with pytest.raises(wb.InputError, match=cause):
        bracket.predict(torch.tensor(tokens))


def test_sweep_columns(task):
    columns = measure(construct(task, "["), task)
    assert (columns["determined"], columns["bias_token"], columns["forecast_longer"]) == (True, "[", 1)
    assert measure(config_for(task, {"kind": "transformer"}).build(), task) == {}
