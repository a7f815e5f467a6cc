import itertools
import math
import random

import pytest
import torch

import workbench as wb
from workbench import rasp as r
from workbench.rasp import tables
from workbench.rasp.compiler import weights
from workbench.rasp.random_programs import Generator, census, outcome

EARLIER, SO_FAR = r.select(r.indices, r.indices, "<"), r.select(r.indices, r.indices, "<=")
SAME = r.select(r.tokens, r.tokens, "==")
PREVIOUS = r.select(r.indices, r.indices - 1, "==")


def is_exact(program, vocab, longest=4, causal=False):
    compiled = r.compile(program, vocab, longest, causal=causal)
    texts = (text for n in range(longest + 1) for text in itertools.product(vocab, repeat=n))
    return all(outcome(compiled, text) == outcome(program, text, causal) for text in texts)


def test_a_threshold_on_a_running_share():
    compiled = r.compile(r.aggregate(SO_FAR, r.tokens == "x") > 0.9, "xy", 5)
    assert compiled("xyxxx") == [True, False, False, False, False]


def test_an_empty_selection_is_still_the_default_when_mapped():
    previous = r.aggregate(PREVIOUS, r.tokens, default=None)
    compiled = r.compile(previous.map(lambda token: token and token.upper()), "ab", 4)
    assert compiled("aab") == [None, "A", "A"]
    with pytest.raises(wb.InputError, match="undefined at position 0"):
        r.compile(previous.map(str.upper), "ab", 4)("aab")


@pytest.mark.parametrize(
    ("program", "vocab"),
    [
        (r.tokens, "ab"),
        (r.indices * 2, "ab"),
        (r.zip_map(lambda token, index: token * index, r.tokens, r.indices), "ab"),
        (r.selector_width(SAME & EARLIER), "abc"),
        (r.selector_width(SAME | EARLIER), "abc"),
        (r.aggregate(~SAME | PREVIOUS, r.indices, default=-1), "abc"),
        (r.aggregate(EARLIER, r.tokens, default=0.25), [-3, 0.1, 2.75]),
        (r.aggregate(EARLIER, r.tokens, default="none"), [math.pi, math.e, 1000]),
        (r.aggregate(SO_FAR, r.tokens.map(lambda token: token * 0.1)), [1, 2, 3]),
        (r.aggregate(SO_FAR, r.aggregate(SO_FAR, r.tokens)), [0, 1]),
        (r.aggregate(EARLIER, r.tokens), ["a", 1, 2]),
        (r.aggregate(SAME, r.tokens).map(repr), [1, 1.0, True]),
        (r.aggregate(PREVIOUS, r.tokens, default=math.nan), [math.inf, 1]),
        (r.aggregate(r.select(r.indices, -1, "=="), r.tokens, default=7), [1, 2]),
        (1 / r.selector_width(SAME & EARLIER), "ab"),
        (r.aggregate(SO_FAR, r.tokens) * r.aggregate(~SO_FAR, r.tokens) + r.length, [0, 1]),
    ],
    ids=lambda value: repr(value).splitlines()[-1][:50],
)
def test_exact_on_every_input(program, vocab):
    assert is_exact(program, vocab)


def test_few_inputs_narrow_a_value_set_that_would_pass_the_limit():
    program = r.aggregate(
        SO_FAR, r.aggregate(EARLIER, r.aggregate(SO_FAR, r.tokens), default=1.0), default=False
    )
    assert is_exact(program, [0, 1], longest=6)


def test_exact_when_causal():
    assert is_exact(r.library.most_frequent, "ab", causal=True)


def test_exact_on_long_inputs():
    text = random.Random(0).choices("()", weights=[3, 2], k=100)
    assert r.compile(r.library.dyck1, "()", 100)(text) == r.library.dyck1(text)


def test_a_large_table_is_split_over_two_layers():
    first, second, third = (r.aggregate(selector, r.tokens) for selector in (SO_FAR, ~SO_FAR, SAME))
    program = (first > second) + third
    compiled = r.compile(program, [0, 1], 12)
    texts = [random.Random(seed).choices([0, 1], k=12) for seed in range(20)]
    assert (program.layers, compiled.model.cfg.n_layers) == (1, 2)
    assert compiled.run(texts) == list(map(program, texts))


def token_at(place):
    return r.aggregate(r.select(r.indices, place, "=="), r.tokens)


def test_a_choice_among_looked_up_tokens_takes_no_unit_for_the_branch_not_taken():
    zeros = r.select(r.tokens, 0, "==")
    mark = r.aggregate(zeros & r.select(r.selector_width(SAME), r.selector_width(zeros), "=="), r.indices)
    otherwise = r.where(r.tokens == token_at(mark + 2), 9, r.tokens + 1)
    program = r.where(r.indices == mark + 2, token_at(mark + 1), otherwise)
    compiled = r.compile(program, range(10), 10, causal=True)
    draws = random.Random(0)
    texts = [draws.choices(range(10), [4] + [1] * 9, k=draws.randint(6, 10)) for _ in range(60)]
    assert compiled.run(texts) == [program(text, causal=True) for text in texts]
    assert compiled.model.cfg.n_layers == program.layers
    assert compiled.model.cfg.d_mlp < 3000


