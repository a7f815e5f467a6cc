"""What every command shares: a parser whose errors are one line, and the exit status for bad input."""

import argparse
import codecs
import io
import os
import shlex
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from workbench.errors import InputError

_IN_ASCII = str.maketrans({"≥": ">=", "≤": "<=", "−": "-", "→": "->", "≈": "~", "√": "sqrt ", "⊗": "(x)"})


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(*args, **{"allow_abbrev": False, **kwargs})

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def add_device(self, used: bool = True, otherwise: str = "a GPU if there is one") -> None:
        choices = f"cpu, cuda, cuda:N, mps or auto; default: $WORKBENCH_DEVICE, else {otherwise}"
        self.add_argument("--device", default="auto", help=choices if used else "ignored: no model is run")


def command_line(*words: str) -> str:
    return shlex.join(["python", "-m", "workbench", *words])


def _respell(error: Any) -> tuple[bytes, int]:
    spelled = error.object[error.start : error.end].translate(_IN_ASCII)
    return spelled.encode("ascii", "backslashreplace"), error.end


def exit_status(main: Callable[[list[str]], int | None], arguments: list[str]) -> int:
    """Run a command. Bad input gives one line and 2, and Ctrl-C gives 130."""
    # A pipe on Windows takes only the characters of the local code page.
    codecs.register_error("respell", _respell)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="respell")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"notice: {message}", file=sys.stderr)
        try:
            status = main(arguments) or 0
            sys.stdout.flush()
            return status
        except BrokenPipeError:
            # The reader, such as `head`, has enough. Python would complain again as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (InputError, OSError) as error:
            print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return 130
