"""The report's chapter on binding."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from workbench.binding.chapter import beyond, claims, mechanisms, schemes, seeds
from workbench.binding.diagnosis import CAPTION, diagnose
from workbench.binding.one_hot import redraw
from workbench.binding.rules import try_update_rules
from workbench.binding.surgery import swap_filler
from workbench.findings import Chapter, Figure, Finding, Section
from workbench.models.gru import GRUEncoderDecoder
from workbench.recorded import Recorded
from workbench.training.runs import Run

COUNTING_RUN = "counting-512"


def chapter(load: Callable[[str], Run]) -> Chapter:
    """`load` opens a shipped run of any study."""
    runs = {name: load(f"binding-{name}") for name in ("copy", "reverse", "sort", "interleave")}
    runs["transformer"], others = load("binding-reverse-transformer"), Recorded.read(seeds.FOLDER)
    pooled = [seeds.with_other_seeds(section, others.table) for section in seeded_sections(runs)]
    _, every_state, _, rules, _, surgery, _ = pooled
    method = schemes.calibration(runs)
    scale = (
        f"Each task has {1 + others.table.seed.nunique()} seeds, and a check is their median. "
        f"Figures show seed 0. The others were trained by `{others.trained_by}`, and measured by "
        f"`{others.command}`."
    )
    method = replace(method, items=(method.items[0], scale, *method.items[1:]))
    sections = (method, *pooled, beyond.counting(load(COUNTING_RUN)))
    fits, steps, swaps = (_figures(section) for section in (every_state, rules, surgery))
    summary = (
        "As a sum: each symbol's vector, its filler, is multiplied (⊗) by a vector for its place, its role. "
        f"With its state replaced by such a sum, a GRU that copies still gets {fits[0]} of sequences right, "
        f"and one that reverses {fits[1]}. Swapping one filler changes that symbol alone in {swaps[0]} and "
        f"{swaps[1]} of tries. The published rule for updating the sum can replace {steps[1]} of the steps "
        f"in reversal, and {steps[0]} in copying."
    )
    question = "How does one vector hold which symbol stood where?"
    source = (
        "McCoy et al., RNNs implicitly implement tensor product representations (ICLR 2019); Yedetore and "
        "Kim, Implicit mechanisms for symbol manipulation in RNNs (poster, 2025)"
    )
    return Chapter("binding", "Symbol binding", summary, sections, source, question)


def seeded_sections(runs: Mapping[str, Run]) -> list[Section]:
    """The sections whose findings are about one seed's models: a GRU for each task, and a transformer."""
    grus = {name: run for name, run in runs.items() if name != "transformer"}
    return [
        schemes.final_states(grus),
        schemes.every_state(grus),
        schemes.one_hot(grus),
        mechanisms.update_rules(grus),
        mechanisms.update_gate(grus["copy"]),
        mechanisms.surgery(grus),
        beyond.transformer(runs["transformer"]),
    ]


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
            ("surgery", swap_filler, mechanisms.SURGERY),
        ):
            result = experiment(run.model, run.task)
            items.append(Figure(name, result.plot(), result.table, caption))
    return Chapter(
        "binding", f"Binding in {run.name}", f"{diagnosis.summary()}.", (Section("Evidence", tuple(items)),)
    )
