"""Compute the chapters, or fetch them from the cache, and write the bundle."""

import inspect
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from workbench.errors import InputError
from workbench.findings import Chapter
from workbench.pages import Page, render
from workbench.report import cache
from workbench.report.bundle import add_pages, check_folder
from workbench.report.provenance import provenance_section
from workbench.report.recovery import RUN
from workbench.studies import BY_TASK, STUDIES, diagnose, load, task_type
from workbench.threads import free_threads
from workbench.training.runs import Run


def build_report(
    studies: Sequence[str], run: str | None, out: Path, fresh: bool = False, task: str | None = None
) -> list[str]:
    """Add to the report in `out`, and return the studies whose chapter failed. The others are written."""
    loaded = load(run, task) if run else None
    check_folder(out, [*studies, RUN] if run else studies)
    pages = [render(_run_chapter(loaded), RUN)] if loaded else []
    key = cache.current_key()
    for name in studies:
        started = time.monotonic()
        print(f"{name}: ", end="", file=sys.stderr, flush=True)
        page = None if fresh else cache.read_page(name, key)
        pages.append(page or _compute(name, key))
        outcome = "cached" if page else f"{time.monotonic() - started:.0f} s"
        print("failed; any earlier page of it stays" if pages[-1].error else outcome, file=sys.stderr)
    add_pages(pages, out)
    return [page.name for page in pages if page.error]


@free_threads()
def _compute(name: str, key: str) -> Page:
    try:
        chapter = STUDIES[name].part("chapter", "chapter")
        page = render(chapter(load) if inspect.signature(chapter).parameters else chapter(), name)
    except Exception as error:
        traceback.print_exc()
        return Page(name, name.capitalize(), error=f"{type(error).__name__}: {error}")
    cache.write_page(page, key)
    return page


@free_threads()
def _run_chapter(run: Run) -> Chapter:
    chapter = _study_chapter(run) or diagnose(run.model, run.task).chapter(
        f"{run.name} on {type(run.task).__name__}"
    )
    summary = " ".join(filter(None, [run.caveat, chapter.summary]))
    return replace(chapter, summary=summary, sections=(*chapter.sections, provenance_section(run)))


def _study_chapter(run: Run) -> Chapter | None:
    study = BY_TASK.get(run.task.kind)
    # A study's page assumes its own task, and a subclass may label inputs otherwise.
    if study is None or type(run.task) is not task_type(run.task.kind):
        return None
    try:
        chapter: Chapter = study.part("chapter", "run_chapter")(run)
    except InputError as error:
        print(f"notice: the {study.name} study has no page for this run: {error}", file=sys.stderr)
        return None
    return chapter
