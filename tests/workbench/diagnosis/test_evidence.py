"""The general evidence, on a model whose answer is planted and on one that has none."""

import json
import math
from dataclasses import dataclass

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench as wb
from workbench.diagnosis import gathering
from workbench.diagnosis.evidence.attention import NO_RULE, SPREAD, _Rules

LENGTH, VALUES = 10, 6


class Previous(wb.Task):
    """Give the token before. With `padded`, lengths vary."""

    length: int = LENGTH
    padded: bool = False
    vocab, n_classes = ("a", "b", "c", "d", "e", "<b>"), VALUES

    def draw(self, n, generator):
        tokens = torch.randint(VALUES, (n, self.length), generator=generator)
        targets = F.pad(tokens[:, :-1], (1, 0), value=-100)
        mask = torch.arange(self.length) < torch.randint(4, self.length + 1, (n, 1), generator=generator)
        return wb.Batch(tokens, targets, mask=mask if self.padded else None)

    def annotate(self, batch):
        noise = torch.randint(3, batch.tokens.shape, generator=torch.Generator().manual_seed(0))
        return {
            "previous": batch.targets,
            "current": batch.tokens,
            "noise": noise,
            "odd": batch.tokens[:, :3],
        }


def copier(broken_position=None):
    """Head 1 fetches the previous token; head 0 attends evenly and writes nothing."""
    sizes = {"d_model": 2 * VALUES + LENGTH, "n_heads": 2, "d_head": LENGTH, "d_mlp": 4, "n_ctx": LENGTH}
    config = wb.TransformerConfig(n_layers=1, d_vocab=VALUES, norm=False, device="cpu", **sizes)
    w = {name: torch.zeros_like(x) for name, x in config.build(0).state_dict().items()}
    token, fetched, place = slice(VALUES), slice(VALUES, 2 * VALUES), slice(2 * VALUES, None)
    w["embed.W_E"][:, token], w["pos_embed.W_pos"][:, place] = torch.eye(VALUES), torch.eye(LENGTH)
    w["blocks.0.attn.W_Q"][1, place] = 100 * torch.eye(LENGTH).roll(-1, 1)
    w["blocks.0.attn.W_K"][1, place] = torch.eye(LENGTH)
    w["blocks.0.attn.W_V"][1, token, token] = w["blocks.0.attn.W_O"][1, token, fetched] = torch.eye(VALUES)
    w["unembed.W_U"][fetched] = torch.eye(VALUES)
    if broken_position is not None:
        w["unembed.W_U"][2 * VALUES + broken_position, 0] = 5
    return config.build(weights=w)


@pytest.fixture(scope="module", params=[False, True], ids=["whole", "padded"])
def planted(request):
    return wb.diagnose(copier(), Previous(padded=request.param), effort=0.3)


def test_no_mechanism_is_named_that_was_not_tested(planted):
    assert isinstance(planted, wb.Diagnosis)
    assert (planted.mechanism, planted.accuracy, planted.warning) == ("undetermined", 1, None)
    assert planted.results["accuracy"].guess == pytest.approx(1 / VALUES, abs=0.02)
    with pytest.raises(wb.InputError, match="no forecast"):
        planted.predict(torch.zeros(1, LENGTH).long())


def test_only_the_planted_head_matters(planted):
    table = planted.results["components"].table.set_index("component")
    assert set(table.index[table["matters"]]) == {"L0", "L0 attention", "L0H1"}
    assert table["accuracy"]["L0H1"] == pytest.approx(1 / VALUES, abs=0.05)
    assert table["accuracy"]["L0 MLP"] == table["accuracy"]["L0H0"] == 1


def test_each_heads_attention_is_described(planted):
    table = planted.results["attention"].table.query("queries == 'all'")
    assert table["attends_to"].tolist() == [SPREAD, "the previous position"]
    assert table["share"].tolist() == pytest.approx([1, 1], abs=1e-4)


def test_only_the_computed_variable_beats_its_controls(planted):
    found = planted.results["variables"]
    decodable = found.table[found.table["decodable"]]
    assert set(zip(decodable["variable"], decodable["site"], strict=True)) == {("previous", "after L0")}
    assert list(found.skipped) == ["odd"]


def test_a_shift_is_measured_or_said_to_be_unreadable(planted):
    table = planted.shifts.set_index("shift")
    assert list(table.index) == ["length 6", "length 14", "length 20"]
    assert table["measured"]["length 6"] == 1
    assert math.isnan(table["measured"]["length 20"])
    assert "holds only 10" in table["note"]["length 20"]
    assert table["forecast"].isna().all()


