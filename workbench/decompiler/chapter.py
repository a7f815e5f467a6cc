"""The report's page on decompiled programs: one found as the page is made, and a recorded table."""

import json
from collections.abc import Callable

import pandas as pd

import probes
from workbench.decompiler import figures
from workbench.decompiler.passes import decompile
from workbench.decompiler.printing import percent
from workbench.decompiler.program import MOST_TERMS
from workbench.decompiler.showing import program_items
from workbench.findings import Chapter, Check, Figure, Finding, Listing, Section, Table, all_of
from workbench.shipped import DATA
from workbench.training.runs import Run

RECORDED = DATA / "programs" / "table.json"
_LIVE, _EFFORT = "parity-scratchpad", 0.03
_SHOWN = {
    "huang/copy": "copies distinct values: a previous-token head, and then an induction head",
    "arena/cumsum": "gives the sign of a running sum",
    "arena/palindrome": "tells palindromes, and never checks positions 17 and 19",
    "parity-100": "gives the parity of 100 bits. `T1` is fitted to its answers, not read from its weights",
    "counting-64-brackets": "counts the ones in four regions, by weighing them against brackets",
}


def chapter(load: Callable[[str], Run]) -> Chapter:
    recorded = json.loads(RECORDED.read_bytes())
    table = pd.DataFrame(recorded["rows"])
    tried = table[(table.outcome != "refused") & (table.asked < 1)]
    short = tried[tried.outcome != "none short"]
    summary = (
        f"{len(short)} of {len(tried)} trained transformers become programs of at most {MOST_TERMS} terms "
        f"that give all their answers on 99% of fresh sequences. A term is one table applied to "
        f"one variable. Of these, {(2 * short.terms <= short.unpruned).sum()} have at most half the terms "
        f"of the whole model, and {(short.outcome == 'fully named').sum()} have no table left to look up."
    )
    sections = _live(load(_LIVE)), _every_model(table, tried, recorded), _listings(short.set_index("model"))
    question = "Can a trained transformer be turned into a short program that a person can read?"
    source = "Huang, Bakalova, Bhattamishra, Merrill and Hahn, on decompiling transformers, arXiv 2602.08857"
    return Chapter("decompiler", "From weights to programs", summary, sections, source, question)


def _live(run: Run) -> Section:
    trained, untrained = (
        decompile(model, run.task, effort=_EFFORT) for model in (run.model, probes.untrained_copy(run.model))
    )
    checks = (
        Check("Agreement of the trained model's program", trained.agreement, "≥", 0.99),
        Check("Its share of the whole model's terms", trained.terms / trained.rung(-1).terms, "≤", 0.25),
        all_of("Untrained copies for which none is reported", [untrained.doubt is not None]),
    )
    control = (
        "Size alone is no evidence, since random weights may give a nearly constant answer. So a program "
        f"counts only if the model beats a guess. With the weights shuffled: {untrained.summary()}"
    )
    method = (
        "The decompiler rewrites a transformer exactly, as selects, aggregates, maps and projections. It "
        "cuts what it can while the answers stay the model's, and then names the tables that it can. "
        f"Here is `{_LIVE}`, which writes the parity so far after each bit. {trained.summary()}"
    )
    claim = Finding(
        "A short program is reported for a trained model, and withheld for an untrained one.",
        checks,
        ours=True,
    )
    return Section("One model, and a control", (method, *program_items(trained, "example"), control, claim))


def _every_model(table: pd.DataFrame, tried: pd.DataFrame, recorded: dict[str, str]) -> Section:
    theirs, command = tried[tried.huang.notna()], recorded["command"]
    found, expected = theirs.outcome != "none short", theirs.huang == "a program"
    checks = (
        all_of("Models that generalise in length and have a short program", found[expected].tolist()),
        all_of("Models that do not, and have none", (~found[~expected]).tolist()),
    )
    claim = "Models that generalise in length decompile to short programs, and the others do not."
    published = (
        "a program for 26 of 27 models that generalise, and for none of 21 that do not; "
        f"ours need to hold only at the lengths of training, and our bar of {MOST_TERMS} terms was not fixed "
        "in advance"
    )
    sizes = (
        "Grey is the whole model. The other dot is the shortest program found at 99% agreement: the further "
        "left, the more was cut."
    )
    caption = (
        "Agreement is the share of fresh sequences on which all answers are the model's. Mistakes matched "
        "is the share of the model's wrong answers that the program gives too. Times are CPU seconds on one "
        f"{recorded['hardware']}. `arena` models are Callum McDougall's, `huang` Huang et al.'s, `gross` "
        "Jason Gross's and `zhong` Zhong et al.'s, which are in no layout that can be converted."
    )
    items = (
        Figure(
            "sizes", figures.sizes(tried), tried[["model", "unpruned", "terms", "outcome"]], sizes, command
        ),
        Table("models", shown(table), caption, command),
        Finding(claim, checks, published),
    )
    return Section("Every model", items)


def shown(table: pd.DataFrame) -> pd.DataFrame:
    """The recorded rows as text."""
    whole = table[["unpruned", "terms", "numbers", "mistakes", "seconds"]].map("{:,.0f}".format)
    matched = table.mistakes_matched.map(percent) + " of " + whole.mistakes
    columns = {
        "model": table.model.where(table.asked < 1, table.model + ", at 100%"),
        "outcome": table.outcome,
        "terms": whole.terms + " of " + whole.unpruned,
        "numbers": whole.numbers,
        "agreement": table.agreement.map(percent),
        "mistakes matched": matched.where(table.mistakes > 0, ""),
        "seconds": whole.seconds,
        "Huang et al.": table.huang.fillna(""),
    }
    text = pd.DataFrame(columns)
    text.loc[table.outcome == "refused", "terms":"seconds"] = ""
    return text


def _listings(short: pd.DataFrame) -> Section:
    items: list[str | Listing] = []
    for name in (name for name in _SHOWN if name in short.index):
        items += [f"`{name}` {_SHOWN[name]}. {short.verified[name]}", Listing(short.listing[name])]
    return Section("Five programs", tuple(items))
