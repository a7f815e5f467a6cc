"""The command, the drawings and the report's sections."""

import json
from xml.etree import ElementTree

import pytest

from workbench.arguments import exit_status
from workbench.automata import analyse, cascade, from_table, load
from workbench.automata.chapter.algebra import algebra_section, own_algebra_section
from workbench.automata.chapter.constructions import constructions_section
from workbench.automata.command import main
from workbench.findings import Figure, Finding

MARKUP = from_table([[1, 0], [0, 0]], states=["<script>", "a&b"], symbols=["<b>", "$x$"], name="<script>")


def test_json_stands_alone_on_standard_output(capsys):
    assert exit_status(main, ["--regex", "(aa)*b", "--json", "--start", "1"]) == 0
    found = json.loads(capsys.readouterr().out)
    expected = {"states": 4, "symbols": 2, "semigroup_size": 5, "idempotents": 2, "subgroup_orders": [1, 2]}
    assert found.items() >= (expected | {"solvable": True, "start": "1"}).items()


def test_the_text_names_the_group_in_the_way_or_the_levels(capsys):
    main(["s5"])
    assert "stops at A5" in capsys.readouterr().out
    main(["S3", "--cayley"])
    assert "level 1    counter mod 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments", [[], ["S3", "--regex", "a"], ["S3", "--start", "x"], ["S6", "--cayley"]]
)
def test_bad_commands_exit_with_one_line(arguments, capsys):
    assert exit_status(main, arguments) == 2
    captured = capsys.readouterr()
    assert (captured.out, captured.err.count("\n")) == ("", 1)


def svg_texts(drawn):
    return [element.text for element in ElementTree.fromstring(drawn._repr_svg_()).findall("{*}text")]


@pytest.mark.parametrize("name", ["C1", "parity", "grid9", "Q8", "dyck"])
def test_a_drawing_names_every_state_but_the_sink(name):
    assert set(load(name).states) - set(svg_texts(load(name))) <= {"sink"}


def test_unconnected_states_are_drawn_and_large_automata_are_not():
    assert {"p", "q", "r"} <= set(svg_texts(from_table([[0], [1], [2]], states="pqr")))
    assert load("S6")._repr_svg_() is None


def test_a_cascade_draws_its_levels():
    assert "level 2: counters mod 2, 2" in svg_texts(cascade(load("S4")))


def test_names_stay_text():
    assert {"<script>", "a&b"} <= set(svg_texts(MARKUP))
    assert "<script>" not in analyse(MARKUP)._repr_html_() + cascade(MARKUP)._repr_svg_()
    plots = [item.plot for item in own_algebra_section(MARKUP).items if isinstance(item, Figure)]
    for plot in (*plots, analyse(MARKUP).plot()):
        shown = json.dumps(json.loads(plot.to_json()))
        assert "&lt;script&gt;" in shown
        assert not any(markup in shown for markup in ("<script>", "<b>", "$x$"))


def test_a_section_survives_an_algebra_past_the_limit():
    assert "not worked out" in own_algebra_section(load("grid200")).items[-1]


@pytest.mark.slow
def test_every_finding_on_algebra_and_constructions_is_reproduced():
    items = algebra_section().items + constructions_section().items
    assert [item.verdict for item in items if isinstance(item, Finding)] == ["reproduced"] * 5