def test_a_table_that_would_pass_the_limit_on_weights_is_split(monkeypatch):
    program = token_at(0) + token_at(1) + token_at(2) + r.tokens
    monkeypatch.setattr(weights, "MAX_WEIGHTS", 1_000_000)
    compiled = r.compile(program, range(9), 4)
    texts = [random.Random(seed).choices(range(9), k=4) for seed in range(50)]
    assert (program.layers, compiled.model.cfg.n_layers) == (1, 2)
    assert compiled.run(texts) == list(map(program, texts))


def assert_no_silent_disagreement(seeds, max_length):
    table = census(seeds, max_length)
    assert table.depth.min() >= 3
    assert table.disagreements.sum() == 0
    assert (table.refusal == "").mean() >= 0.9
    assert table.undefined.sum() < 0.2 * table.inputs.sum()


def test_random_programs():
    assert_no_silent_disagreement(range(30), 4)


def test_the_census_counts_a_wrong_model(monkeypatch):
    monkeypatch.setattr(r.Compiled, "run", lambda self, sequences: [["wrong"]] * len(sequences))
    table = census(range(2), 3)
    assert table.disagreements.sum() == table.inputs.sum() > 0


@pytest.mark.slow
def test_many_random_programs():
    assert_no_silent_disagreement(range(200), 5)


def test_the_random_programs_use_every_primitive():
    text = "\n".join(repr(Generator(seed).program()) for seed in range(40))
    words = ["tokens", "indices", "length", "aggregate(", "default=", "selector_width(", "where(", "repr("]
    assert all(word in text for word in [*words, ") & select", ") | select", "~(select", " + ", " < "])


def test_the_answers_come_from_the_weights():
    compiled = r.compile(r.library.histogram, "helo", 8)
    assert isinstance(compiled.model, wb.HookedTransformer)
    logits = compiled.model(torch.tensor([[4, 0, 1, 2, 2, 3]]))
    assert [compiled.classes[c] for c in logits[0, 1:].argmax(-1)] == compiled("hello") == [1, 1, 2, 2, 1]
    assert compiled.run("hello") == [[1, 1, 2, 2, 1]]
    compiled.model.blocks[0].attn.W_Q.data.zero_()
    assert compiled("hello") == [5] * 5


def test_each_variable_has_its_subspace():
    compiled = r.compile(r.library.sort, "abc", 4)
    resid = compiled.model(compiled.encode(["cab"])[0], stop_at_layer=1)[0, 1:]
    rank = resid[:, compiled.model.subspaces["rank"]]
    torch.testing.assert_close(rank, torch.eye(8).to(rank)[[2, 0, 1]])
    flow = r.library.sort.flow("cab").table
    assert compiled.variables("cab") == dict(zip(flow.variable, flow["values"], strict=True))


def test_encodings_are_inferred():
    share = r.aggregate(SO_FAR, r.tokens).named("share")
    table = r.compile(r.aggregate(PREVIOUS, share > 2), [0, 1, 7], 12).encodings.set_index("variable")
    assert table.loc["share", ["encoding", "dimensions"]].tolist() == ["number", 1]
    assert table.loc["output", "head_writes"] == "one-hot"


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        ("abz", "token 'z' is not in the vocabulary"),
        ([["a"]], "not in the vocabulary"),
        ("ababa", "too long"),
    ],
)
def test_bad_inputs(sequence, message):
    with pytest.raises(wb.InputError, match=message):
        r.compile(r.library.reverse, "ab", 4)(sequence)


@pytest.mark.parametrize(
    ("program", "vocab", "message"),
    [
        (r.aggregate(SO_FAR, r.tokens), [17**n for n in range(9)], r"aggregate\(.* more than 10,000 values"),
        (r.aggregate(SO_FAR, r.aggregate(SO_FAR, r.tokens)).named("m"), [0, 1], "^m = .* 10,000 values"),
        (r.aggregate(SO_FAR, r.tokens) * r.aggregate(SAME, r.tokens), [0, 9, 10], "combinations"),
        (r.selector_width(r.select(r.tokens * 16 + r.indices, 0, "<")), range(100), "key or query is 1,024"),
        (r.selector_width(r.select(r.tokens, r.indices, "<")), "ab", "predicate fails"),
        (r.tokens.map(list), "ab", "numbers, strings or tuples"),
        (r.tokens + 1, "ab", "fails on every value"),
        (r.aggregate(SO_FAR, r.tokens), [10**15, 10**15 + 1], "too close"),
        (r.aggregate(SO_FAR, r.tokens), [0, 10**400], "beyond 1e"),
        (r.tokens.map(lambda token, calls=itertools.count(): next(calls)), "ab", "impure"),  # noqa: B008
    ],
    ids=range(10),
)
def test_a_refusal_names_the_operation_and_the_reason(program, vocab, message):
    with pytest.raises(r.Refused, match=message):
        r.compile(program, vocab, 16)


def test_the_limit_on_weights(monkeypatch):
    monkeypatch.setattr(weights, "MAX_WEIGHTS", 10_000)
    with pytest.raises(r.Refused, match="limit of 10,000 weights"):
        r.compile(r.library.sort, "abc", 16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SAME, "ab", 4), "program is needed"),
        ((r.tokens, "", 4), "empty"),
        ((r.tokens, 4, "ab"), "max_length"),
        ((r.tokens, 4, 4), "vocabulary must be"),
        ((r.tokens, range(10**12), 4), "limit"),
        ((r.tokens, "ab", tables.MAX_LENGTH + 1), "max_length"),
    ],
    ids=range(6),
)
def test_bad_arguments(arguments, message):
    with pytest.raises(wb.InputError, match=message):
        r.compile(*arguments)
