"""The alignment search, on planted variables, on illusions and on nulls."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import probes
from workbench.devices import resolve_device

WIDTH, CLASSES, NOISE = 32, 7, 50


class Planted(nn.Module):
    """Reads `variable other noise`, and answers (variable + other) mod 7 from a rotated `site`.

    The site also holds a louder copy of the variable, which is never read. With `dormant`, the answer is read
    from where the variable would be, and only the copy is written.
    """

    def __init__(self, values=4, loudness=30.0, blur=0.0, dormant=False):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.axes = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=generator))[0].T
        self.own, copy, other, _ = self.axes.split([values, values, CLASSES, WIDTH - 2 * values - CLASSES])
        noise = torch.randn(NOISE, WIDTH, generator=generator)
        unread = noise - noise @ self.own.T @ self.own - noise @ other.T @ other
        self.tables = nn.ParameterList([(not dormant) * self.own + loudness * copy, other, blur * unread])
        self.site, self.read = nn.Identity(), nn.ParameterList([self.own.T.clone(), other.T.clone()])
        self.sums = nn.Parameter(8.0 * F.one_hot((torch.arange(values)[:, None] + torch.arange(7)) % 7))
        self.dormant = dormant

    def forward(self, tokens):
        x = self.site(
            sum(table[column] for table, column in zip(self.tables, tokens.T, strict=True))[:, None]
        )
        variable, other = (x[:, 0] @ read for read in self.read)
        if self.dormant:
            variable = variable + F.one_hot(tokens[:, 0], len(self.own))
        return torch.einsum("bv,bo,voc->bc", variable, other, self.sums)


def pairs(values=4, n=600):
    generator = torch.Generator().manual_seed(1)
    columns = [torch.randint(size, (2, n), generator=generator) for size in (values, CLASSES, NOISE)]
    base, source = torch.stack(columns, -1)
    return base, source, (source[:, 0] + base[:, 1]) % CLASSES


def search(model, base, source, targets, **options):
    return probes.find_subspace(model, base, source, "site", targets, **options)


@pytest.mark.parametrize("blur", [0, 1], ids=["exact copy", "noisy copy"])
@pytest.mark.parametrize("values", [2, 3, 4, 6])
def test_a_planted_variable_is_found_at_its_rank_beside_a_louder_copy(values, blur):
    model, (base, source, targets) = Planted(values, blur=blur), pairs(values)
    found = search(model, base, source, targets)
    # One-hot values differ in one dimension fewer than their number.
    assert (found.rank, found.accuracy, found.kept, found.is_answer) == (values - 1, 1, 1, False)
    torch.testing.assert_close(
        found.directions @ found.directions.T, torch.eye(values - 1), atol=1e-4, rtol=0
    )
    assert (found.directions @ model.own.T).square().sum(1).min() > 0.9
    reverse = (base[:, 0] + source[:, 1]) % CLASSES
    assert probes.swap_subspace(model, source, base, "site", found.directions, reverse)["edited"] == 1
    assert set(found.table["condition"]) == {"learned", "whole site", "shuffled variable", "untrained model"}


def test_a_copy_that_only_a_norm_reads_is_left_out():
    model = Planted(3, loudness=10.0)
    model.site = nn.Sequential(nn.Identity(), nn.RMSNorm(WIDTH, elementwise_affine=False))
    base, source, targets = pairs(3)
    found = probes.find_subspace(model, base, source, "site.0", targets)
    assert (found.rank, found.accuracy) == (2, 1)
    assert (found.directions @ model.own.T).square().sum(1).min() > 0.9


def test_a_given_rank_is_kept():
    assert search(Planted(), *pairs(), rank=3).table.query("condition == 'learned'")["rank"].tolist() == [3]
    assert search(Planted(), *pairs(), rank=5).directions.shape == (5, WIDTH)
    assert search(Planted(6), *pairs(6), rank=1).rank == 0


def test_a_copy_that_is_never_read_is_not_joined_to_a_direction_that_never_varies():
    model, (base, source, targets) = Planted(2, dormant=True), pairs(2)
    written, read = model.tables[0][1] - model.tables[0][0], model.own[1] - model.own[0]
    illusion = F.normalize(written.detach(), dim=0) + F.normalize(read, dim=0)
    assert probes.swap_subspace(model, base, source, "site", illusion, targets)["edited"] == 1
    found = search(model, base, source, targets)
    assert (found.rank, found.accuracy, found.directions.shape) == (0, 0, (0, WIDTH))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("values", [2, 4])
def test_an_untrained_model_and_a_shuffled_variable_give_nothing(values, seed):
    model, (base, source, targets) = Planted(values, blur=1), pairs(values)
    assert search(probes.untrained_copy(model, seed), base, source, targets, steps=200).rank == 0
    order = torch.randperm(len(base), generator=torch.Generator().manual_seed(seed))
    found = search(model, base, source, (source[order, 0] + base[:, 1]) % CLASSES, steps=200)
    assert found.rank == 0
    assert found.summary().startswith("No subspace was found")


def test_pairs_that_all_go_from_one_value_to_another_are_not_mistaken_for_a_shuffled_variable():
    base, source, _ = pairs(2)
    base[:, 0], source[:, 0] = 0, 1
    assert search(Planted(2), base, source, (base[:, 1] + 1) % CLASSES).accuracy == 1


def test_a_variable_that_is_the_answer_is_said_to_be():
    base, source, _ = pairs()
    found = search(Planted(), base, source, source[:, :2].sum(1) % CLASSES)
    assert found.is_answer
    assert "cannot tell the variable from the answer" in found.summary()


def test_a_site_that_changes_no_answer_is_not_searched(copier, copy_task):
    base, source = copy_task
    found = probes.find_subspace(
        copier, base, source, "blocks.0.hook_resid_pre", source[:, :1].expand(-1, 16), 5
    )
    assert found.rank == 0
    assert "whole site changes only 0%" in found.reason


@pytest.mark.parametrize("site", ["blocks.0.hook_resid_post", "blocks.0.attn.hook_z"])
def test_the_answers_before_a_swap_in_a_causal_model_are_not_scored(copier, copy_task, site):
    base, source = copy_task
    found = probes.find_subspace(copier, base, source, site, source[:, :1].expand(-1, 16), positions=-1)
    assert (found.rank, found.accuracy) == (3, 1)
    figure = found.plot()
    assert figure.layout.title.text.replace("<br>", " ") == found.summary()
    assert list(figure.data[0].x[1:4]) == ["rank 1", "rank 2", "rank 3"]


class Flips(nn.Module):
    """A recurrent module with two running parities, of each token's two bits, and their sum as the answer."""

    def __init__(self):
        super().__init__()
        self.signs = nn.Embedding.from_pretrained(torch.tensor([[1.0, 1], [-1, 1], [1, -1], [-1, -1]]))
        self.state = nn.Identity()
        self.out = nn.Parameter(3 * self.signs.weight.T.clone())

    def forward(self, tokens):
        state, logits = self.out.new_ones(len(tokens), 2), []
        for sign in self.signs(tokens).unbind(1):
            state = self.state(state * sign)
            logits.append(state @ self.out)
        return torch.stack(logits, 1)


