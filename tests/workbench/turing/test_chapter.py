from dataclasses import replace
from itertools import islice, pairwise

import pytest

from workbench import turing
from workbench.turing import experiments
from workbench.turing.chapter import chapter


def test_probes_find_the_scanned_symbol_only_after_attention():
    found = experiments.probe_steps(runs=128)
    before, after = (found[f"blocks.0.hook_resid_{at}", "scanned symbol"] for at in ("pre", "mid"))
    assert after.accuracy == 1
    assert before.accuracy < 0.6
    assert after.controls["shuffled"] < 0.6
    assert after.controls["untrained"] < 0.6


def test_probe_labels_line_up_with_tokens_after_left_moves_too():
    found = experiments.probe_steps(turing.load("bb4"), runs=64, length=80)
    assert found["blocks.0.hook_resid_post", "next state"].accuracy == 1


def test_wrong_steps_counts_a_changed_cell_and_an_early_halt():
    traced = turing.trace(turing.load("bb2"), stage="queue")
    *first, last = traced.configurations
    assert experiments.wrong_steps(traced) == 0
    assert experiments.wrong_steps(replace(traced, configurations=first)) == 1
    assert experiments.wrong_steps(replace(traced, configurations=[*first, replace(last, cells="1")])) == 1


def test_agreement_counts_the_tokens_that_the_transformer_misses(monkeypatch):
    monkeypatch.setattr(
        "workbench.turing.tracing.decode", lambda queue, _, prompt: islice(queue.run(prompt), 3)
    )
    (row,) = experiments.agreement([turing.load("bb2")], max_steps=10).itertuples()
    assert (row.steps, row.wrong_steps, row.wrong_tokens) == (6, 0, row.tokens - 3)


def test_a_move_costs_one_token_to_the_right_s_to_the_left_and_one_more_to_stay():
    machine = turing.load("increment")
    moves = [after.head - before.head for before, after in pairwise(machine.configurations())]
    tokens = sum({1: 1, -1: 20, 0: 21}[move] for move in moves) + 1  # The last one says "halt".
    assert experiments.tokens_by_space([machine], [20]).tokens_per_step.item() == tokens / len(moves)


def test_a_guarantee_that_is_too_wide_is_seen_to_fail(monkeypatch):
    assert experiments.guarantee_by_score([7]).exact.item()
    monkeypatch.setattr(experiments, "largest_exact_window", lambda _: 200)
    assert not experiments.guarantee_by_score([3]).exact.item()


def test_each_step_s_token_sits_in_the_column_of_the_cell_that_it_wrote():
    cells = turing.trace(turing.load("bb3"), stage="queue").cells()
    tape, tokens = (cells[(cells.panel == panel) & cells["dot"]] for panel in ("tape", "tokens"))
    assert list(tokens.column) == list(tape.column)[:-1]


@pytest.mark.parametrize("universal", [False, True])
def test_a_diagram_shows_a_user_s_text_as_text(universal):
    machine = turing.TuringMachine({("a", "_"): ("<", "R", "b")}, "a", "_", name="<b>")
    figure = turing.trace(machine, stage="queue", universal=universal).plot()
    assert figure.layout.title.text.startswith("&lt;b&gt; halted after 1 step")
    assert "&lt;" in [trace.name for trace in figure.data]


@pytest.mark.slow
def test_every_claim_of_the_chapter_reproduces():
    assert [finding.verdict for finding in chapter().findings] == ["reproduced"] * 6
