"""Models that answer inside their input: at each `]`, or at query tokens after it."""

import json

import pytest
import torch
from torch import nn

import workbench as wb
from workbench import counting
from workbench.counting import Counting, construct
from workbench.counting.diagnosis import measure
from workbench.models.affine import concat
from workbench.models.builder import Builder
from workbench.models.kinds import config_for

PLAIN = Counting(length=20, regions=3)
BRACKETS, QUERIES = (PLAIN.replace(answers_at=form) for form in ("brackets", "queries"))
both_forms = pytest.mark.parametrize("form", [BRACKETS, QUERIES], ids=lambda task: task.answers_at)


class HandWritten(nn.Module):
    """A hooked model's weights, behind torch's fused attention and no hook points."""

    class Block(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.w = nn.ParameterDict({name.split(".")[1]: w for name, w in block.state_dict().items()})

        def forward(self, x):
            w = self.w
            q, k, v = (x[:, None] @ w[f"W_{part}"] + w[f"b_{part}"][:, None] for part in "QKV")
            z = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1)
            x = x + ((z @ w["W_O"]).sum(1) + w["b_O"])
            return x + ((x @ w["W_in"] + w["b_in"]).relu() @ w["W_out"] + w["b_out"])

    def __init__(self, model, order):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(model.W_E.detach()[order])
        self.blocks = nn.Sequential(*map(self.Block, model.blocks))
        self.unembed = model.unembed

    def forward(self, tokens):
        return self.unembed(self.blocks(self.embed(tokens)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.out = (
            nn.Embedding(5, 8),
            nn.LSTM(8, 8, batch_first=True),
            nn.Linear(8, 15),
        )

    def forward(self, tokens):
        return self.out(self.lstm(self.embed(tokens))[0])


@pytest.mark.parametrize("bos", [True, False])
@both_forms
def test_each_form_has_the_same_inputs_and_counts(form, bos):
    task = form.replace(bos=bos).vary(regions=2)
    batch, usual = task.sample(20, seed=1), task.replace(answers_at="prompts").sample(20, seed=1)
    scored = batch.targets != -100
    assert torch.equal(batch.tokens[:, : 20 + bos], usual.tokens)
    assert torch.equal(batch.targets[scored].view(20, 2), usual.targets[:, :2])
    names = [task.vocab[token] for token in batch.tokens[scored]]
    assert names == (["]", "]"] if form is BRACKETS else ["Q1", "Q2"]) * 20
    typed = task.encode([" ".join(task.vocab[token] for token in row) for row in batch.tokens])
    assert torch.equal(typed.tokens, batch.tokens) and torch.equal(typed.targets, batch.targets)


@pytest.mark.parametrize("form", [PLAIN, BRACKETS, QUERIES], ids=lambda task: task.answers_at)
def test_typed_sequences_of_any_length_get_their_counts(form):
    model = construct(BRACKETS if form is PLAIN else form)
    batch = form.encode(["[101] 1 [1]", "[]", "0[111]"])
    scored = batch.targets != -100
    assert batch.targets[scored].tolist() == form.answer(model, batch)[scored].tolist() == [2, 1, 0, 3]


@pytest.mark.parametrize("form", ["prompts", "brackets"])
def test_as_many_tokens_as_regions_confuses_neither_kind_of_model(task, form):
    batch = task.encode(["[1]"])
    assert batch.tokens.shape == batch.targets.shape
    assert task.answer(construct(task.replace(answers_at=form)), batch)[0, 0] == 1


@pytest.mark.parametrize("planted", ["BoS", "]", "["])
@both_forms
def test_finds_the_planted_head_and_bias_token(form, planted):
    diagnosis = wb.diagnose(construct(form, planted), form, effort=0.25)
    assert (diagnosis.accuracy, diagnosis.doubt, diagnosis.heads) == (1, None, ("L1H0",))
    assert (diagnosis.followed, diagnosis.control) == (1, 0)
    assert diagnosis.bias.by_region == {region: {planted: pytest.approx(1)} for region in (1, 2, 3)}
    # A query sees every bracket, and a `]` only its own and earlier ones.
    fails = form is QUERIES and planted != "BoS"
    assert (diagnosis.shifts.set_index("shift").measured["fewer_regions"] < 0.9) == fails


def test_the_counting_layer_need_not_be_the_last():
    model = construct(QUERIES, ["BoS", "]", "["])
    weights = model.state_dict()
    idle = {name.replace(".1.", ".2."): 0 * w for name, w in weights.items() if name.startswith("blocks.1.")}
    diagnosis = wb.diagnose(model.cfg.replace(n_layers=3).build(weights=weights | idle), QUERIES, effort=0.25)
    assert (diagnosis.heads, diagnosis.followed, diagnosis.doubt) == (("L1H0",), 1, None)
    assert [list(shares) for shares in diagnosis.bias.by_region.values()] == [["BoS"], ["]"], ["["]]


@both_forms
def test_an_untrained_model_has_no_mechanism(form):
    diagnosis = wb.diagnose(config_for(form, {"n_heads": 2}).build(seed=0), form, effort=0.25)
    assert (diagnosis.mechanism, diagnosis.bias.dominant) == ("undetermined", None)
    assert diagnosis.followed < 0.05
    assert str(diagnosis).startswith("The model scores no better than guessing")


def test_a_model_that_counts_every_earlier_one_is_not_said_to_count_its_region():
    class MostlyZerosFirst(Counting):
        def draw(self, n, generator):
            tokens = super().draw(n, generator).tokens
            early = (tokens == 1) & ((tokens == 2).cumsum(1) == 0) & (torch.arange(n) % 8 > 0)[:, None]
            return self.label(tokens.masked_fill(early, 0))

    task, builder = MostlyZerosFirst(length=12, regions=1, answers_at="brackets"), Builder(5, 13)
    token = builder.store("token", builder.token())
    on_bos = builder.store("on BoS", builder.attend(0, 1000, token[1] + token[4], token[4]))
    levels = [1 / (n + 1) for n in range(task.n_classes)]
    model = builder.build(
        concat(*(2 * x * on_bos - x * x for x in levels)), positions="none", dtype="float64"
    )
    diagnosis = wb.diagnose(model, task)
    assert (diagnosis.followed, diagnosis.control, diagnosis.mechanism) == (1, 1, "undetermined")
    assert "hiding any 1 does" in diagnosis.doubt


@pytest.mark.slow
def test_there_is_no_forecast_and_the_diagnosis_says_why(tmp_path):
    model = construct(BRACKETS)
    diagnosis = wb.diagnose(model, PLAIN, effort=0.25)
    with pytest.raises(wb.InputError, match="no forecast for a decoder-only model"):
        diagnosis.forecast(regions=2)
    batch = diagnosis.subject.task.sample(8)
    assert diagnosis.predict(batch.tokens).equal(batch.targets)
    facts = json.loads(json.dumps(diagnosis.to_json(), allow_nan=False))
    assert facts["bias_tokens"]["2"] == {"BoS": 1}
    assert "components" in facts["results"]
    assert {(row["measured"], row["forecast"]) for row in facts["shifts"]} == {(1, None)}
    diagnosis.write_html(tmp_path / "page.html")
    assert "lean on BoS" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert measure(model, PLAIN) == {"determined": True, "bias_token": "BoS"}


def test_reads_a_users_module_with_its_own_token_numbers_and_bos():
    module = HandWritten(construct(BRACKETS, ["BoS", "]", "BoS"]), order=[4, 3, 2, 1, 0])
    model, task = wb.adapt(module, tokens=[4, 3, 2, 1], prefix=[0], max_length=20), PLAIN.replace(bos=False)
    diagnosis = wb.diagnose(model, task, effort=0.25)
    assert (diagnosis.doubt, diagnosis.heads, diagnosis.followed) == (None, ("L1H0",), 1)
    assert [list(shares) for shares in diagnosis.bias.by_region.values()] == [["prefix"], ["]"], ["prefix"]]
    assert counting.attention_profile(model, task, 32).focus == pytest.approx(1)
    sampled = counting.sequence_attention(model, task)
    assert sampled.answers == sampled.counts
    seen = counting.sequence_attention(model, task, "[101]").table
    assert seen[seen["query"].str.endswith("region 1")].attention.tolist() == pytest.approx(
        [1 / 3, 0, 1 / 3, 0, 1 / 3, 0]
    )


@both_forms
def test_attention_is_read_at_the_answering_positions(form):
    model = construct(form)
    profile = counting.attention_profile(model, form, 32)
    assert profile.focus == pytest.approx(1) and profile.uniform_focus < 0.5
    seen = counting.sequence_attention(model, form, "[101] 1 [1]")
    assert seen.answers == seen.counts == (2, 1)
    second = seen.table[seen.table["query"] == "L1, asked about region 2"]
    assert second.attention[second.attention > 0].tolist() == pytest.approx([0.5, 0.5])
    assert second.position[second.attention > 0].tolist() == [0, 8]


def test_a_recurrent_model_gets_the_general_diagnosis():
    diagnosis = wb.diagnose(Recurrent(), PLAIN, effort=0.1)
    assert type(diagnosis) is wb.Diagnosis
    assert "finds none in this model" in diagnosis.refusal
    with pytest.raises(wb.InputError, match="finds none"):
        counting.bias_tokens(Recurrent(), PLAIN)


def test_the_default_form_trains_a_transformer_as_the_brackets_form_does(tmp_path):
    model, recipe = {"kind": "transformer", "d_model": 8}, {"steps": 4, "batch_size": 8}
    plain = wb.train(PLAIN, model, recipe, out=tmp_path / "run", progress=False)
    placed = wb.train(BRACKETS, model, recipe, progress=False)
    torch.testing.assert_close(
        wb.load(tmp_path / "run").model.state_dict(), placed.model.state_dict(), atol=1e-3, rtol=0
    )
    assert plain.metrics.loss.tolist() == pytest.approx(placed.metrics.loss.tolist(), abs=1e-4)


@pytest.mark.slow
def test_a_trained_transformer_counts_by_attention_and_is_the_same_when_imported(tmp_path):
    task = Counting(length=12, regions=2, answers_at="brackets")
    run = wb.train(task, None, {"steps": 600}, progress=False)
    diagnosis = wb.diagnose(run.model, task)
    assert diagnosis.accuracy > 0.95 and diagnosis.followed > diagnosis.control + 0.5
    torch.save(run.model.state_dict(), tmp_path / "model.pt")
    imported = wb.import_model(tmp_path / "model.pt", positions="none", norm=True)
    again = wb.diagnose(imported, task.replace(answers_at="prompts"))
    assert (again.heads, again.doubt) == (diagnosis.heads, diagnosis.doubt)
    assert again.bias.table.share.tolist() == pytest.approx(diagnosis.bias.table.share.tolist(), abs=1e-3)
