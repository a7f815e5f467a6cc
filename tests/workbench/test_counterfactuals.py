"""The shipped tasks' counterfactuals, against loops that read one token at a time."""

import pytest

import workbench as wb
from workbench.counting.task import CLOSE, ONE, OPEN

Simulation, Counting = wb.automata.Simulation, wb.counting.Counting


def states(automaton, symbols, swap_at=None, swapped=None):
    state, run = automaton.start, []
    for place, symbol in enumerate(symbols):
        state = swapped if place == swap_at else automaton.table[state][symbol]
        run.append(state)
    return run


def sides(task):
    return (task.sample(40, seed, device="cpu") for seed in (0, 1))


@pytest.mark.parametrize("position", [0, 4, -1])
@pytest.mark.parametrize(("name", "labels"), [("S3", "state"), ("grid4", "state"), ("C3", "start")])
def test_an_automaton_goes_on_from_the_sources_state(name, labels, position):
    task = Simulation(name, length=9, labels=labels)
    (base, source), automaton = sides(task), task.automaton
    expected = [
        [task.classes[s] for s in states(automaton, ours, position % 9, states(automaton, theirs)[position])]
        for ours, theirs in zip(base.tokens.tolist(), source.tokens.tolist(), strict=True)
    ]
    assert expected != base.targets.tolist()
    for variable in ("state", "element"):
        assert task.counterfactual(base, source, variable, position).tolist() == expected


@pytest.mark.parametrize(("position", "known"), [(4, 3), (5, 4)])
def test_a_scratchpad_leaves_the_answers_after_its_next_note_open(position, known):
    task = Simulation("C3", length=6, scratchpad=True)
    base, source = sides(task)
    given = task.counterfactual(base, source, "state", position)
    for row, ours, theirs in zip(given.tolist(), base.tokens.tolist(), source.tokens.tolist(), strict=True):
        expected = states(task.automaton, ours[::2], 2, states(task.automaton, theirs[::2])[2])[:known]
        if position % 2:
            expected[2] = states(task.automaton, ours[::2])[2]
        assert (row[::2], set(row[1::2])) == (expected + [-100] * (6 - known), {-100})


def counted(tokens, variable=None, position=None, value=None):
    """Each region's count, and the region and count at each token."""
    counts, inside, seen = [0, 0, 0, 0], False, []
    regions = 0
    for place, token in enumerate(tokens):
        regions, inside = regions + (token == OPEN), token == OPEN or (inside and token != CLOSE)
        region = regions if inside and token != OPEN else 0
        counts[value if (variable, place) == ("region", position) else region] += token == ONE
        if (variable, place) == ("count", position) and region:
            counts[region] = value
        seen.append({"region": region, "count": counts[region] if region else 0})
    return counts[1:], seen


@pytest.mark.parametrize("answers_at", ["prompts", "brackets", "queries"])
@pytest.mark.parametrize("variable", ["count", "region"])
def test_counting_goes_on_from_the_sources_count_or_region(variable, answers_at):
    task = Counting(length=24, regions=3, answers_at=answers_at)
    base, source = sides(task)
    for position in (5, 12, 20):
        given = task.counterfactual(base, source, variable, position)
        expected = [
            counted(ours, variable, position, counted(theirs)[1][position][variable])[0]
            for ours, theirs in zip(base.tokens.tolist(), source.tokens.tolist(), strict=True)
        ]
        assert given[base.targets != -100].view(-1, 3).tolist() == expected
        assert (given == -100).equal(base.targets == -100) and not given.equal(base.targets)


def test_a_pair_with_padding_at_the_position_is_not_scored():
    task = Simulation("C3", length=4)
    base, source = (task.encode(texts, device="cpu") for texts in (["1111", "11"], ["0000", "0000"]))
    assert task.counterfactual(base, source, "state", 2).tolist() == [[1, 2, 0, 1], [-100] * 4]
    assert task.counterfactual(base, source, "state", 0)[1].tolist() == [0, 1, -100, -100]


@pytest.mark.parametrize(
    ("task", "variable", "undefined"),
    [(Simulation("S3", length=8), "state", "abelian"), (Counting(length=8), "count", "segment")],
)
def test_what_has_no_counterfactual_is_refused(task, variable, undefined):
    base, source = sides(task)
    for cause, arguments in {
        f"only `{variable}`": (source, undefined, 3),
        "same shape": (source[:5], variable, 3),
        "position 20 is outside": (source, variable, 20),
    }.items():
        with pytest.raises(wb.InputError, match=cause):
            task.counterfactual(base, *arguments)
