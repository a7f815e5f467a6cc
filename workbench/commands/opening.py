"""What `MODEL` and `--task` mean on the command line."""

import argparse
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.arguments import Parser
from workbench.errors import InputError
from workbench.studies import load
from workbench.user_code import load_object, load_task, reported

if TYPE_CHECKING:
    from torch import nn

    from workbench.task import Task

_CHECKPOINT_SETTINGS = ("causal", "norm", "act_fn", "positions", "attn_scale", "key")


def add_model_arguments(parser: Parser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run folder, a shipped run, a TransformerLens checkpoint, a GPT-2 folder, "
        "or FILE.py:FUNCTION for a function that returns a module",
    )
    parser.add_argument("--task", metavar="FILE.py:TASK", help="needed unless a run names a built-in task")
    parser.add_argument("--seed", type=int, default=0, help="fixes the sequences that are drawn")
    parser.add_argument("--effort", type=float, default=1.0, help="scales the work done; default: 1")
    parser.add_device()
    flag, group = argparse.BooleanOptionalAction, parser.add_argument_group("what a checkpoint cannot say")
    group.add_argument("--causal", action=flag, help="whether a position sees only earlier ones")
    group.add_argument("--norm", action=flag, help="whether it has layer norms without weights")
    group.add_argument("--act-fn", metavar="NAME", help="relu, gelu or gelu_new")
    group.add_argument("--positions", metavar="NAME", help="learned, none, sinusoidal, rotary or alibi")
    group.add_argument("--attn-scale", type=float, metavar="X", help="what attention scores are divided by")
    group.add_argument("--key", help="which of several state dicts in the file")


def print_result(
    given: argparse.Namespace, work: "Callable[[argparse.Namespace, nn.Module, Task], str]"
) -> None:
    """Standard output holds what `work` makes of the model alone, whatever a user's code prints."""
    with reported(), redirect_stdout(sys.stderr):
        model, task, caveat = open_model(given)
        if caveat:
            print(f"notice: {caveat}")
        text = work(given, model, task)
    print(text)


def open_model(given: argparse.Namespace) -> "tuple[nn.Module, Task, str | None]":
    """The model, its task, and what must be said of a run that diverged or is unfinished."""
    name, path = given.model, Path(given.model).expanduser()
    settings = {key: value for key in _CHECKPOINT_SETTINGS if (value := getattr(given, key)) is not None}
    is_code = not path.exists() and name.rpartition(":")[0].lower().endswith(".py")
    if path.suffix.lower() == ".py":
        raise InputError(f"name the function that returns the module, as in {name}:FUNCTION")
    if not is_code and _is_checkpoint(path):
        task = _task(given)
        from workbench.models.importing import import_model

        return import_model(path, **settings, device=given.device), task, None
    if settings:
        raise InputError(f"--{next(iter(settings)).replace('_', '-')} applies only to a checkpoint file")
    if is_code:
        task = _task(given)
        return _module(name, given.device), task, None
    run = load(name, given.task, given.device)
    return run.model, run.task, run.caveat


def _is_checkpoint(path: Path) -> bool:
    if not path.is_dir():
        return path.exists() or path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
    config = path / "config.json"
    return (
        config.is_file()
        and b'"model_type"' in config.read_bytes()
        and b'"task_kind"' not in config.read_bytes()
    )


def _task(given: argparse.Namespace) -> "Task":
    if given.task is None:
        raise InputError(f"{given.model} does not say what it was trained on: pass --task FILE.py:TASK")
    task: Any = load_task(given.task)
    try:
        return task() if isinstance(task, type) else task
    except InputError as error:
        raise InputError(f"{given.task}: {error}; give the setting a default, or name an instance") from None


def _module(reference: str, device: str) -> "nn.Module":
    found: Any = load_object(reference)
    from torch import nn

    from workbench.devices import resolve_device

    try:
        module = found() if callable(found) and not isinstance(found, nn.Module) else found
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise InputError(f"{reference} is called with no arguments ({error}): give them defaults") from None
    if not isinstance(module, nn.Module):
        raise InputError(f"{reference} gives a {type(module).__name__}; it must return a torch.nn.Module")
    return module.to(resolve_device(device, next((weight.dtype for weight in module.parameters()), None)))  # type: ignore[arg-type]
