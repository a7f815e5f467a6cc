"""The folder that a report is: pages, one copy of plotly.js, a CSV per figure, and results.json."""

from collections.abc import Sequence
from pathlib import Path

from workbench.files import read_versioned, require_own_folder, write_file, write_json
from workbench.pages.rendering import TEMPLATES, Page
from workbench.pages.single_file import assets, self_contained

FORMAT_VERSION = 1
MANIFEST = "bundle.json"
RUN, STANDALONE = "run", "run-standalone.html"


def previous_files(out: Path) -> set[str]:
    """What an earlier report wrote in `out`. A folder that holds something else is refused."""
    if not require_own_folder(out, MANIFEST, "a report"):
        return set()
    return set(read_versioned(out / MANIFEST, "a report", FORMAT_VERSION).get("files", ()))


def write_bundle(pages: Sequence[Page], out: Path) -> None:
    """Replace an earlier report's files, and leave alone any that the user put beside them."""
    contents = assets()
    contents["index.html"] = TEMPLATES.get_template("index.html").render(pages=pages, current=None)
    for page in pages:
        contents[f"{page.name}.html"] = TEMPLATES.get_template("page.html").render(pages=pages, current=page)
        contents |= page.tables
        if page.name == RUN:
            contents[STANDALONE] = self_contained(page)

    previous, names = previous_files(out), {*contents, "results.json"}
    out.mkdir(parents=True, exist_ok=True)
    for path in out.iterdir():
        if path.name in previous - names:
            path.unlink()
    write_json(out / MANIFEST, {"format_version": FORMAT_VERSION, "files": sorted(names)})
    write_json(out / "results.json", [result for page in pages for result in page.results])
    for name, text in contents.items():
        write_file(out / name, text)
