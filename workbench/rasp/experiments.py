"""The measurements behind the report's chapter."""

import pandas as pd

from workbench.rasp.compiler.compiled import compile
from workbench.rasp.diagnosis.hypothesis import tested
from workbench.rasp.diagnosis.tracing import TracedSample
from workbench.rasp.language import SOp, aggregate, indices, select, selector_width, tokens
from workbench.rasp.library import PROGRAMS
from workbench.rasp.task import Rasp
from workbench.subject import Subject
from workbench.training.sweeps.results import Sweep

# Layers, heads, and accuracy at that size, with a head fewer and with a layer fewer, at width 256 and
# lengths to 100. They come from a second-hand note on the tables of Weiss, Goldberg and Yahav.
PUBLISHED = pd.DataFrame(
    [
        ("reverse", 2, 1, 0.999, None, 0.231),
        ("histogram", 1, 1, 1.0, None, None),
        ("double_histogram", 2, 2, 0.990, 0.735, 0.405),
        ("sort", 2, 1, 0.998, None, 0.990),
        ("most_frequent", 3, 2, 0.939, 0.921, 0.840),
        ("dyck1", 2, 1, 0.993, None, 0.969),
        ("dyck2", 3, 1, 0.997, None, 0.988),
    ],
    columns=["program", "layers", "heads", "program size", "a head fewer", "a layer fewer"],
).set_index("program")


def library_models(length: int, n: int) -> pd.DataFrame:
    """Each library program's compiled size, and its disagreements with the interpreter on n inputs."""
    rows = []
    for name, program in PROGRAMS.items():
        task = Rasp(program=name, length=length)
        batch, compiled = task.sample(n, device="cpu"), compile(program, task.symbols, length)
        ends = (batch.targets >= 0).sum(1) + 1
        texts = [
            [task.symbols[token] for token in row[1:end]] for row, end in zip(batch.tokens, ends, strict=True)
        ]
        wrong = sum(answer != program(text) for text, answer in zip(texts, compiled.run(texts), strict=True))
        cfg = compiled.model.cfg
        rows.append((name, cfg.n_layers, cfg.n_heads, cfg.d_model, n, wrong))
    return pd.DataFrame(rows, columns=["program", "layers", "heads", "d_model", "inputs", "wrong"])


def hard_cases() -> pd.DataFrame:
    """The two programs that tracr compiles to wrong models."""
    previous = aggregate(select(indices, indices - 1, "=="), tokens, default=None)
    cases = {
        "share of x so far > 0.9": aggregate(select(indices, indices, "<="), tokens == "x") > 0.9,
        "previous token, or None, in upper case": previous.map(lambda token: token and token.upper()),
    }
    rows = [(name, "xyxxx", case("xyxxx"), compile(case, "xy", 5)("xyxxx")) for name, case in cases.items()]
    return pd.DataFrame(rows, columns=["program", "input", "interpreter", "model"])


def split_histogram() -> SOp:
    """The histogram's answers by another route: copies before, plus copies from here on."""
    same, earlier = select(tokens, tokens, "=="), select(indices, indices, "<")
    before, after = (
        selector_width(same & earlier).named("before"),
        selector_width(same & ~earlier).named("after"),
    )
    return (before + after).named("split_histogram")


def cross_examination(length: int, n: int) -> pd.DataFrame:
    """Every program tested on every program's compiled model, and on an untrained one."""
    programs = [PROGRAMS[name] for name in ("reverse", "sort", "double_histogram", "histogram")]
    programs.append(split_histogram())
    compiled = {str(program.name): compile(program, "abcd", length) for program in programs}
    subjects = {name: (own.model, own.task) for name, own in compiled.items()}
    subjects["untrained"] = compiled["sort"].model.cfg.build(seed=1), compiled["sort"].task
    rows = []
    for name, (model, task) in subjects.items():
        subject: Subject[Rasp] = Subject.of(model, task)
        for program in programs:
            found = tested(subject, TracedSample(subject, program, n))
            passed = found.scores.passed
            rows.append((name, found.program, found.agreement, passed.sum(), len(passed), found.accepted))
    return pd.DataFrame(rows, columns=["model", "program", "agreement", "passed", "tests", "accepted"])


def commonest_answers(sweep: Sweep) -> dict[str, float]:
    """The accuracy of always giving a task's commonest answer."""
    shares = {}
    for name in sweep.table.program.unique():
        targets = Rasp(program=name, length=sweep.length).sample(2000, device="cpu").targets
        counts = targets[targets >= 0].bincount()
        shares[name] = float(counts.max() / counts.sum())
    return shares
