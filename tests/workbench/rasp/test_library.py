import itertools
import random
import string
from collections import Counter

import pytest

from workbench import rasp as r


def double_histogram(text):
    counts = Counter(text)
    return [list(counts.values()).count(counts[token]) for token in text]


def most_frequent(text):
    return [token for token, _ in Counter(text).most_common()] + ["_"] * (len(text) - len(set(text)))


def dyck(text):
    stack, verdicts = [], []
    for bracket in text:
        if bracket in "([":
            stack.append(bracket)
        elif not stack or stack.pop() + bracket not in ("()", "[]"):
            break
        verdicts.append("P" if stack else "T")
    return verdicts + ["F"] * (len(text) - len(verdicts))


# The plain solution, a vocabulary, the length up to which every input is tried, and the layers and heads.
CASES = {
    "reverse": (lambda text: list(text)[::-1], "abc", 5, (2, 1)),
    "histogram": (lambda text: [text.count(token) for token in text], "abc", 5, (1, 1)),
    "double_histogram": (double_histogram, "abc", 6, (2, 2)),
    "sort": (sorted, "cab", 5, (2, 2)),
    "most_frequent": (most_frequent, "abc", 5, (3, 2)),
    "dyck1": (dyck, "()", 8, (2, 1)),
    "dyck2": (dyck, "()[]", 5, (3, 1)),
}


@pytest.mark.parametrize("name", r.library.PROGRAMS)
def test_solution_interpreter_and_model_agree_on_every_short_input(name):
    solution, vocab, longest, size = CASES[name]
    program = r.library.PROGRAMS[name]
    texts = [text for n in range(longest + 1) for text in itertools.product(vocab, repeat=n)]
    compiled = r.compile(program, vocab, longest)
    assert compiled.run(texts) == list(map(program, texts)) == list(map(solution, texts))
    assert (
        (program.layers, program.heads) == (compiled.model.cfg.n_layers, compiled.model.cfg.n_heads) == size
    )


@pytest.mark.parametrize("name", r.library.PROGRAMS)
def test_they_agree_at_random_up_to_length_16(name):
    program, vocab = r.library.PROGRAMS[name], r.library.BRACKETS.get(name, string.ascii_lowercase)
    draws = random.Random(0)
    texts = [draws.choices(vocab[: draws.randint(1, 26)], k=n) for n in range(1, 17) for _ in range(3)]
    # The task's own bracket sequences stay legal for much longer than uniform ones.
    batch = r.Rasp(program=name, symbols=vocab, length=16, min_length=16).sample(50, device="cpu")
    texts += [[vocab[token] for token in row[1:]] for row in batch.tokens.tolist()]
    assert (
        r.compile(program, vocab, 16).run(texts)
        == list(map(program, texts))
        == list(map(CASES[name][0], texts))
    )


@pytest.mark.parametrize("name", ["reverse", "sort", "most_frequent"])
def test_numbers_serve_as_tokens(name):
    vocab, draws = [3, 0, 10, -2.5], random.Random(0)
    texts = [draws.choices(vocab, k=draws.randint(1, 8)) for _ in range(40)]
    assert r.compile(r.library.PROGRAMS[name], vocab, 8).run(texts) == list(map(CASES[name][0], texts))


def test_dyck2_needs_no_later_position():
    compiled = r.compile(r.library.dyck2, "()[]", 8, causal=True)
    assert compiled("([[]])(]") == list("PPPPPTPF")
