"""Read a report's pages back from its HTML and CSV files, where the manifest does not hold them."""

import html
import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from workbench.errors import InputError
from workbench.pages.rendering import Page
from workbench.studies import STUDIES

RUN, RESULTS = "run", "results.json"
DAMAGE = (ValueError, TypeError, LookupError, RecursionError)
"""What reading JSON of the wrong shape can raise."""

_NO_PREMISES = {"tested": True, "premises": []}
_NAVIGATION = re.compile(r'<nav>\s*<a href="index.html"[^>]*>Overview</a>')
_PAGE = re.compile(
    r'<main>\n<h1>(?P<title>[^<]*)</h1>\n(?:<p class="failure">This chapter could not be computed. '
    r'(?P<error>[^<]*)</p>|(?P<body>.*?<p class="summary">(?P<summary>.*?)</p>.*)\n'
    r'<script src="plotly.min.js"></script>\n<script src="report.js"></script>)\n</main>',
    re.DOTALL,
)


def recover_pages(manifest: Path, replaced: Collection[str]) -> list[Page]:
    """The pages beside `manifest`. One that cannot be read is an error, unless it is to be `replaced`."""
    out = manifest.parent
    texts = {name: _text(out / f"{name}.html") for name in ("index", RUN, *STUDIES)}
    if not any(map(_NAVIGATION.search, texts.values())):
        raise InputError(f"{manifest} is damaged, or is not a report's; choose a new or empty folder")
    linked = {name for text in texts.values() for name in re.findall(r'<a href="(\w+)\.html"', text)}
    pages, lost = [], {}
    for name in (RUN, *STUDIES):
        if name in linked and (out / f"{name}.html").exists():
            page = _page(out, name, texts[name])
            if isinstance(page, Page):
                pages.append(page)
            elif name not in replaced:
                lost[name] = page
    if lost:
        again = " ".join("--run RUN" if name == RUN else name for name in lost)
        raise InputError(
            f"{out / next(iter(lost.values()))} is damaged; to rebuild it, add `{again}` to this command"
        )
    return pages


def _page(out: Path, name: str, text: str) -> Page | str:
    """The page, or the name of the file that is damaged."""
    if not (parts := _PAGE.search(text)):
        return f"{name}.html"
    title, body = html.unescape(parts["title"]), parts["body"]
    if body is None:
        return Page(name, title, error=html.unescape(parts["error"]))
    tables = {file: _text(out / file) for file in re.findall(r'<a href="([\w-]+\.csv)" download>', body)}
    for file, table in tables.items():
        if not table.endswith("\n"):
            return file
    count, results = body.count('id="finding-'), []
    with suppress(*DAMAGE):
        rows = json.loads(_text(out / RESULTS))
        # A run's results come first, under the name of its study.
        ours = rows[:count] if name == RUN else [row for row in rows if row["study"] == name][-count:]
        results = [row if "premises" in row else row | _NO_PREMISES for row in ours[:count]]
    if len(results) != count:
        return RESULTS
    summary = html.unescape(re.sub("</?code>", "`", parts["summary"]))
    question = html.unescape("".join(re.findall('<p class="question">(.*?)</p>', body)[:1]))
    return Page(name, title, summary, body, tables, results, question=question)


def _text(path: Path) -> str:
    """Empty if the file is missing or is not text."""
    with suppress(FileNotFoundError, UnicodeDecodeError):
        if "\0" not in (text := path.read_bytes().decode()):
            return text
    return ""
