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
from workbench.studies import BY_TASK, STUDIES, load
from workbench.training.runs import Run


def build_report(studies: Sequence[str], run: str | None, out: Path, fresh: bool = False) -> list[str]:
    """Add to the report in `out`, and return the studies whose chapter failed. The others are written."""
    loaded = load(run) if run else None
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


def _compute(name: str, key: str) -> Page:
    try:
        chapter = STUDIES[name].part("chapter", "chapter")
        page = render(chapter(load) if inspect.signature(chapter).parameters else chapter(), name)
    except Exception as error:
        traceback.print_exc()
        return Page(name, name.capitalize(), error=f"{type(error).__name__}: {error}")
    cache.write_page(page, key)
    return page


def _run_chapter(run: Run) -> Chapter:
    study = BY_TASK[run.task.kind]
    run_chapter = study.part("chapter", "run_chapter")
    if run_chapter is None:
        raise InputError(f"the {study.name} study has no report on a single run")
    chapter: Chapter = run_chapter(run)
    return replace(chapter, sections=(*chapter.sections, provenance_section(run)))