def test_a_planted_weakness_shows_by_position_by_class_and_on_whole_sequences():
    found = wb.diagnose(copier(broken_position=4), Previous()).results["accuracy"]
    by_position, by_class = found.by_position.set_index("position"), found.by_class.set_index("class")
    assert by_position["accuracy"][4] == pytest.approx(1 / VALUES, abs=0.02)
    assert (by_position["accuracy"].drop(4) == 1).all()
    assert by_class["accuracy"].tolist() == pytest.approx([1] + [8 / 9] * 5, abs=0.015)
    assert found.whole == by_position["accuracy"][4]
    assert found.low < 1 - (5 / 6) / 9 < found.high


def test_an_untrained_model_has_no_findings():
    found = wb.diagnose(copier().cfg.build(0), Previous(), effort=0.3)
    assert str(found).startswith("The model scores no better than guessing")
    assert not found.results["components"].table["matters"].any()
    assert not found.results["variables"].table["decodable"].any()


def keys_of(rule, tokens):
    n, length = tokens.shape
    places = torch.arange(length).expand(n, -1)
    same = (tokens[:, :, None] == tokens[:, None]).tril(-1)
    return {
        "the position 3 back": (places - 3).clamp(min=0),
        "the next position": (places + 1).clamp(max=length - 1),
        "position 2": torch.full_like(places, 2),
        "the mirror position": length - 1 - places,
        "the token `t7`": (tokens == 7).long().argmax(1, keepdim=True).expand(-1, length),
        "earlier copies of its own token": same.long().argmax(-1).where(same.any(-1), places),
        "the token after a copy of its own": (same.long().argmax(-1) + 1).where(same.any(-1), places),
        NO_RULE: torch.randint(length, (n, length), generator=torch.Generator().manual_seed(1)),
    }[rule]


@pytest.mark.parametrize(
    "rule",
    [
        "the position 3 back",
        "the next position",
        "position 2",
        "the mirror position",
        "the token `t7`",
        "earlier copies of its own token",
        "the token after a copy of its own",
        NO_RULE,
    ],
)
def test_a_planted_pattern_gets_its_rule(rule):
    order = torch.rand(64, 24, generator=torch.Generator().manual_seed(0)).argsort(1)
    tokens, real = order % 8, torch.ones(64, 24, dtype=torch.bool)
    pattern = F.one_hot(keys_of(rule, tokens), 24).float()
    rules = _Rules(tokens, real, [f"t{number}" for number in range(8)], 0)
    assert rules.describe(pattern, real, cross=False)[0][0] == rule


class Larger(wb.Task):
    """One answer a sequence, from inputs of one length whatever `length` says."""

    length: int = 2
    vocab, n_classes = tuple("0123"), 2

    def draw(self, n, generator):
        tokens = torch.randint(4, (n, 2), generator=generator)
        return wb.Batch(tokens, (tokens[:, 0] > tokens[:, 1]).long())


def test_evidence_that_a_model_or_task_cannot_give_is_left_out_with_the_reason():
    model = nn.Sequential(
        nn.Embedding.from_pretrained(torch.arange(4.0)[:, None]), nn.Flatten(), nn.Linear(2, 2)
    )
    model[2].weight.data, model[2].bias.data = torch.tensor([[-1.0, 1], [1, -1]]), torch.tensor([0.5, 0])
    found = wb.diagnose(model, Larger())
    assert (found.accuracy, list(found.results)) == (1, ["accuracy", "failures"])
    assert found.results["accuracy"].distinct == 16
    assert "shifts()" in found.left_out["shifts"]
    assert "annotate" in found.left_out["variables"]
    assert found.shifts.empty
    with pytest.raises(KeyError, match="no softmax attention"):
        found.results["attention"]


def test_a_model_that_memorised_a_data_set_is_told_so_on_each_held_out_row_once():
    labels = torch.randint(4, (300,), generator=torch.Generator().manual_seed(0))
    table = pd.DataFrame({"input": [f"{row} =" for row in range(300)], "output": labels})
    task = wb.Examples(table, answer="class")
    seen, logits = task.sequences("train"), torch.zeros(301, 4)
    logits[seen.tokens[:, 0], seen.targets[:, -1]] = 1
    bag = nn.EmbeddingBag.from_pretrained(logits, mode="sum")
    found, held_out = wb.diagnose(bag, task), task.sequences("test")
    assert found.accuracy == pytest.approx(float((held_out.targets[:, -1] == 0).double().mean()))
    assert "100.0% on its training inputs, so it has memorised them" in found.warning


