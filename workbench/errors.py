"""The error for a user's mistake, and the one line that the command line prints for it."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message is one line that names the cause."""


class Unsupported(InputError):
    """The model and task are sound, and one study or one kind of evidence cannot read them."""


def is_refusal(error: ValueError) -> bool:
    """Whether an instrument or a study declined a sound model, and the input is not at fault."""
    return isinstance(error, Unsupported) or not isinstance(error, InputError)


def unknown(what: str, name: object, known: Iterable[str]) -> InputError:
    """An error for a name that does not exist, with the nearest one that does."""
    names = list(known)
    if nearest := get_close_matches(str(name), names, n=1):
        return InputError(f"unknown {what} {name!r}; did you mean {nearest[0]!r}?")
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    return InputError(f"unknown {what} {name!r}; choose from: {listed or 'nothing'}")
