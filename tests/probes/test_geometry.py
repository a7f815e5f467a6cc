"""The shape of a code, on planted lines and circles and on random codes."""

import math

import pytest
import torch

import probes


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def embedded(code, noise=0.05, width=48):
    axes = torch.linalg.qr(normal(width, width))[0][: code.shape[1]]
    return 5 + code @ axes + noise * normal(len(code), width, seed=1)


def circles(values, period, frequencies):
    angles = 2 * math.pi / period * values[:, None] * torch.tensor(frequencies)
    return torch.cat([angles.cos(), angles.sin()], 1)


@pytest.mark.parametrize(
    ("period", "frequencies"),
    [
        (4, (1,)),
        (5, (2,)),
        (7, (3,)),
        (10, (1, 5)),
        (13, (1, 4, 5)),
        (59, (3, 17, 29)),
        (113, (14, 35, 41, 42, 52)),
    ],
)
def test_planted_circles_give_their_frequencies(period, frequencies):
    values = torch.arange(period).repeat(20)
    found = probes.code_geometry(embedded(circles(values, period, frequencies)), values + 3)
    assert (found.shape, found.frequencies, found.period) == ("circles", frequencies, period)
    assert found.explained > 0.95
    drawn = found.points.query(f"plane == 'frequency {frequencies[0]}'")
    assert (drawn["x"] ** 2 + drawn["y"] ** 2).tolist() == pytest.approx([1] * period, abs=0.15)


def test_a_period_may_be_given_where_values_are_missing():
    values = torch.tensor([value for value in range(27) if value % 9 != 4])
    found = probes.code_geometry(embedded(circles(values, 30, (4, 11)), 0.01), values, period=30)
    assert found.frequencies == (4, 11)


@pytest.mark.parametrize("bend", [lambda x: x, torch.sqrt], ids=["straight", "compressed"])
@pytest.mark.parametrize(
    "values", [torch.arange(6).repeat(50), torch.arange(200), normal(2000).abs()], ids=len
)
def test_a_planted_line_is_a_line(values, bend):
    found = probes.code_geometry(embedded(bend(values.float())[:, None]), values)
    assert (found.shape, found.frequencies) == ("line", ())
    assert found.points["x"].corr(found.points["value"]) > 0.9


@pytest.mark.parametrize("width", [1, 2, 8, 128])
def test_a_random_code_is_unstructured(width):
    codes = [normal(n, width, seed=seed) for n in (3, 4, 5, 8, 16, 59) for seed in range(10)]
    shaped = sum(probes.code_geometry(x, torch.arange(len(x))).shape != "unstructured" for x in codes)
    # A few points in one or two dimensions do now and then fall on a line or a circle.
    assert shaped <= (width <= 2)


def test_one_hot_constant_waving_and_renumbered_codes_are_unstructured():
    values = torch.arange(24)
    ring, order = circles(values, 24, (5,)), normal(24).argsort()
    for code in torch.eye(24), torch.full((24, 4), 0.1), embedded(ring[:, :1], 0.01), embedded(ring[order]):
        assert probes.code_geometry(code, values).shape == "unstructured"


def test_padding_and_unlabelled_tokens_are_left_out():
    values = torch.arange(12).repeat(10, 1)
    vectors = embedded(circles(values.flatten(), 12, (5,))).view(10, 12, -1)
    vectors[:2] = 100 * normal(2, 12, 48)
    values[0], mask = -100, torch.arange(10)[:, None].expand(-1, 12) != 1
    assert probes.code_geometry(vectors, values, mask=mask).frequencies == (5,)


@pytest.mark.parametrize(
    "code", [torch.eye(9), torch.arange(9.0)[:, None], circles(torch.arange(9), 9, (1, 2))]
)
def test_each_shape_is_drawn(code):
    found = probes.code_geometry(code, torch.arange(9))
    figure = found.plot()
    assert figure.layout.title.text.replace("<br>", " ") == found.summary()
    assert len(figure.data) == 1 + max(1, len(found.frequencies))


def test_bad_input_is_refused_with_the_cause():
    for cause, vectors, values in [
        ("three or more", normal(8, 4), torch.arange(8) % 2),
        ("shape of the values", normal(8, 4), torch.arange(7)),
        ("NaN", normal(8, 4).log(), torch.arange(8)),
    ]:
        with pytest.raises(ValueError, match=cause):
            probes.code_geometry(vectors, values)