def test_the_page_is_one_file_in_which_a_users_text_stays_text(planted, tmp_path):
    planted.write_html(tmp_path / "new" / "page.html", title="<i>mine</i>")
    page = (tmp_path / "new" / "page.html").read_text("utf-8")
    assert "<i>mine" not in page
    assert "<script src" not in page
    assert all(result.title in page for result in planted.results.values())
    assert (
        json.loads(json.dumps(planted.to_json(), allow_nan=False))["results"].keys() == planted.results.keys()
    )


def test_a_new_kind_of_evidence_needs_only_its_class(monkeypatch):
    kinds = dict(gathering._kinds())

    @dataclass(frozen=True)
    class Size(gathering.Evidence):
        name, title, order = "size", "Its size", 99
        weights: int

        @classmethod
        def gather(cls, results):
            return cls(sum(weight.numel() for weight in results.subject.model.parameters()))

        def summary(self):
            return f"It has {self.weights} weights."

        def plot(self):
            raise NotImplementedError

        def items(self):
            return ()

    assert gathering._kinds.__wrapped__() == kinds | {"size": Size}
    monkeypatch.setattr(gathering, "_kinds", lambda: {"accuracy": kinds["accuracy"], "size": Size})
    found = wb.diagnose(copier(), Previous(), effort=0.1)
    size = found.to_json()["results"]["size"]["weights"]
    assert f"It has {size} weights." in str(found)
    assert "Its size" in [section.title for section in found.chapter().sections]


class WithItsOwnBos(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = copier()

    def forward(self, tokens):
        return self.inner(F.pad(tokens, (1, 0)))[:, 1:]


class Shorter(Previous):
    length: int = LENGTH - 1


@pytest.mark.parametrize("padded", [False, True])
def test_a_position_that_the_model_adds_moves_no_evidence(padded):
    found = wb.diagnose(WithItsOwnBos(), Shorter(padded=padded), effort=0.3).results
    assert found["components"].table.query("matters and kind == 'head'")["component"].tolist() == ["L0H1"]
    assert "L0H1 attends to the previous position" in found["attention"].summary()
    assert set(found["variables"].table.query("decodable")["variable"]) == {"previous"}


class EveryThird(Previous):
    def draw(self, n, generator):
        batch = super().draw(n, generator)
        return wb.Batch(batch.tokens, batch.targets[:, ::3])

    def annotate(self, batch):
        return {}

    def forward(self, model, batch):
        return model(batch.tokens)[:, ::3], None


def test_parts_are_ablated_where_the_tasks_forward_reads_the_logits():
    found = wb.diagnose(copier(), EveryThird(), effort=0.3).results["components"]
    assert found.intact == 1
    assert found.table.query("matters and kind == 'head'")["component"].tolist() == ["L0H1"]


class First(Previous):
    def draw(self, n, generator):
        batch = super().draw(n, generator)
        return wb.Batch(batch.tokens, batch.tokens[:, :1], mask=batch.mask)

    def annotate(self, batch):
        return {"first": batch.tokens[:, 0], "second": batch.tokens[:, 1]}


class Pooled(nn.Module):
    """Its CLS token fetches the input's first token. With `last`, it stands after the input."""

    def __init__(self, last=False):
        super().__init__()
        self.last, self.gain = last, nn.Parameter(torch.eye(VALUES))

    def forward(self, tokens):
        x = F.pad(F.one_hot(tokens, VALUES).float(), (0, 0, 0, 1) if self.last else (0, 0, 1, 0))
        scores = torch.zeros(x.shape[1], x.shape[1]).fill_diagonal_(50)
        scores[-self.last, 1 - self.last] = 100
        x = x + ((scores + 0 * x[:, None, :, :1]).softmax(-1) @ x[:, None] @ self.gain)[:, 0]
        return x[:, -self.last]


def test_a_sequences_variable_is_probed_at_the_cls_token():
    found = wb.diagnose(Pooled(), First(), effort=0.3).results
    assert "L0H0 attends to position 0 (100%) from where it answers" in found["attention"].summary()
    assert found["variables"]._best().set_index("variable")["score"]["first"] == 1
    assert found["variables"]._best().set_index("variable")["score"]["second"] < 0.3


def test_a_model_whose_positions_cannot_be_matched_is_scored_and_not_opened():
    diagnosis = wb.diagnose(Pooled(last=True), First(), effort=0.3)
    assert diagnosis.accuracy == 1
    assert set(diagnosis.left_out) == {"components", "attention", "circuit", "variables", "program"}
