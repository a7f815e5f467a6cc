"""`python -m workbench cache`"""

from workbench.arguments import Parser


def main(arguments: list[str]) -> None:
    parser = Parser(prog="python -m workbench cache", description="List the cached activations.")
    parser.add_argument("--clear", action="store_true", help="delete them, and the cached report pages")
    parser.add_device(used=False)
    clear = parser.parse_args(arguments).clear
    from probes import Store
    from workbench.report.cache import clear_pages

    store = Store()
    if clear:
        store.clear()
        clear_pages()
    entries = store.entries()
    if len(entries):
        print(entries.to_string(index=False, max_colwidth=40))
    print(f"{len(entries)} captures, {entries['bytes'].sum() / 1e6:,.0f} MB, in {store.folder}")
