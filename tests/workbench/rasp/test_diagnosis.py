import json
from dataclasses import replace

import pandas as pd
import pytest
import torch
from torch import nn

import workbench as wb
from workbench import rasp as r
from workbench.rasp.diagnosis import measure
from workbench.rasp.diagnosis.decoding import decodes
from workbench.rasp.diagnosis.heads import overlap
from workbench.rasp.diagnosis.swaps import _shifts

SAME, EARLIER = r.select(r.tokens, r.tokens, "=="), r.select(r.indices, r.indices, "<")
SPLIT_HISTOGRAM = r.selector_width(SAME & EARLIER) + r.selector_width(SAME & ~EARLIER)


def compiled(name):
    return r.compile(r.library.PROGRAMS[name], r.library.BRACKETS.get(name, "abcd"), 6)


@pytest.fixture(scope="module")
def reversing():
    own = compiled("reverse")
    return r.check(own.model, own.task, n=400)


@pytest.mark.parametrize("name", r.library.PROGRAMS)
def test_accepts_a_compiled_models_own_program(name):
    own = compiled(name)
    found = r.check(own.model, own.task, n=400)
    assert (found.accepted, found.mechanism) == (True, "the program")
    assert found.heads.layer.equals(found.heads.program_layer)
    assert len(found.swaps) > 0
    assert (found.swaps.followed > found.swaps.random).all()
    assert [found.heads.overlap.min(), found.swaps.followed.min()] == pytest.approx([1, 1], abs=0.01)


@pytest.mark.parametrize("causal", [False, True])
def test_accepts_a_users_program_with_means_and_defaults(causal):
    own = r.compile(r.aggregate(EARLIER, r.tokens, default=1) > r.tokens, [0, 1, 2.5], 8, causal=causal)
    found = r.check(own.model, own.task, n=400)
    assert found.accepted
    assert len(found.swaps) == 1


@pytest.mark.parametrize(
    ("name", "rival"), [("sort", "reverse"), ("reverse", "sort"), ("histogram", "double_histogram")]
)
def test_rejects_another_program(name, rival):
    own = compiled(name)
    found = r.check(own.model, own.task, rival, n=400)
    assert found.mechanism == "not the program"
    assert not found.heads.passed.all()
    assert not found.swaps.passed.all()


def test_the_forecast_is_that_of_the_program_under_test():
    own = compiled("sort")
    typed = own.task.encode(["cab", "d"])
    forecast = r.check(own.model, own.task, "reverse", n=200).predict(typed.tokens, typed.mask)
    assert forecast.tolist() == [[-100, 1, 0, 2], [-100, 3, -100, -100]]


@pytest.mark.parametrize("order", [1, -1])
def test_tells_apart_programs_with_the_same_answers(order):
    program, rival = [r.library.histogram, SPLIT_HISTOGRAM][::order]
    own = r.compile(program, "abc", 8)
    found = r.check(own.model, own.task, rival, n=400)
    assert (found.agreement, found.accepted) == (1, False)
    assert not found.heads.passed.any()


def test_a_variable_that_is_computed_but_unused_fails_only_the_swap():
    count = r.selector_width(SAME).named("count")
    used = r.zip_map(lambda count, other: count > 1, count, SPLIT_HISTOGRAM)
    unused = r.zip_map(lambda count, other: other > 1, count, SPLIT_HISTOGRAM)
    own = r.compile(unused, "abcd", 6)
    found = r.check(own.model, own.task, used, n=400)
    assert found.agreement == 1
    assert found.heads.set_index("selector").passed["count"]
    assert found.decoding.set_index("variable").passed["count"]
    assert not found.swaps.set_index("variable").passed["count"]


def test_an_untrained_model_shows_nothing():
    task = r.Rasp(program="sort", length=8)
    model = wb.TransformerConfig(**task.default_model(), **task.model_shape()).build(seed=1)
    found = wb.diagnose(model, task)
    assert found.mechanism == "undetermined"
    assert not found.scores.passed.any()


def test_the_untrained_controls_lack_what_the_model_has(reversing):
    assert reversing.heads.set_index("selector").untrained["reverse"] < 0.5
    assert reversing.decoding.set_index("variable").untrained["reverse"] < 0.6


def test_even_attention_in_a_causal_model_is_over_the_prefix():
    own = r.compile(r.aggregate(r.select(r.indices, r.indices, "<="), r.tokens), [0, 1], 4, causal=True)
    assert r.check(own.model, own.task, n=200).heads.uniform.item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("table", "failing", "mechanism"),
    [
        ("swaps", 0, "part of the program"),
        ("decoding", 0, "part of the program"),
        ("heads", 0, "part of the program"),
        # Only the head for the length is left, and even attention would match that.
        ("heads", 1, "not the program"),
    ],
)
def test_one_failed_row_changes_the_verdict(reversing, table, failing, mechanism):
    rows = getattr(reversing, table)
    assert replace(reversing, **{table: rows.assign(passed=rows.index != failing)}).mechanism == mechanism


