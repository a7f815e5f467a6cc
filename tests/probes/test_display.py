"""Every instrument's result displays, draws, and is the same on a GPU."""

import pandas as pd
import plotly.graph_objects as go
import pytest
import torch
from plotly.subplots import make_subplots

import probes
from probes import theme
from workbench.devices import resolve_device

MARKUP = "<a href='x'>$y$</a>"
NAMES = [MARKUP + str(number) for number in range(4)]
POST, PATTERN = "blocks.0.hook_resid_post", "blocks.0.attn.hook_pattern"
INSTRUMENTS = {
    "probe": lambda m, x, y: probes.linear_probe(probes.capture(m, x, POST)[POST], x, method="logistic"),
    "probes": lambda m, x, y: probes.probe_all(probes.capture(m, x, POST), {MARKUP: x, "b": y.float()}),
    "positions": lambda m, x, y: probes.probe_all(
        probes.capture(m, x[:, :2], POST), {MARKUP: x[:, :2]}, by_position=True
    ),
    "sweep": lambda m, x, y: probes.patch_sweep(m, x, y),
    "prefixes": lambda m, x, y: probes.patch_sweep(m, x, y, by="prefix", positions=[0, 3]),
    "layers": lambda m, x, y: probes.patch_sweep(m, x, y, by="layer", mask=x >= 0),
    "heads": lambda m, x, y: probes.ablate_heads(m, x, method="resample", mask=x >= 0),
    "swap": lambda m, x, y: probes.swap_subspace(m, x, y, POST, torch.eye(48)[4:8]),
    "steer": lambda m, x, y: probes.steer(m, x, POST, 2 * torch.eye(48)[4], positions=x > 1),
    "erase": lambda m, x, y: probes.erase(m, x, POST, x, x[:, :1].expand_as(x), metric="loss"),
    "roles": lambda m, x, y: probes.role_attention(m, x, names=NAMES, query_roles=x, query_names=NAMES),
    "sinks": lambda m, x, y: probes.attention_sinks(m, x, None, torch.arange(16).clamp(max=1), NAMES),
    "hide": lambda m, x, y: probes.ablate_roles(m, x, names=NAMES),
    "pattern": lambda m, x, y: probes.attention_pattern(m, x[0, :4], PATTERN, NAMES),
    "qk": lambda m, x, y: probes.qk_table(m, x, PATTERN, names=NAMES),
    "ov": lambda m, x, y: probes.ov_table(m, x, PATTERN, names=NAMES, class_names=NAMES),
    "neurons": lambda m, x, y: probes.describe_neurons(m, x, POST, {MARKUP: x[:, 0]}, names=NAMES),
    "lens": lambda m, x, y: probes.logit_lens(m, x, y),
    "values": lambda m, x, y: probes.value_decomposition(m, x, PATTERN, names=NAMES, queries=[-1]),
}


@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_a_result_has_a_titled_figure_and_keeps_the_users_text_as_text(copier, copy_task, instrument):
    result = INSTRUMENTS[instrument](copier, *copy_task)
    figure = result.plot()
    assert figure.layout.title.text.replace("<br>", " ") == theme.text(result.summary())
    assert any(axis.title.text for axis in figure.select_xaxes()) and figure.layout.yaxis.title.text
    assert "<a " not in str(figure.to_dict()) + result._repr_html_()
    assert str(result).startswith(result.summary())


@pytest.mark.gpu
@pytest.mark.parametrize("inputs_on", ["cpu", "gpu"])
@pytest.mark.parametrize("instrument", [name for name in INSTRUMENTS if name != "pattern"])
def test_a_gpu_gives_the_same_table(copier, copy_task, instrument, inputs_on):
    # Random weights have no ties, which two devices could break differently.
    model = copier.cfg.build(0)
    expected = INSTRUMENTS[instrument](model, *copy_task).table
    gpu = resolve_device()
    inputs = (x.to(gpu) if inputs_on == "gpu" else x for x in copy_task)
    found = INSTRUMENTS[instrument](model.to(gpu), *inputs).table
    pd.testing.assert_frame_equal(found, expected, atol=0.02, rtol=0.02)


def test_colours_are_stable_and_distinct_within_a_figure():
    chosen = theme.colours([*"abcdef", "1", "BoS"])
    assert len(set(chosen.values())) == 8
    assert (chosen["1"], chosen["BoS"]) == (theme.colour("1"), theme.colour("bos"))


def test_a_long_title_wraps_and_makes_room():
    short, long = (theme.style(go.Figure(), "word " * count).layout for count in (3, 40))
    assert long.title.text.count("<br>") == 2
    assert long.margin.t > short.margin.t


def test_only_the_outer_axes_of_a_grid_are_labelled():
    figure = theme.style(make_subplots(2, 2), "title", "x", "y")
    assert [axis.title.text for axis in figure.select_xaxes()] == [None, None, "x", "x"]
    assert [axis.title.text for axis in figure.select_yaxes()] == ["y", None, "y", None]
