"""A program as items of a page."""

from workbench.decompiler.program import Program
from workbench.findings import Figure, Listing, Table


def program_items(program: Program, name: str) -> tuple[Figure | Listing | Table, ...]:
    """Its listing and tables if it is short, and its ladder."""
    sizes = (
        "Shorter and longer programs, measured on inputs that none was fitted to. The last is the whole "
        "model. A term is a query-key product, an aggregated variable, a projection, or an input to a map "
        "or a scale."
    )
    ladder = Table(f"{name} ladder", program.shown_ladder(), sizes)
    if program.doubt:
        return (ladder,)
    if not program._listing.tables:
        return Listing(program.listing()), ladder
    caption = (
        "Each table has its own colour scale, which ends at the size in its title. In a select, a query "
        "attends to the keys that are bluest."
    )
    tables = Figure(f"{name} tables", program.plot(), program._numbers(), caption)
    return Listing(program.listing()), tables, ladder