def test_a_swap_in_a_recurrent_state_carries_on_to_later_steps():
    base, source = torch.randint(4, (2, 300, 6), generator=torch.Generator().manual_seed(0))
    hybrid = torch.cat([source[:, :3], base[:, 3:]], 1)
    targets = (hybrid % 2).cumsum(1) % 2 + (base // 2).cumsum(1) % 2 * 2
    found = probes.find_subspace(Flips(), base, source, "state", targets, positions=2)
    assert (found.rank, found.accuracy, found.kept) == (1, 1, 1)
    assert found.directions[0, 0].abs() > 0.9


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_model_comes_back_as_it_was_whatever_the_callers_mode(mode):
    model = Planted().train()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    with mode():
        assert search(model, *(x.clone() for x in pairs())).rank == 3
        assert search(Planted(), *pairs()).rank == 3
    assert model.training and not model.site._forward_hooks
    assert all(x.requires_grad and x.grad is None and x.equal(before[n]) for n, x in model.named_parameters())


def test_pairs_that_cannot_show_a_variable_are_refused_with_the_cause():
    model, (base, source, targets) = Planted(), pairs()
    answers, other_noise = base[:, :2].sum(1) % CLASSES, torch.cat([base[:, :2], source[:, 2:]], 1)
    for cause, arguments in {
        "must have the same shape": (base, source[:100], targets),
        "there are 600 sequences": (base, source, targets[:100]),
        "same answers on base and source": (base, other_noise, targets),
        "in only 0 pairs": (base, source, answers),
        "targets are needed": (base, source, None),
    }.items():
        with pytest.raises(ValueError, match=cause):
            search(model, *arguments)
    with pytest.raises(ValueError, match="from 1 to 32"):
        search(model, base, source, targets, rank=33)
    model.forward = torch.no_grad()(model.forward)
    with pytest.raises(ValueError, match="no gradient reaches"):
        search(model, base, source, targets)


@pytest.mark.gpu
def test_a_gpu_finds_the_same_subspace(copier, copy_task):
    base, source = copy_task
    model, targets = copier.to(resolve_device()), source[:, :1].expand(-1, 16)
    assert probes.find_subspace(model, base, source, "blocks.0.attn.hook_z", targets, positions=-1).rank == 3
