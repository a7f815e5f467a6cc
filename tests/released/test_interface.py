"""A program written for a release keeps working.

`interface.json` holds what `interface()` gave on the latest release. To record a new release, run this file.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
from importlib import import_module
from pathlib import Path

import pytest

import workbench as wb
from workbench.__main__ import main

RECORD = Path(__file__).with_name("interface.json")
PACKAGES = ["probes", "probes.theme", "workbench"]
PACKAGES += [f"workbench.{study}" for study in ("automata", "binding", "counting", "rasp", "turing")]
COMMANDS = ["zoo", "diagnose", "sweep", "report", "cache", "automaton", "turing"]
COMMANDS += [f"train {task}" for task in ("counting", "automaton", "rasp", "binding")]
RUNS = ["counting-64-linear", "parity-gru", "rasp-reverse", "binding-copy"]


def arguments(function):
    """Names in order, as in a signature: `=` marks one with a default, and keywords follow `*`."""
    words = []
    for argument in inspect.signature(function).parameters.values():
        if argument.kind is argument.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {argument.VAR_POSITIONAL: "*", argument.VAR_KEYWORD: "**"}.get(argument.kind, "")
        words.append(stars + argument.name + "=" * (argument.default is not argument.empty))
    return " ".join(words)


def members(kind):
    """The public members that our own code gives a class, with the arguments of its methods."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith(("probes", "workbench"))]
    names = {name for base in ours for name in vars(base) if not name.startswith(("_", "model_"))}
    names |= {*getattr(kind, "model_fields", ())} | {"model_shape"} & set(dir(kind))
    names |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    found = {name: getattr(kind, name, None) for name in sorted(names) if not name.startswith("_")}
    return {name: arguments(x) if inspect.isroutine(x) and callable(x) else None for name, x in found.items()}


def names():
    found = {}
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            thing, path = getattr(package, name), f"{package.__name__}.{name}"
            built = (
                inspect.isclass(thing)
                and not issubclass(thing, Exception)
                and not hasattr(thing, "model_fields")
            )
            found[path] = arguments(thing) if inspect.isfunction(thing) or built else None
            if inspect.isclass(thing):
                found |= {f"{path}.{member}": taken for member, taken in members(thing).items()}
    return found


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
    usage = text.getvalue().partition("\n\n")[0]
    return " ".join(sorted(set(re.findall(r"--[a-z][\w-]*", usage))))


def keys(value, path=""):
    """Every path of keys in some JSON, with `[]` for a list."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, f"{path}[]")}
    inner = value.items() if isinstance(value, dict) else ()
    return {key for name, item in inner for key in {f"{path}.{name}"} | keys(item, f"{path}.{name}")}


def diagnosis(name):
    run = wb.load(name, device="cpu")
    found = wb.diagnose(run.model, run.task)
    saved = found.to_json()
    facts = {"mechanism": saved["mechanism"], "keys": " ".join(sorted(keys(saved)))}
    return facts | {"members": members(type(found))}


def interface():
    return {
        "names": names(),
        "flags": {command: flags(command) for command in COMMANDS},
        "diagnoses": {name: diagnosis(name) for name in RUNS},
    }


def still_takes(released, now):
    """Whether every call that fitted the released arguments fits today's."""
    if released is None or now is None:
        return released is None
    (old, old_keywords), (new, new_keywords) = (
        [part.split() for part in re.split(r"(?:^| )\*(?=\w* |\w*$)\w*", f"{text} *", maxsplit=1)]
        for text in (released, now)
    )
    bare = [[word.rstrip("=") for word in words] for words in (old, new, old_keywords, new + new_keywords)]
    required = {word for word in new + new_keywords if not word.endswith("=") and word[0] != "*"}
    in_order = bare[1][: len(bare[0])] == bare[0]
    return in_order and set(bare[2]) <= {*bare[3], "*"} and required <= {*old, *old_keywords}


def broken(released, now):
    return [name for name, taken in released.items() if name not in now or not still_takes(taken, now[name])]


@pytest.fixture(scope="module")
def released():
    return json.loads(RECORD.read_text("utf-8"))


@pytest.mark.parametrize(
    ("now", "compatible"),
    [
        ("a b= * c=", True),
        ("a= b= d= c= * e=", True),
        ("b= a * c=", False),
        ("a b * c=", False),
        ("a * b= c=", False),
        ("a b=", False),
        ("a b= * c= d", False),
    ],
)
def test_a_changed_signature_is_noticed(now, compatible):
    assert still_takes("a b= * c=", now) == compatible


def test_released_names_members_and_arguments_stay(released):
    assert not broken(released["names"], names())


@pytest.mark.parametrize("command", COMMANDS)
def test_released_flags_stay(command, released):
    assert set(released["flags"][command].split()) <= set(flags(command).split())


@pytest.mark.parametrize("name", RUNS)
def test_a_released_diagnosis_keeps_its_verdict_members_and_json_keys(name, released):
    old, new = released["diagnoses"][name], diagnosis(name)
    assert new["mechanism"] == old["mechanism"]
    assert set(old["keys"].split()) <= set(new["keys"].split())
    assert not broken(old["members"], new["members"])


if __name__ == "__main__":
    RECORD.write_text(json.dumps(interface(), indent=1, ensure_ascii=False) + "\n", "utf-8")
