"""The report's page on RASP."""

import pandas as pd

import probes
from workbench.findings import Chapter, Figure, Listing, Section, Table
from workbench.rasp import claims, experiments, figures, library
from workbench.rasp.claims import FALL, SOLVED
from workbench.rasp.compiler.compiled import compile
from workbench.rasp.diagnosis import Hypothesis, check, diagnose
from workbench.rasp.diagnosis.decoding import DECODED
from workbench.rasp.diagnosis.heads import MATCH
from workbench.rasp.diagnosis.hypothesis import CAPTION
from workbench.rasp.diagnosis.swaps import FOLLOWED
from workbench.rasp.experiments import PUBLISHED
from workbench.rasp.random_programs import census
from workbench.rasp.task import Rasp
from workbench.rasp.wiring import wiring_section
from workbench.training.runs import Run, load_run
from workbench.training.sweeps.results import Sweep, read_sweep

_RANDOM_PROGRAMS = 30
_EXAMPLE = "hedgebag"
_TESTS = (
    f"A selector has a head if some head shares {MATCH} of its attention with an even spread over the "
    "selected keys: we call that share their overlap. A variable decodes if a linear probe reaches 0.99, or "
    f"{DECODED} with at most half the error of the best control. A swap gives a variable another sequence's "
    f"values, and works if {FOLLOWED:.0%} of the answers that should change do so as the program says."
)


def chapter() -> Chapter:
    sweep = read_sweep("rasp")
    cells = sweep.table.groupby(["case", "program"], sort=False).median(numeric_only=True)
    plain, guided = cells.loc["program size"], cells.loc["supervised"]
    summary = (
        f"{'Not by itself.' if (plain.overlap >= MATCH).mean() < 0.5 else 'Mostly.'} "
        "At the size that its RASP program calls for, a transformer learns "
        f"{(plain.accuracy >= SOLVED).sum()} of {len(plain)} tasks to {SOLVED:.0%} or better. Its "
        f"attention resembles the program's on {(plain.overlap >= MATCH).sum()} of them, and on "
        f"{(guided.overlap >= MATCH).sum()} when training pulls it that way. The sequences have up to "
        f"{sweep.length} tokens."
    )
    return Chapter(
        "rasp",
        "RASP programs",
        summary,
        (
            _language(),
            _compiler(),
            _calibration(),
            wiring_section(),
            _size(sweep, cells),
            _attention(sweep, cells),
            _one_task(),
        ),
        source="Weiss, Goldberg and Yahav, “Thinking Like Transformers”, arXiv:2106.06981",
        question="Programs in the RASP language compile to transformers. Does training find them?",
    )


def run_chapter(run: Run) -> Chapter:
    task = _task_of(run)
    found = diagnose(run.model, task)
    evidence = (_TESTS, _evidence("evidence", found, CAPTION))
    sections = (
        Section("The program", (Listing(repr(task.definition)),)),
        Section("Does the model run it?", evidence),
    )
    return Chapter("rasp", f"{run.name} against its program", f"{found.summary()}.", sections)


def _task_of(run: Run) -> Rasp:
    if not isinstance(run.task, Rasp):
        raise TypeError(f"{run.name} is not a RASP run")
    return run.task


def _evidence(name: str, found: Hypothesis, caption: str) -> Figure:
    return Figure(name, found.plot(), found.scores, caption)


def _language() -> Section:
    flow = library.sort.flow(_EXAMPLE)
    return Section(
        "A program is a plan for a transformer",
        (
            "RASP has only the operations that a transformer has. A selector compares every key with every "
            "query, as a head does. `aggregate` averages what it selects, `selector_width` counts it, and "
            "anything else acts on one position at a time, as an MLP does. So a program says how many "
            "layers and heads a task needs, and what each should compute. This one sorts:",
            Listing(repr(library.sort)),
            Figure(
                "flow",
                flow.plot(),
                flow.table,
                "Above: the keys that each head selects. Below: the variables, shaded by layer. Two counts "
                "add up to each token's rank, and each position then fetches the token whose rank it is.",
            ),
        ),
    )


def _compiler() -> Section:
    models, hard = experiments.library_models(length=12, n=50), experiments.hard_cases()
    programs = census(range(_RANDOM_PROGRAMS), max_length=4, longer_inputs=6)
    paper = PUBLISHED[["layers", "heads"]].add_prefix("paper's ")
    sizes = models.join(paper, on="program")[
        ["program", "layers", "paper's layers", "heads", "paper's heads", "d_model"]
    ]
    return Section(
        "The compiler is exact, or it refuses",
        (
            "The compiler lists every value that each variable can take. A selector becomes a head whose "
            "scores are a table of those values, and the rest become flat steps in the MLPs, which round "
            "errors away.",
            claims.compiler_is_exact(models, programs, hard),
            Table(
                "sizes",
                sizes,
                "The compiled models, at length 12. Sorting takes a second head, because one head cannot "
                "give equal weight to smaller tokens and to equal, earlier ones when token and position "
                "embeddings are added.",
            ),
        ),
    )


