"""The report's pages on counting: the study, and a user's own run."""

from workbench.counting.chapter.mechanism import decoder_section, encoder_section, values_section
from workbench.counting.chapter.theory import ground_truth_section
from workbench.counting.instruments.attention import attention_profile, sequence_attention
from workbench.counting.instruments.bias import bias_tokens
from workbench.counting.instruments.regions import region_code
from workbench.counting.reading import checked
from workbench.counting.task import Counting
from workbench.findings import Chapter, Section
from workbench.task import accuracy
from workbench.training.runs import Run, load_run

SOURCE = (
    "Golkar et al., Contextual Counting: A Mechanistic Study of Transformers on a Quantitative Task (2024)"
)


def chapter() -> Chapter:
    page = run_chapter(load_run("counting-64-linear", Counting))
    return Chapter(
        "counting", "Contextual counting", page.summary, (*page.sections, ground_truth_section()), SOURCE
    )


def run_chapter(run: Run) -> Chapter:
    task = Counting(**dict(run.task))
    model = checked(run.model, task)
    attention, bias = attention_profile(model, task), bias_tokens(model, task)
    sections: list[Section] = (
        [encoder_section(region_code(model, task), attention)] if task.regions > 1 else []
    )
    sections += [
        decoder_section(attention, sequence_attention(model, task), bias),
        values_section(model, task, run.name),
    ]
    summary = f"The model scores {accuracy(model, task):.1%}; {bias.in_words()}."
    return Chapter("counting", f"Contextual counting: {run.name}", summary, tuple(sections), SOURCE)
