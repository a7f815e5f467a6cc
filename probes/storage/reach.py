"""The state and live code that a model's forward pass can reach, beyond its weights and config."""

import functools
import pickle
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn

from probes.hooks.running import all_modules
from probes.storage.fingerprint import BOOKKEEPING, PLAIN

_MODEL_LIBRARIES = ("torch", "transformers", "transformer_lens")
_TORCH_FIELDS = vars(nn.Module()).keys() | BOOKKEEPING


def reachable(model: nn.Module) -> Iterator[Any]:
    """Tensors, arrays and plain values that change whenever an attribute, a method or a global does.

    Installed libraries are not followed: their versions stand for them.
    """
    modules = all_modules(model)
    # The key already holds the weights. Holding each object keeps its id from being used again.
    seen: dict[int, Any] = {
        id(x): x for m in modules for x in (*m._parameters.values(), *m._buffers.values())
    }
    pending: list[Any] = list(modules)
    while pending:
        value = pending.pop()
        if isinstance(value, (*PLAIN, complex, np.generic)):
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype != object):
                yield value
            else:
                parts = _parts(value)
                yield f"{type(value).__name__} of {len(parts)}"
                pending += parts


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple | np.ndarray | deque):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.BuiltinFunctionType | types.ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        members = vars(value)
        if _is_installed(value.__module__):
            return [value.__bases__, members.get("forward")]
        methods = {name for name, x in members.items() if isinstance(x, types.FunctionType)} - {"__init__"}
        names = [name for name in members if name in methods or not name.startswith(("__", "_abc"))]
        return [value.__bases__, {name: members[name] for name in names}]
    fields = getattr(value, "__dict__", {})
    if isinstance(value, nn.Module):
        fields = {name: x for name, x in fields.items() if name not in _TORCH_FIELDS}
        if type(value).__module__.startswith("transformer_lens."):
            # A bridge notes in private fields which of its hooks have fired.
            fields = {name: x for name, x in fields.items() if not name.startswith("_")}
        # A module that is only called, and is no part of the model, has weights that the key lacks.
        return [
            type(value),
            fields,
            [*value._parameters.values(), *value._buffers.values(), *value.children()],
        ]
    if _is_installed(type(value).__module__) and not isinstance(value, types.SimpleNamespace):
        # Such as a DataFrame. The model libraries' own objects may hold the whole model.
        if not hasattr(value, "__wrapped__") and not type(value).__module__.startswith(_MODEL_LIBRARIES):
            with suppress(Exception):
                return [pickle.dumps(value)]
        return [getattr(value, "__wrapped__", None)]
    return [type(value), fields, [getattr(value, slot, None) for slot in getattr(value, "__slots__", ())]]


def _function_parts(function: types.FunctionType) -> list[Any]:
    code, scope = function.__code__, function.__globals__
    if _is_installed(scope.get("__name__")):
        return [function.__qualname__, getattr(function, "__wrapped__", None)]
    names = _names(code)
    used = [scope[name] for name in names if name in scope]
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            used.append(cell.cell_contents)
    # `helpers.scale(x)` names the module and its member separately.
    modules = [x for x in used if isinstance(x, types.ModuleType)]
    for module in modules:
        members = [vars(module)[name] for name in names if name in vars(module)]
        modules += [x for x in members if isinstance(x, types.ModuleType) and x not in modules]
        used += members
    return [code, function.__defaults__, function.__kwdefaults__, used]


def _names(code: types.CodeType) -> list[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]


def _is_installed(name: str | None) -> bool:
    """Whether a module belongs to Python or to an installed library."""
    package = (name or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    # A notebook's cells run in `__main__`, whatever launched it.
    installed = package != "__main__" and ("site-packages" in file or "dist-packages" in file)
    return installed or package in sys.stdlib_module_names or package in _MODEL_LIBRARIES
