"""The folder that a report is: pages, one copy of plotly.js, a CSV per figure, and results.json.

The manifest holds every page, and the other files are made from it, so any one can be rebuilt.
"""

import json
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from workbench.errors import InputError
from workbench.files import move_file, read_versioned, require_own_folder, write_file
from workbench.pages.rendering import TEMPLATES, Page
from workbench.pages.single_file import assets, self_contained
from workbench.report.recovery import DAMAGE, RESULTS, RUN, recover_pages
from workbench.studies import STUDIES

FORMAT_VERSION = 2
MANIFEST, STANDALONE = "bundle.json", "run-standalone.html"
_LOCK, _STAGING = ".report.lock", ".report.partial"


def check_folder(out: Path, replaced: Collection[str]) -> None:
    """Refuse now, and not after computing, a folder that the pages named `replaced` could not go in."""
    if not (out / _LOCK).exists():
        # Read before locking, so that no lock file is left in a folder that is refused.
        _earlier_pages(out, replaced)
    with _staging(out):
        _earlier_pages(out, replaced)


def add_pages(pages: Sequence[Page], out: Path) -> None:
    """Put these pages in the report. Its other pages stay, and so does any file of the user's."""
    with _staging(out) as staging:
        earlier = _earlier_pages(out, [page.name for page in pages])
        # A chapter that failed does not replace one that was computed.
        ranked = sorted([*earlier, *pages], key=lambda page: page.error is None)
        latest = {page.name: page for page in ranked}
        order = dict.fromkeys([RUN, *STUDIES, *latest])
        contents = _contents([latest[name] for name in order if name in latest])
        for name, text in contents.items():
            write_file(staging / name, text)
        for name in contents:
            move_file(staging / name, out / name)
        for name in {name for page in earlier for name in page.tables} - set(contents):
            # A table that no page links to any more may be open in a spreadsheet.
            with suppress(FileNotFoundError, PermissionError):
                (out / name).unlink()


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """Wait for any other writer, and give an empty folder inside `out` for the new files."""
    staging = out / _STAGING
    if out.is_file() or {path.name for path in out.glob("*")} - {_LOCK, _STAGING}:
        require_own_folder(out, MANIFEST, "a report")
    try:
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / _LOCK):
            staging.mkdir(exist_ok=True)
            try:
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise InputError(f"cannot write a report in {out} ({error}); choose another folder") from None


def _earlier_pages(out: Path, replaced: Collection[str]) -> list[Page]:
    if not (out / MANIFEST).exists():
        return []
    version = 0
    with suppress(*DAMAGE):
        version = int(json.loads((out / MANIFEST).read_bytes())["format_version"])
    if version >= FORMAT_VERSION:
        manifest = read_versioned(out / MANIFEST, "a report", FORMAT_VERSION)
        with suppress(*DAMAGE):
            return [Page.from_json(entry) for entry in manifest["pages"]]
    # The manifest is damaged, or of version 1, which held only the names of the files.
    return recover_pages(out / MANIFEST, replaced)


def _contents(pages: Sequence[Page]) -> dict[str, str]:
    """The text of each file. The manifest comes first: once it is in place, a kill loses nothing."""
    contents = assets()
    for page in pages:
        contents |= page.tables
        contents[f"{page.name}.html"] = TEMPLATES.get_template("page.html").render(pages=pages, current=page)
        if page.name == RUN:
            contents[STANDALONE] = self_contained(page)
    contents["index.html"] = TEMPLATES.get_template("index.html").render(pages=pages, current=None)
    contents[RESULTS] = _json([result for page in pages for result in page.results])
    entries = [page.to_json() for page in pages]
    manifest = {"format_version": FORMAT_VERSION, "files": sorted(contents), "pages": entries}
    return {MANIFEST: _json(manifest), **contents}


def _json(content: object) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"
