"""Measured comments on what has no name: where attention goes, and what the answer depends on."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from torch import Tensor

from workbench.decompiler.cases import Frame
from workbench.decompiler.code import INDICES, LOGITS, ONE, PROMPTS, TOKENS
from workbench.decompiler.naming import closest, flow_of
from workbench.decompiler.running import Execution
from workbench.decompiler.templates import Labels

_MOST_TOKENS, _MOST_PROMPTS, _MOST_POSITIONS = 8, 8, 40


def notes_on(run: Execution, frame: Frame, names: dict[str, str]) -> dict[str, list[str]]:
    selects = run.code.of_kind("select")
    unnamed = (name for name, line in selects.items() if not all(term.rule for term in line.terms))
    notes = {name: [*_by_token(run, frame, name), *_by_position(run, frame, name)] for name in unnamed}
    has_one_answer = run.inputs.asked.shape[1] == 1 and run.inputs.real.all() and not frame.prompts
    return notes | {LOGITS: list(_on_the_answer(run, frame, names)) if has_one_answer else []}


def _by_token(run: Execution, frame: Frame, name: str) -> Iterator[str]:
    tokens = frame.labels(TOKENS)
    if len(tokens) > _MOST_TOKENS:
        return
    if frame.prompts and name not in run.code.everywhere:
        for prompt, flow in enumerate(flow_of(run, name, TOKENS, PROMPTS).T[:_MOST_PROMPTS]):
            yield from [f"prompt {prompt} attends to {_shares(flow, tokens)}"] if flow.any() else []
    else:
        yield f"attends to {_shares(flow_of(run, name, TOKENS, ONE)[:, 0], tokens)}"


def _shares(flow: Tensor, labels: Labels) -> str:
    shares = sorted(zip((flow / flow.sum()).tolist(), labels, strict=True), key=lambda each: -each[0])
    return ", ".join(f"{label!r} {share:.0%}" for share, label in shares if share >= 0.005)


def _by_position(run: Execution, frame: Frame, name: str) -> Iterator[str]:
    """The relation between positions that a select is nearest to, and the queries that follow it."""
    if frame.prompts or frame.width > _MOST_POSITIONS:
        return
    flow, even = (flow_of(run, name, INDICES, INDICES, even) for even in (False, True))
    # Attention on a query's own position says nothing about which others it is compared with.
    flow, even = flow.fill_diagonal_(0), even.fill_diagonal_(0)
    for gain, (rule, holds) in closest(INDICES, INDICES, (), flow, even * flow.sum() / even.sum())[:1]:
        following = ((flow * holds).sum(0) > flow.sum(0) / 2) & (flow.sum(0) > flow.sum(0).max() / 4)
        if gain > 0.25 and rule.numbers and following.sum() > 2:
            at = following.nonzero()[:, 0].tolist()
            gaps = sorted(set(range(at[0], at[-1])) - set(at))
            text = f"apart from k == q, attends mostly to {rule.text} ({rule.word}) at q = {_ranges(at)}"
            yield f"{text}, but not at q = {_ranges(gaps)}" if gaps else text


def _on_the_answer(run: Execution, frame: Frame, names: dict[str, str]) -> Iterator[str]:
    """The positions that count for each of two classes, and those whose token makes no difference."""
    tokens, code, changes = run.inputs.tokens, run.code, {}
    if frame.width > _MOST_POSITIONS:
        return
    for term in code.lines[LOGITS].terms if len(frame.classes) == 2 else ():
        if code.origin(term.reads[0]) == INDICES and code.undivided(term.reads[0]) != INDICES:
            lead = term.table[: frame.width, 1] - term.table[: frame.width, 0]
            for name, gain in zip(frame.classes, (lead.median() - lead, lead - lead.median()), strict=True):
                if places := (gain > 0.4 * gain.abs().max()).nonzero()[:, 0].tolist():
                    yield f"{name!r} gains where {names[term.reads[0]]} is {_ranges(places)}"
    for place in (tokens != tokens[0]).any(0).nonzero()[:, 0].tolist():
        edited = tokens.clone()
        edited[:, place] = tokens[:, place].roll(1)
        answers = Execution(code, replace(run.inputs, tokens=edited)).logits.argmax(-1)
        changes[place] = int((answers != run.logits.argmax(-1)).sum())
    if ignored := [place for place, count in changes.items() if 20 * count < max(changes.values())]:
        yield f"the answer hardly depends on the tokens at positions {', '.join(map(str, ignored))}"


def _ranges(numbers: Iterable[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0])]
    return ", ".join(f"{run[0]}–{run[-1]}" if run[1:] else str(run[0]) for run in runs)
