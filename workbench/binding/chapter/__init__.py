"""The report's chapter on binding."""

from collections.abc import Callable

from workbench.binding.chapter import beyond, claims, mechanisms, schemes
from workbench.binding.diagnosis import CAPTION, diagnose
from workbench.binding.one_hot import redraw
from workbench.binding.rules import try_update_rules
from workbench.binding.surgery import swap_filler
from workbench.findings import Chapter, Figure, Finding, Section
from workbench.models.gru import GRUEncoderDecoder
from workbench.training.runs import Run

COUNTING_RUN = "counting-512"


def chapter(load: Callable[[str], Run]) -> Chapter:
    """`load` opens a shipped run of any study."""
    runs = {name: load(f"binding-{name}") for name in ("copy", "reverse", "sort", "interleave")}
    sections = (
        schemes.calibration(runs),
        schemes.final_states(runs),
        every_state := schemes.every_state(runs),
        schemes.one_hot(runs),
        rules := mechanisms.update_rules(runs),
        mechanisms.update_gate(runs["copy"]),
        surgery := mechanisms.surgery(runs),
        beyond.transformer(load("binding-reverse-transformer")),
        beyond.counting(load(COUNTING_RUN)),
    )
    fits, steps, swaps = (_figures(section) for section in (every_state, rules, surgery))
    recursion = [item for item in every_state.items if isinstance(item, Finding)][-1]
    summary = (
        f"A GRU that copies still gets {fits[0]} of sequences right with a state replaced by a sum of "
        f"filler ⊗ role, and one that reverses {fits[1]}. Swapping a filler changes that symbol alone in "
        f"{swaps[0]} and {swaps[1]} of tries. The proposed update rule stands in for {steps[1]} of the "
        f"steps in reversal, and {steps[0]} in copying. That the roles are recursive is {recursion.verdict}."
    )
    source = (
        "McCoy et al., RNNs implicitly implement tensor product representations (ICLR 2019); Yedetore and "
        "Kim, Implicit mechanisms for symbol manipulation in RNNs (poster, 2025)"
    )
    return Chapter("binding", "Symbol binding", summary, sections, source)


def _figures(section: Section) -> list[str]:
    return [check.measured for item in section.items if isinstance(item, Finding) for check in item.checks]


def run_chapter(run: Run) -> Chapter:
    """The same experiments on a user's run, as far as its architecture allows."""
    diagnosis = diagnose(run.model, run.task)
    table = diagnosis.evidence.table
    items: list[Finding | Figure] = [
        claims.model_is_a_tensor_product(table["substitution_accuracy"]),
        Figure("schemes", diagnosis.plot(), table, CAPTION),
    ]
    if isinstance(run.model, GRUEncoderDecoder):
        for name, experiment, caption in (
            ("one-hot", redraw, "One sequence's states, before and after unbinding."),
            ("update-rules", try_update_rules, "Each rule takes one of the encoder's steps."),
            ("surgery", swap_filler, "One random swap in each test sequence, with 95% intervals."),
        ):
            result = experiment(run.model, run.task)
            items.append(Figure(name, result.plot(), result.table, caption))
    return Chapter(
        "binding", f"Binding in {run.name}", f"{diagnosis.summary()}.", (Section("Evidence", tuple(items)),)
    )