def test_a_probe_must_beat_its_controls_unless_it_is_almost_perfect():
    scores, controls = pd.Series([0.96, 0.96, 0.94, 0.995]), pd.Series([0.9, 0.93, 0.0, 1.0])
    assert decodes(scores, controls).tolist() == [True, False, False, True]


def test_a_swap_is_fitted_without_the_sequences_that_score_it(monkeypatch):
    def first_half(sample, ops, swapped, sites, fit):
        hidden = {site: torch.cat([x[:200], x[200:] * torch.nan]) for site, x in sites.items()}
        return _shifts(sample, ops, swapped, hidden, fit)

    monkeypatch.setattr("workbench.rasp.diagnosis.swaps._shifts", first_half)
    own = compiled("reverse")
    assert r.check(own.model, own.task, n=400).swaps.followed.tolist() == [1, 1]


def test_overlap_by_hand():
    selected = torch.tensor([[[True, True, False], [False, False, False]]])
    pattern = torch.tensor([[[[0.1, 0.3, 0.1], [1.0, 0.0, 0.0]]]])
    assert overlap(pattern, selected).item() == pytest.approx(0.2 + 0.5)


def test_forecast_json_columns_and_figure():
    own = compiled("reverse")
    found, batch = wb.diagnose(own.model, own.task), own.task.sample(20)
    assert torch.equal(found.predict(batch.tokens, batch.mask), batch.targets)
    assert json.loads(json.dumps(found.to_json(), allow_nan=False))["heads"][1]["layer"] == 1
    assert measure(own.model, own.task)["swaps_followed"] == 1
    assert "reverse is accepted" in found.plot().layout.title.text


def test_a_program_without_heads_is_judged_by_its_answers():
    own = r.compile(r.tokens.map(str.upper), "ab", 4)
    found = r.check(own.model, own.task, n=200)
    assert found.accepted
    assert "0 of 0" in found.plot().layout.title.text
    assert not r.check(own.model, own.task, r.tokens, n=200).accepted


def test_equal_answers_of_two_types_are_told_apart_only_where_the_task_does():
    own = r.compile(r.tokens, [1, True], 4)
    assert r.check(own.model, own.task, r.tokens.named("copy"), n=200).agreement == 1
    own = r.compile(r.tokens, [0, 1], 4)
    assert r.check(own.model, own.task, r.tokens > 0, n=200).agreement == 1


def test_a_model_of_another_task_is_an_error():
    with pytest.raises(wb.InputError, match="model's own task"):
        r.check(compiled("histogram").model, compiled("sort").task)


class ByHand(nn.Module):
    """A compiled model's weights in plain torch, with `mask` ignored unless it `masks`."""

    def __init__(self, model, masks=True):
        super().__init__()
        self.W_E, self.W_pos, self.W_U, self.b_U = (
            nn.Parameter(x.detach().clone()) for x in (model.W_E, model.pos_embed.W_pos, model.W_U, model.b_U)
        )
        self.layers = nn.ModuleList(HandLayer(block, model.cfg) for block in model.blocks)
        self.dropout, self.masks = nn.Dropout(0.5), masks

    def forward(self, tokens, mask=None):
        x = self.dropout(nn.functional.embedding(tokens, self.W_E) + self.W_pos[: tokens.shape[1]])
        for layer in self.layers:
            x = layer(x, mask if self.masks else None)
        return {"logits": x @ self.W_U + self.b_U}


class HandLayer(nn.Module):
    def __init__(self, block, cfg):
        super().__init__()
        names = {block.attn: "W_Q W_K W_V W_O b_Q b_K b_V b_O", block.mlp: "W_in W_out b_in b_out"}
        for part, own in names.items():
            for name in own.split():
                setattr(self, name, nn.Parameter(getattr(part, name).detach().clone()))
        self.causal, self.scale = cfg.causal, cfg.attn_scale

    def forward(self, x, mask):
        pairs = (self.W_Q, self.b_Q), (self.W_K, self.b_K), (self.W_V, self.b_V)
        q, k, v = (torch.einsum("bpd,hde->bhpe", x, W) + b[:, None] for W, b in pairs)
        scores = q @ k.mT / self.scale
        if self.causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        if mask is not None:
            scores = scores.masked_fill(~mask[:, None, None], -torch.inf)
        x = x + (torch.einsum("bhpe,hed->bpd", scores.softmax(-1) @ v, self.W_O) + self.b_O)
        return x + ((x @ self.W_in + self.b_in).relu() @ self.W_out + self.b_out)


class Encoder(nn.Module):
    def __init__(self, task, causal, batch_first=True):
        super().__init__()
        self.embed, self.out = nn.Embedding(len(task.vocab) + 1, 16), nn.Linear(16, task.n_classes)
        layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=batch_first)
        self.layers, self.causal = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), causal
        self.axis = int(not batch_first)

    def forward(self, tokens, mask=None):
        ahead = tokens.new_ones(2 * tokens.shape[1:]).triu(1).bool() if self.causal else None
        x = self.embed(tokens).transpose(0, self.axis)
        return self.out(self.layers(x, ahead, None if mask is None else ~mask)).transpose(0, self.axis)


