"""A page as one file to send, with its scripts, style and numbers inside."""

from importlib.resources import files
from urllib.parse import quote

from plotly.offline import get_plotlyjs

from workbench.findings import Chapter
from workbench.pages.rendering import TEMPLATES, Page, render, slug


def assets() -> dict[str, str]:
    """The scripts and the style that every page needs, by file name."""
    folder = files("workbench.pages") / "templates"
    ours = {name: (folder / name).read_text(encoding="utf-8") for name in ("report.css", "report.js")}
    return {"plotly.min.js": get_plotlyjs(), **ours}


def standalone(chapter: Chapter) -> str:
    """The chapter as one HTML page that opens offline. Write it as UTF-8."""
    return self_contained(render(chapter, slug(chapter.study)))


def self_contained(page: Page) -> str:
    body = page.body
    for name, table in page.tables.items():
        link = f'href="data:text/csv;charset=utf-8,{quote(table)}" download="{name}"'
        body = body.replace(f'<a href="{name}" download>', f"<a {link}>")
    return TEMPLATES.get_template("standalone.html").render(current=page, body=body, assets=assets())