def _calibration() -> Section:
    table = experiments.cross_examination(length=6, n=300)
    own = table.model == table.program
    title = (
        f"The test accepts {table.accepted[own].sum()} of {own.sum()} compiled models' own programs, and "
        f"{table.accepted[~own].sum()} of {(~own).sum()} other pairs"
    )
    return Section(
        "A program is a hypothesis",
        (
            "A model runs a program if it gives the program's answers and passes three kinds of test. "
            f"{_TESTS}",
            Figure(
                "verdicts",
                figures.verdicts(table, title),
                table,
                "Compiled models, whose programs are known, and an untrained one. `split_histogram` adds two "
                "counts, and has `histogram`'s answers on every input: only the tests on a model's insides "
                "can tell them apart.",
            ),
            claims.own_program_alone_is_accepted(table),
        ),
    )


def _size(sweep: Sweep, cells: pd.DataFrame) -> Section:
    runs = sweep.table[sweep.table.case.isin(figures.SIZES)]
    table = runs[["program", "case", "n_layers", "n_heads", "seed", "accuracy"]].assign(
        published=[PUBLISHED.loc[run.program, run.case] for run in runs.itertuples()],
        majority=runs.program.map(experiments.commonest_answers(sweep)),
    )
    plain, smaller = cells.loc["program size"], ("a layer fewer", "a head fewer")
    full, worst = plain.accuracy, (plain.accuracy - cells.loc[smaller[0]].accuracy).dropna()
    title = (
        f"The program's size gives {full.min():.1%} or better; a layer fewer costs most on {worst.idxmax()}, "
        f"{100 * worst.max():.0f} points"
    )
    return Section(
        "Is the program's size enough, and is it needed?",
        (
            f"Each task was trained for {runs.steps.max():,} steps on sequences of up to {sweep.length} "
            f"tokens, with {runs.seed.nunique()} seeds a cell, and we judge the median. The paper's models "
            "are five times as wide, and its sequences run to 100 tokens. A fall counts from "
            f"{100 * FALL:.0f} points, and only on a task that the program's size solves.",
            Figure(
                "size",
                figures.accuracy_by_size(table, title),
                table,
                "A dot for each run. The width is the same throughout, so a head fewer leaves one wider "
                "head. The published figures are from a second-hand note on the paper's tables; its sort "
                "has a single head.",
                sweep.command,
            ),
            claims.size_is_enough(plain, table.majority.max()),
            *(claims.size_is_needed(plain, cells.loc[case], case) for case in smaller),
        ),
    )


def _attention(sweep: Sweep, cells: pd.DataFrame) -> Section:
    scores = ["overlap", "overlap_uniform", "overlap_untrained", "swaps_followed", "swaps_random"]
    runs = sweep.table[sweep.table.case.isin(["program size", "supervised"])]
    table = runs[["program", "case", "seed", "accuracy", "mechanism", *scores]]
    plain, guided = cells.loc["program size"], cells.loc["supervised"]
    title = (
        f"Trained attention overlaps the selectors by {plain.overlap.mean():.2f} on average, and by "
        f"{guided.overlap.mean():.2f} with supervision"
    )
    return Section(
        "Does trained attention resemble the program's?",
        (
            "Each selector is compared with the model's closest head, in any layer. Supervised training "
            "adds the divergence between each of the program's heads and the model's head in the same "
            "place.",
            Figure(
                "resemblance",
                figures.resemblance(table, title),
                table,
                "Means over each program's selectors and swapped variables; a compiled model scores 1 on "
                "both. The controls are even attention or an untrained model (left), and a random edit "
                "(right). Dashed lines are the bars that each selector or variable must clear.",
                sweep.command,
            ),
            claims.supervised_attention_matches(guided),
            claims.free_attention_matches(plain),
        ),
    )


def _one_task() -> Section:
    runs = {
        "trained": load_run("rasp-reverse", Rasp),
        "supervised": load_run("rasp-reverse-supervised", Rasp),
    }
    task, site = _task_of(runs["trained"]), "blocks.1.attn.hook_pattern"
    found = {name: check(run.model, task) for name, run in runs.items()}
    models = {"compiled": compile(task.definition, task.symbols, task.length).model}
    models |= {name: run.model for name, run in runs.items()}
    text = _EXAMPLE[:7]
    tokens = task.encode([text]).tokens
    matrices = {
        name: probes.capture(model, tokens, [site])[site][0, 0, 1:].tolist() for name, model in models.items()
    }
    weights = pd.concat({name: pd.DataFrame(matrix).stack() for name, matrix in matrices.items()})
    flips = {
        name: each.all_heads.set_index(["selector", "layer"]).overlap["reverse", 1]
        for name, each in found.items()
    }
    title = (
        f"The last head overlaps the program's flip by {flips['trained']:.2f} when trained freely, and by "
        f"{flips['supervised']:.2f} when supervised"
    )
    return Section(
        "Two models that reverse",
        (
            Listing(repr(task.definition)),
            Figure(
                "patterns",
                figures.patterns(matrices, text, title),
                weights.rename_axis(["model", "query", "key"]).reset_index(name="attention"),
                "Layer 1's attention on one input; dark is more. Reversing calls for the left panel's "
                "diagonal. The overlaps are means over many.",
            ),
            _evidence("trained", found["trained"], f"The freely trained model, `rasp-reverse`. {CAPTION}"),
            _evidence("supervised", found["supervised"], "The same tests on `rasp-reverse-supervised`."),
        ),
    )