@pytest.mark.parametrize(("name", "causal"), [("reverse", False), ("dyck1", True)])
def test_a_users_module_gets_the_evidence_of_the_model_whose_weights_it_has(name, causal):
    own = r.compile(r.library.PROGRAMS[name], r.library.BRACKETS.get(name, "abcd"), 6, causal=causal)
    module = ByHand(own.model, masks=not causal).train()
    found, ours = (wb.diagnose(model, own.task, effort=0.4) for model in (module, own.model))
    assert found.mechanism == "the program"
    columns = ["selector", "layer", "head", "overlap", "uniform"]
    pd.testing.assert_frame_equal(found.all_heads[columns], ours.all_heads[columns], atol=1e-5)
    assert found.all_sites.score.tolist() == pytest.approx(ours.all_sites.score.tolist(), abs=0.01)
    assert found.swaps.followed.equals(ours.swaps.followed)
    assert set(found.swaps.site) == {"L0 attention", "L1 attention"}
    assert module.training and not any(part._forward_hooks for part in module.modules())
    assert not r.check(module, own.task, r.tokens, n=200).accepted


@pytest.mark.parametrize(("causal", "batch_first", "prefix"), [(False, False, []), (True, True, [5])])
def test_an_untrained_torch_encoder_is_read_and_shows_nothing(causal, batch_first, prefix):
    so_far = r.aggregate(r.select(r.indices, r.indices, "<="), r.tokens)
    task = r.Rasp(program=so_far, symbols=[0, 1, 2, 3], length=4, supervision=1)
    torch.manual_seed(0)
    found = wb.diagnose(wb.adapt(Encoder(task, causal, batch_first), prefix=prefix), task, effort=0.2)
    assert (found.mechanism, len(found.all_heads), len(found.swaps)) == ("undetermined", 4, 1)
    assert (found.heads.uniform.item() > 0.999) == causal
    assert not found.swaps.passed.any()


def test_a_recurrent_model_gets_the_general_diagnosis():
    task = r.Rasp(program="reverse", length=4)
    model = wb.GRUConfig(d_vocab=len(task.vocab), d_vocab_out=task.n_classes, d_model=8).build(seed=0)
    assert "stack of attention layers" in wb.diagnose(model, task).refusal
    with pytest.raises(wb.InputError, match="stack of attention layers"):
        r.check(model, task)


class Relabelled(r.Rasp):
    def label(self, tokens, mask=None):
        batch = super().label(tokens, mask)
        return replace(batch, targets=batch.targets.where(batch.targets < 0, (batch.targets + 1) % 4))


class Redrawn(r.Rasp):
    def draw(self, n, generator):
        batch = super().draw(n, generator)
        return replace(batch, targets=batch.targets.where(batch.targets < 0, (batch.targets + 1) % 4))


@pytest.mark.parametrize("kind", [Relabelled, Redrawn])
def test_a_subclass_with_other_answers_is_scored_by_them(kind):
    model, task = compiled("reverse").model, kind(program="reverse", symbols="abcd", length=6)
    found, asked = wb.diagnose(model, task, effort=0.2), r.check(model, task, n=200)
    assert (found.accuracy, found.mechanism) == (0, "undetermined")
    assert "not those of its program" in found.refusal
    assert (asked.accuracy, asked.agreement) == (0, 1)


def test_a_subclass_that_reads_answers_its_own_way_is_believed():
    class Contrary(r.Rasp):
        def forward(self, model, batch):
            return -super().forward(model, batch)[0], 0.0

    task = Contrary(program="reverse", symbols="abcd", length=6)
    found = wb.diagnose(compiled("reverse").model, task, effort=0.2)
    assert found.accuracy == 0 and not found.swaps.passed.any()


def test_seed_and_effort_choose_the_sequences():
    own = compiled("histogram")
    outputs = [
        wb.diagnose(own.model, own.task, seed, effort).swaps.outputs.item()
        for seed, effort in [(0, 0.2), (0, 0.2), (1, 0.2), (0, 0.8)]
    ]
    assert outputs[0] == outputs[1] != outputs[2]
    assert outputs[3] > 3 * outputs[0]


def test_the_released_json_keys_and_constructor_stay(reversing):
    released = {"mechanism", "program", "accepted", "accuracy", "agreement", "heads", "decoding", "swaps"}
    fields = "program accuracy agreement heads decoding swaps all_heads all_sites task theory"
    alone = r.Hypothesis(*(getattr(reversing, name) for name in fields.split()))
    assert isinstance(alone, wb.Diagnosis) and "reverse is accepted" in str(alone)
    assert released <= alone.to_json().keys()
