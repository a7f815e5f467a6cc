"""Rates that are too small to sample, on models whose exact rate is known."""

import random

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import workbench as wb
from workbench.failures.rarity import IMPORTANCE_SAMPLING, failure_rate
from workbench.failures.survey import drawn
from workbench.subject import Subject

LENGTH = 30
ODDS = torch.tensor([0.4, 0.3, 0.2, 0.1])
DRAWS = {
    "randint": (lambda n, g: torch.randint(1, 4, (n, LENGTH), generator=g), [0, 1 / 3, 1 / 3, 1 / 3], 82),
    "rand": (lambda n, g: (torch.rand(LENGTH, n, generator=g).T < 0.3).long(), [0.7, 0.3], 23),
    "randn": (lambda n, g: (torch.randn(n, LENGTH, generator=g) > 0).long(), [0.5, 0.5], 28),
    "bernoulli": (lambda n, g: torch.full((n, LENGTH), 0.3).bernoulli(generator=g).long(), [0.7, 0.3], 23),
    "multinomial": (
        lambda n, g: torch.multinomial(ODDS, n * LENGTH, True, generator=g).view(n, -1),
        ODDS.tolist(),
        58,
    ),
    "python": (
        lambda n, g: torch.tensor([random.choices((0, 1), k=LENGTH) for _ in range(n)]),
        [0.5, 0.5],
        28,
    ),
}


class AlwaysZero(wb.Task):
    length: int = LENGTH
    way: str
    vocab, n_classes = tuple("0123"), 2

    def draw(self, n, generator):
        return self.label(DRAWS[self.way][0](n, generator))

    def label(self, tokens, mask=None):
        return wb.Batch(tokens, torch.zeros(len(tokens), 1).long())

    def shifts(self):
        return {}


class FailsFromASum(nn.Module):
    def __init__(self, least, smooth=True):
        super().__init__()
        self.least, self.smooth = nn.Parameter(torch.tensor(least - 0.5)), smooth

    def forward(self, tokens):
        lead = self.least - tokens.sum(1, keepdim=True)
        return torch.stack([lead if self.smooth else lead.sign(), 0 * lead], -1)


def exact_rate(way):
    _, odds, least = DRAWS[way]
    return np.polynomial.polynomial.polypow(np.array(odds, dtype=float), LENGTH, maxpower=LENGTH)[
        least:
    ].sum()


def rate_of(way, seed=0, smooth=True):
    subject = Subject.of(FailsFromASum(DRAWS[way][2], smooth), AlwaysZero(way=way), seed)
    return failure_rate(subject, drawn(subject, subject.task, 2000, 0), has_rare_failures=True)


@pytest.mark.parametrize("way", [way for way in DRAWS if way != "python"])
def test_importance_sampling_gives_the_exact_rate(way):
    rate = rate_of(way)
    assert exact_rate(way) < 1e-5 and rate.method == IMPORTANCE_SAMPLING
    assert rate / 4 < rate.low < exact_rate(way) < rate.high < 4 * rate


def test_its_interval_holds_the_exact_rate_about_as_often_as_it_should():
    rates = [rate_of("rand", seed) for seed in range(20)]
    assert exact_rate("rand") == pytest.approx(stats.binom.sf(22, LENGTH, 0.3))
    assert sum(rate.low <= exact_rate("rand") <= rate.high for rate in rates) >= 18
    assert np.mean(rates) == pytest.approx(exact_rate("rand"), rel=0.15)


@pytest.mark.parametrize(("way", "smooth"), [("python", True), ("rand", False)])
def test_where_chains_cannot_move_or_have_no_slope_the_rate_is_an_upper_bound(way, smooth):
    rate = rate_of(way, smooth=smooth)
    assert rate.is_upper_bound and rate.low <= exact_rate(way) <= rate


def test_find_failures_estimates_a_rate_that_no_sample_shows():
    found = wb.find_failures(FailsFromASum(23), AlwaysZero(way="rand"))
    assert found.searched["failed"][0] == 0 < len(found.examples)
    assert found.rate == pytest.approx(exact_rate("rand"), rel=0.6)
    assert found.rules[0].text == "the number of `0`s is 7 or less"
    assert (found.rules[0].rate, found.rules[0].inputs) == (1, "edited inputs")
