import operator
import subprocess
import sys

import numpy as np
import pytest

from workbench import rasp as r
from workbench.errors import InputError

EARLIER = r.select(r.indices, r.indices, "<")
EVERYTHING = r.select(r.indices, r.indices, lambda key, query: True)


def listed(values):
    return r.indices.map(values.__getitem__)


@pytest.mark.parametrize(
    ("keys", "queries", "predicate", "values", "expected"),
    [
        ([1, 2, 2], [0, 1, 2], operator.eq, [4, 6, 8], [0, 4, 7]),
        ([1, 2, 3], [0, 3, 4], operator.lt, [0, 12, 3], [0, 6, 5]),
        ([0, 3, 4], [1, 2, 3], operator.gt, [0, 12, 3], [7.5, 7.5, 3]),
    ],
)
def test_keys_come_first_and_rows_are_queries(keys, queries, predicate, values, expected):
    assert r.aggregate(r.select(listed(keys), listed(queries), predicate), listed(values))("xyz") == expected


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "eq", "ne", "lt", "le", "gt", "ge"]
)
def test_operators_act_on_each_position(name):
    apply, given = getattr(operator, name), [3, 1, 2]
    assert apply(r.tokens, r.indices + 1)(given) == [apply(x, i + 1) for i, x in enumerate(given)]
    assert apply(r.tokens, 2)(given) == [apply(x, 2) for x in given]
    assert apply(np.int64(2), r.tokens)(given) == [apply(2, x) for x in given]


def test_logic_and_unary_operators():
    a, late = r.tokens == "a", r.indices > 1
    assert (a & late)("abab") == [False, False, True, False]
    assert (a | late)("abab") == [True, False, True, True]
    assert (a ^ late)("abab") == [True, False, False, True]
    assert (~a)("ab") == [False, True]
    assert r.where(a, r.indices, "{}")("aba") == [0, "{}", 2]
    assert abs(-round(r.tokens))([1.4, -2.6]) == [1, 3]
    assert r.zip_map(max, r.tokens, r.indices, 1)([0, 5, 0]) == [1, 5, 2]


def test_selectors_combine():
    same = r.select(r.tokens, r.tokens, "==")
    assert (same & EARLIER)("aba") == [[0, 0, 0], [0, 0, 0], [1, 0, 0]]
    assert (same | EARLIER)("aba") == [[1, 0, 1], [1, 1, 0], [1, 1, 1]]
    assert (~same)("aba") == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    assert r.selector_width(r.select(r.tokens, "a", "=="))("aba") == [2, 2, 2]


def test_a_causal_run_equals_a_run_on_each_prefix():
    share = r.aggregate(EVERYTHING, r.tokens == "a") + r.length
    assert share("abba", causal=True) == [share("abba"[:end])[-1] for end in range(1, 5)]


def test_a_mean_is_rounded_once():
    assert r.aggregate(EVERYTHING, r.tokens)([0.1, 0.2, 0.3]) == [0.2] * 3
    assert (r.aggregate(EVERYTHING, r.tokens == "x") > 0.7)("xxxxxxxyyy") == [False] * 10


def test_other_values_pass_through_only_if_they_agree():
    assert r.aggregate(EARLIER, r.tokens, default=None)("aab") == [None, "a", "a"]
    with pytest.raises(InputError, match="position 2: cannot average 'a' and 'b'"):
        r.aggregate(EARLIER, r.tokens)("abc")


def test_naming_leaves_the_original_alone():
    assert "n = " in repr((r.indices + 1).named("n"))
    assert r.tokens.named("input")("ab") == ["a", "b"]
    assert r.length.named("n").name == "n"
    assert (r.tokens.name, r.length.name) == ("tokens", "length")


def test_a_selector_written_twice_is_one_head():
    means = [r.aggregate(r.select(r.indices, r.indices, "<="), r.tokens == letter) for letter in "ab"]
    assert ((means[0] - means[1]).layers, (means[0] - means[1]).heads) == (1, 1)


def test_a_key_made_of_token_and_position_costs_a_layer():
    same = r.select(r.tokens, r.tokens, "==")
    assert (r.selector_width(same & EARLIER).layers, r.selector_width(same | EARLIER).layers) == (1, 2)
    assert r.selector_width(~(same | EARLIER)).layers == 1


def test_shared_operations_are_computed_and_spelled_once():
    doubled = r.indices
    for _ in range(100):
        doubled = doubled + doubled
    assert doubled("ab") == [0, 2**100]
    assert len(repr(doubled)) < 2000


def test_the_deepest_program_allowed_runs():
    program = r.indices
    for _ in range(200):
        program = r.selector_width(r.select(program, program, "<") & EARLIER)
    assert program("abc") == [0, 1, 2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: 0 < r.indices < 3, "no single truth value"),
        (lambda: EARLIER and EARLIER, "no single truth value"),
        (lambda: EARLIER & r.tokens, "only to another selector"),
        (lambda: r.tokens + EARLIER, "not a sequence"),
        (lambda: r.select(r.tokens, r.tokens, "=<"), "unknown predicate"),
        (lambda: r.select(r.tokens, operator.eq, r.tokens), "needs a function last"),
        (lambda: r.select([1, 2], r.tokens, "=="), "a list is not"),
        (lambda: r.aggregate(r.tokens, EARLIER), "selector"),
        (lambda: r.aggregate(EARLIER, r.tokens, r.tokens), "one value"),
        (lambda: r.tokens.map("upper"), "needs a function"),
        (lambda: r.tokens(5), "string or a list"),
        (lambda: (1 / r.indices)("ab"), r"\(1 / indices\) is undefined at position 0"),
        (lambda: sum([r.indices] * 500), "more than 200 operations"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_the_flow_shows_each_layer():
    flow = r.library.reverse.flow("abc")
    assert flow.table[["layer", "variable", "values"]].values.tolist()[2:] == [
        [0, "length", [3, 3, 3]],
        [0, "opposite", [2, 1, 0]],
        [1, "reverse", ["c", "b", "a"]],
    ]
    assert flow.heads[1, 0][1] == np.eye(3)[::-1].tolist()
    assert np.array_equal(flow.plot().data[1].z, np.eye(3)[::-1])
    assert "a  ·  ·  ■" in str(flow)


def test_tokens_stay_text_in_displays():
    given = ["<b>", "x"]
    flow = r.library.reverse.flow(given)
    for page in (EARLIER(given)._repr_html_(), flow._repr_html_(), str(flow.plot().to_dict())):
        assert "&lt;b&gt;" in page
        assert "<b>" not in page


def test_the_interpreter_needs_no_torch():
    script = "import sys, workbench; workbench.rasp.library.sort('ba'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
