"""Imports point one way, from the command line down to `probes`."""

import ast
import subprocess
import sys
from pathlib import Path

import networkx as nx

from workbench import studies

ROOT = Path(__file__).parents[2]
# The decompiler has a chapter, as a study does, but the diagnosis and the studies build on it.
STUDIES = set(studies.STUDIES) - {"decompiler"}
# Lowest first. What is not named here is shared plumbing, on the level of task and findings.
LEVELS = [
    {"probes"},
    {"task", "findings"},
    {"models"},
    {"training"},
    {"subject", "pages"},
    {"failures"},
    {"decompiler"},
    {"diagnosis", "looking"},
    STUDIES,
    {"studies"},
    {"comparing"},
    {"__init__"},
    {"commands", "report", "__main__"},
]


def part_of(module):
    """`probes`, or the file or folder directly under `workbench`; the package itself is `__init__`."""
    package, name, *_ = [*module.split("."), "__init__"]
    if package != "workbench":
        return package
    return (
        name if (ROOT / package / name).is_dir() or (ROOT / package / f"{name}.py").exists() else "__init__"
    )


def level(part):
    return next((number for number, parts in enumerate(LEVELS) if part in parts), 1)


def imported_by(path):
    """Every module that a file imports, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)


def test_no_part_imports_a_higher_one_and_no_study_imports_another():
    edges = {
        (
            str(path.relative_to(ROOT)),
            part_of(".".join(path.relative_to(ROOT).with_suffix("").parts)),
            part_of(module),
        )
        for package in ("probes", "workbench")
        for path in (ROOT / package).rglob("*.py")
        for module in imported_by(path)
        if module.partition(".")[0] in ("probes", "workbench")
    }
    assert ("workbench/studies.py", "studies", "training") in edges
    wrong = [
        f"{file} imports {target}"
        for file, source, target in sorted(edges)
        if level(target) > level(source) or (source != target and {source, target} <= STUDIES)
    ]
    assert not wrong


def test_no_two_files_import_each_other_even_inside_a_function():
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for package in ("probes", "workbench")
        for path in (ROOT / package).rglob("*.py")
    }
    graph = nx.DiGraph(
        (name, module if module in files else module.rpartition(".")[0])
        for name, path in files.items()
        for module in imported_by(path)
    )
    assert graph.has_edge("workbench.rasp.language", "workbench.rasp.interpreter")
    assert not [files for files in nx.strongly_connected_components(graph) if len(files) > 1]


def test_probes_loads_neither_the_workbench_nor_transformer_lens():
    script = (
        "import sys, probes\n"
        "assert 'torch' not in sys.modules\n"
        "[getattr(probes, name) for name in probes.__all__]\n"
        "assert not {'workbench', 'transformer_lens', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
