"""Erasing, swapping and the shape of a code, in the diagnosis of models whose variables are known."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import probes
import workbench as wb


class Clock(wb.Task):
    """The running sum of the tokens mod 7. The answer does not need `first`, and `double` renumbers `sum`."""

    length: int = 6
    padded: bool = False
    vocab, n_classes = tuple("0123456"), 7

    def draw(self, n, generator):
        tokens = torch.randint(7, (n, self.length), generator=generator)
        mask = torch.arange(self.length) < torch.randint(5, 7, (n, 1), generator=generator)
        return wb.Batch(tokens, tokens.cumsum(1) % 7, mask=mask if self.padded else None)

    def annotate(self, batch):
        total = batch.tokens.cumsum(1) % 7
        return {"sum": total, "first": batch.tokens[:, :1].expand_as(total) % 2, "double": 2 * total % 7}


class Swappable(Clock):
    def counterfactual(self, base, source, variable, position):
        if variable != "sum":
            raise wb.InputError("there is no rule for it")
        change = (source.targets - base.targets)[:, position, None]
        return (base.targets + change * (torch.arange(self.length) >= position)) % 7


class Turning(nn.Module):
    """Its state is a point on a circle, which each token turns, beside the first token's parity."""

    def __init__(self):
        super().__init__()
        angles = 4 * torch.pi / 7 * torch.arange(7)
        self.points, self.state = nn.Parameter(torch.stack([angles.cos(), angles.sin()], 1)), nn.Identity()

    def forward(self, tokens):
        state, logits = F.pad(self.points[0].expand(len(tokens), 2), (0, 14)), []
        state = state + F.pad(tokens[:, :1] % 2, (2, 13))
        for cos, sin in self.points[tokens].permute(1, 2, 0)[..., None]:
            x, y, rest = state.split([1, 1, 14], 1)
            state = self.state(torch.cat([cos * x - sin * y, sin * x + cos * y, rest], 1))
            logits.append(10 * state[:, :2] @ self.points.T)
        return torch.stack(logits, 1)


def variables(task, **options):
    return wb.diagnose(wb.adapt(Turning(), streams="state", **options), task, effort=0.3).results["variables"]


@pytest.mark.parametrize("options", [{}, {"prefix": [0]}], ids=["plain", "after a prefix"])
@pytest.mark.parametrize("padded", [False, True])
def test_a_used_variable_is_told_from_one_that_is_only_held(padded, options):
    found = variables(Swappable(padded=padded), **options)
    assert found.codes["sum"].frequencies == (2,)
    hurts = found.erasures.groupby("variable")["hurts"].any().to_dict()
    assert hurts == ({"sum": True} if options else {"sum": True, "first": False})
    (swap,) = found.swaps.itertuples()
    assert (swap.variable, swap.rank, swap.accuracy, swap.is_answer) == ("sum", 2, 1, False)
    assert found.unswapped == {"first": "there is no rule for it", "double": "`sum` is the same variable"}
    assert f"position {swap.position} (rank 2, in 100.0%)" in found.summary()


def test_the_opening_paragraph_the_page_and_the_json_tell_of_them(tmp_path):
    diagnosis = wb.diagnose(wb.adapt(Turning(), streams="state"), Swappable(), effort=0.3)
    opening = diagnosis.chapter().summary
    for words in ("`sum` lie on a circle", "Erasing `first` costs under two points", "swapped in for `sum`"):
        assert words in opening
    diagnosis.write_html(tmp_path / "page.html")
    facts = json.loads(json.dumps(diagnosis.to_json(), allow_nan=False))["results"]["variables"]
    assert (facts["swaps"][0]["rank"], facts["shapes"][0]["frequencies"]) == (2, [2])


class Ignores(Swappable):
    def counterfactual(self, base, source, variable, position):
        return (base.targets + 1) % 7


class Misshapen(Swappable):
    def counterfactual(self, base, source, variable, position):
        return source.targets[:, position]


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (Clock(), "give the task a `counterfactual("),
        (Ignores(), "source is the base"),
        (Misshapen(), "of shape"),
    ],
)
def test_a_missing_or_faulty_counterfactual_is_named_and_the_rest_stands(task, cause):
    found = variables(task)
    assert found.swaps.empty and found.erasures["hurts"].any()
    assert cause in found.lines()[0]


def test_a_shipped_gru_keeps_parity_in_one_direction():
    run = wb.load("parity-gru", device="cpu")
    swaps = wb.diagnose(run.model, run.task, effort=0.5).results["variables"].swaps
    assert swaps[["variable", "rank", "accuracy"]].to_numpy().tolist() == [["state", 1, 1]]


class Addition(wb.Task):
    """`a a b b =`: the tens digit of the sum."""

    length: int = 5
    vocab, n_classes = tuple("0123456789="), 10

    def draw(self, n, generator):
        tokens = F.pad(torch.randint(10, (n, 4), generator=generator), (0, 1), value=10)
        return wb.Batch(tokens, self.answers(tokens, tokens))

    def answers(self, tokens, carrying):
        digit = (tokens[:, 0] + tokens[:, 2] + (carrying[:, 1] + carrying[:, 3] > 9)) % 10
        return F.pad(digit[:, None], (4, 0), value=-100)

    def annotate(self, batch):
        return {"carry": batch.tokens[:, 1] + batch.tokens[:, 3] > 9}

    def counterfactual(self, base, source, variable, position):
        return self.answers(base.tokens, source.tokens)


@pytest.mark.slow
def test_a_learned_direction_moves_a_carry_that_a_ridge_direction_does_not():
    task, site = Addition(), "blocks.0.hook_resid_post"
    recipe = {"steps": 900, "optimizer": "muon", "curriculum": "none", "batch_size": 128}
    model = wb.train(task, {"d_model": 48, "d_mlp": 128}, recipe, device="cpu", progress=False).model
    found = wb.diagnose(model, task).results["variables"]
    assert found.table["decodable"].any() and found.erasures["hurts"].any()
    position = int(found.swaps.query("site == 'after L0' and rank > 0")["position"].item())
    base, source = (task.sample(1000, seed, device="cpu") for seed in (1, 2))
    targets = task.counterfactual(base, source, "carry", position)
    probe = probes.linear_probe(probes.capture(model, base, site)[site][:, position], base.latents["carry"])
    changed = targets.where(targets != base.targets, -100)
    ridge = probes.swap_subspace(model, base, source, site, probe.directions, changed, positions=position)
    assert probe.accuracy > 0.99 and ridge["edited"] < 0.2
    assert probes.find_subspace(model, base, source, site, targets, position).accuracy > 0.8
    assert probes.find_subspace(probes.untrained_copy(model), base, source, site, targets, position).rank == 0
