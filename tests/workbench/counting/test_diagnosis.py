import json
import math
import re
from unittest.mock import patch

import pytest
import torch

import probes
import workbench as wb
from workbench.counting import Counting, construct
from workbench.counting.diagnosis import FormulaRun, diagnose, fit_formulas, measure
from workbench.counting.diagnosis.drift import ScoreTable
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
    for shifted in [task, task.vary(regions=1), task.vary(length=300, regions=2), *task.shifts().values()]:
        tokens = shifted.sample(100, seed=9).tokens
        assert torch.equal(diagnosis.predict(tokens), model(tokens).argmax(-1))


def test_names_the_planted_failure_and_no_other(bracket, task):
    assert "Regions 1, 2, 3 and 4 lean on `]` (100%)" in bracket.mechanism
    assert "region 2:  #1₂ + 0.25 #]\n" in bracket.formula
    forecasts = dict(bracket.forecasts)
    failure = forecasts.pop("fewer_regions")
    assert re.fullmatch(
        r"regions 1, 2 and 3 lean on `]`, so with 3 regions their counts come out 3[234]% too high",
        failure.reason,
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
        patch("workbench.counting.diagnosis.FormulaRun.of", wraps=FormulaRun.of) as scoring,
    ):
        diagnose(construct(task), task)
    tokens = torch.cat([fitting.call_args.args[1].tokens, scoring.call_args.args[2].tokens])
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
    # A check of the vocabulary fills a few rows with one token.
    tokens = tokens[(tokens != tokens[:, :1]).any(1)]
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
    site = "encoder.blocks.0.attn.hook_pattern"
    real = probes.attention_by_role(probes.capture(model, tokens, site, device="cpu")[site], tokens, 5)[
        :, 0
    ].double()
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
    assert measure(config_for(task, {"kind": "gru"}).build(), task) == {}


def test_the_released_json_keys_stay_and_the_forecast_stands_beside_the_measurement(bracket):
    assert isinstance(bracket, wb.Diagnosis)
    facts = json.loads(json.dumps(bracket.to_json(), allow_nan=False))
    released = (
        "format_version study mechanism doubt accuracy faithfulness bias_tokens formula drift_table forecasts"
    )
    assert facts.keys() >= set(released.split())
    assert facts["forecasts"]["dense"].keys() == {"setting", "accuracy", "by_region", "reason"}
    shifts = bracket.shifts.set_index("shift")
    assert shifts.forecast.to_dict() == {name: one.accuracy for name, one in bracket.forecasts.items()}
    assert shifts.measured["fewer_regions"] < 0.6
    assert (shifts.forecast - shifts.measured).abs().max() < 0.03


def test_an_undetermined_model_has_no_forecast_beside_its_measurements(task, untrained):
    diagnosis = wb.diagnose(untrained, task, effort=0.1)
    assert diagnosis.shifts.forecast.isna().all() and diagnosis.table.accuracy.isna().all()
    assert diagnosis.table.measured.tolist() == diagnosis.shifts.measured.tolist()
    assert (
        json.loads(json.dumps(diagnosis.to_json(), allow_nan=False))["forecasts"]["dense"]["accuracy"] is None
    )


def test_far_past_the_checked_lengths_there_is_a_measurement_and_no_forecast(bracket, task):
    far = bracket.forecast(length=4 * task.length)
    assert math.isnan(far.accuracy) and f"checked up to length {task.length * 3 // 2}" in far.reason
    assert far.measured == pytest.approx(
        wb.accuracy(bracket.subject.model, task.vary(length=4 * task.length)), abs=0.03
    )


def test_a_forecast_that_the_model_contradicts_says_so_wherever_it_is_shown(task):
    model = construct(task, "]")
    model.register_forward_hook(
        lambda _, given, logits: logits.roll(int(given[0].shape[1] > task.length + 1), -1)
    )
    diagnosis = wb.diagnose(model, task, effort=0.2)
    longer = diagnosis.forecasts["longer"]
    assert (longer.accuracy, longer.measured, longer.status) == (1, 0, "contradicted")
    told = "0.0% (the forecast, 100.0%, is contradicted)"
    assert told in str(diagnosis) and told in repr(longer)
    assert told in diagnosis.to_json()["forecasts"]["longer"]["reason"]
    assert diagnosis.table.set_index("shift").status.drop("longer").eq("contradicted").sum() == 0


def test_the_seed_picks_the_sequences_and_the_effort_their_number(task):
    model = construct(task, "0")
    first, again, other = (wb.diagnose(model, task, seed, effort=0.1) for seed in (1, 1, 2))
    assert first.accuracy == again.accuracy != other.accuracy
    assert (
        first.verify(model).wrong.max()
        <= 200 * task.regions
        < diagnose(model, task).verify(model).wrong.max()
    )


class Zeros(Counting):
    def draw(self, n, generator):
        batch = super().draw(n, generator)
        return wb.Batch(batch.tokens.where(batch.tokens > 1, 1 - batch.tokens), batch.targets)


class Capped(Counting):
    def draw(self, n, generator):
        batch = super().draw(n, generator)
        return wb.Batch(batch.tokens, batch.targets.clamp(max=12))


class FewerRegions(Counting):
    def draw(self, n, generator):
        return Counting(**dict(self) | {"regions": 2}).draw(n, generator)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Zeros, "Zeros changes the right answers"),
        (Capped, "Capped changes"),
        (FewerRegions, "FewerRegions's inputs are not"),
    ],
)
def test_a_subclass_with_other_answers_gets_the_general_diagnosis(task, kind, cause):
    model, changed = construct(task), kind(length=task.length)
    diagnosis = wb.diagnose(model, changed, effort=0.1)
    assert (type(diagnosis), diagnosis.mechanism) == (wb.Diagnosis, "undetermined")
    assert diagnosis.refusal.startswith(cause)
    assert diagnosis.accuracy == pytest.approx(wb.accuracy(model, changed), abs=0.04)


def test_a_subclasses_own_shifts_are_forecast_where_the_formula_covers_them(task):
    class Mine(Counting):
        def shifts(self):
            return {"two": self.vary(regions=2), "zeros": Zeros(length=self.length)}

    diagnosis = wb.diagnose(construct(task, "]"), Mine(length=task.length), effort=0.2)
    two, zeros = diagnosis.shifts.itertuples()
    assert two.forecast == pytest.approx(two.measured, abs=0.06) and two.measured < 0.5
    assert math.isnan(zeros.forecast) and zeros.measured < 0.5
    assert "changes the right answers" in diagnosis.forecasts["zeros"].reason
