"""Running a user's `FILE.py:NAME`, so that every fault in it is one line. Imports no torch."""

import hashlib
import inspect
import site
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from workbench.errors import InputError, unknown

if TYPE_CHECKING:
    from workbench.task import Task

_PREFIX = "_workbench_user_"
_LIBRARIES = {Path(folder).resolve() for folder in site.getsitepackages()}
_files: list[Path] = []


def load_object(reference: str) -> Any:
    """What `FILE.py:NAME` names. The file is run as a module, and may import its neighbours."""
    # The last colon, since a Windows path has one of its own.
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{reference!r} is not of the form FILE.py:NAME, such as tasks.py:Palindromes")
    module = _run(Path(file).expanduser())
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if key[0] != "_" and not inspect.ismodule(value)]
        raise InputError(f"{file}: {unknown('name', name, own)}")
    return getattr(module, name)


def load_task(reference: str) -> "Task | type[Task]":
    """The task that `FILE.py:TASK` names: a `Task` subclass, an instance, or a function that returns one."""
    found, verb = load_object(reference), "is"
    from workbench.task import Task

    where = reference
    if inspect.isfunction(found):
        where += f" (line {found.__code__.co_firstlineno})"
    if callable(found) and (inspect.isroutine(found) or hasattr(found, "func")):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise InputError(
                f"{where} is called with no arguments, but is {error}: give it a default"
            ) from None
        with reported(), redirect_stdout(sys.stderr):
            found, verb = found(), "returns"
    kind = found if isinstance(found, type) else type(found)
    if not issubclass(kind, Task):
        what = f"the class {kind.__name__}" if found is kind else f"an object of type {kind.__name__}"
        raise InputError(
            f"{where} {verb} {what}, which is not a task: "
            "name a subclass of workbench.Task, an instance of one, or a function that returns one"
        )
    if missing := sorted(kind.__abstractmethods__):
        raise InputError(f"{where} is an incomplete task: define {' and '.join(missing)}")
    return found


@contextmanager
def reported() -> Iterator[None]:
    """Turn an exception that passed through a user's loaded file into one line that says where."""
    try:
        yield
    except (Exception, SystemExit) as error:
        places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        cause = f"{type(error).__name__}: {error}"
        remedy = "; ".join(["fix that line and run again", *getattr(error, "__notes__", ())])
        if isinstance(error, SyntaxError):
            places.append((error.filename or "", error.lineno or 1))
            cause = f"{type(error).__name__}: {error.msg}"
        elif isinstance(error, SystemExit):
            cause, remedy = "the file exits", 'put its script under `if __name__ == "__main__":`'
        theirs = {str(file) for file in _files} | {module.__file__ for module in user_modules().values()}
        places = [place for place in places if place[0] in theirs]
        if not places:
            raise
        cause = " ".join(cause.removeprefix("InputError: ").removesuffix(": ").split())
        raise InputError(
            f"{places[-1][0]}, line {places[-1][1]}: {cause:.300}; {' '.join(remedy.split())}"
        ) from error


def user_modules(*folders: Path) -> dict[str, ModuleType]:
    """The loaded files' modules, and those imported from beside them or from these folders."""
    homes = {*folders, *(file.parent for file in _files)} - _LIBRARIES
    return {
        name: m
        for name, m in list(sys.modules.items())
        if name.startswith(_PREFIX) or _home(name, m) in homes
    }


def _home(name: str, module: ModuleType) -> Path | None:
    """The folder from which a module was imported, unless the module is ours or has no file."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or name.partition(".")[0] in ("workbench", "probes"):
        return None
    path = Path(file)
    return Path(*path.parts[: -(name.count(".") + 1 + (path.stem == "__init__"))])


def _run(file: Path) -> ModuleType:
    try:
        path, source = file.resolve(), file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}; check the path before the colon") from None
    # A name of its own hides no other module. Dataclasses and pydantic look it up in `sys.modules`.
    name = f"{_PREFIX}{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    _put_on_path(path.parent)
    _files.append(path)
    module = sys.modules[name] = ModuleType(name)
    # As a package of its own folder, it can import its neighbours relatively too.
    module.__file__, module.__package__, module.__path__ = str(path), name, [str(path.parent)]
    try:
        with reported(), redirect_stdout(sys.stderr):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        del sys.modules[name]
        if isinstance(error, SyntaxError | ValueError) and not isinstance(error, InputError):
            raise InputError(f"{file} is not Python source ({error}): name a .py file, in UTF-8") from None
        raise
    return module


def _put_on_path(folder: Path) -> None:
    """Put a folder after the libraries, which a `random.py` must not hide, and before earlier files' own."""
    names = {child.stem for child in folder.iterdir() if child.suffix == ".py" or child.is_dir()}
    earlier = {file.parent for file in _files} - {folder}
    for name, module in user_modules().items():
        # Another file's neighbour of the same name would be served in place of this one's.
        if name.partition(".")[0] in names and _home(name, module) in earlier:
            del sys.modules[name]
    if names & sys.stdlib_module_names:
        earlier.add(folder)
    kept = [entry for entry in sys.path if Path(entry).resolve() not in earlier - _LIBRARIES]
    theirs = dict.fromkeys(map(str, [folder, *(file.parent for file in reversed(_files))]))
    sys.path[:] = [*kept, *(entry for entry in theirs if entry not in kept)]
