"""The key of a capture in the store, or None where a model cannot have one."""

import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from probes.hooks.running import all_modules, device_of

_PACKAGES = ("interpretability-workbench", "torch", "transformer-lens", "transformers")
PLAIN = (bool, int, float, str, bytes, type(None), slice, range, enum.Enum, torch.dtype, torch.device)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
# These change from call to call without changing what the model computes.
BOOKKEEPING = {"training", "context_level", "is_caching", "name"}


def fingerprint(model: nn.Module, request: Any, key: str | None = None) -> str | None:
    """Hash the model's weights, buffers, config and code, the request, and the packages' versions.

    Without a `key`, the model must have a known config and its classes must come from files.
    """
    modules = all_modules(model)
    config = _config(model)
    sources = [_sources(type(module)) for module in modules]  # type: ignore[arg-type]
    unknown = config is None or None in sources
    if (unknown and key is None) or device_of(model).type == "meta" or has_user_hooks(model):
        return None
    device = device_of(model).type
    precision = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    states = [_state(module) for module in {id(module): module for module in modules}.values()]
    return digest_of([_versions(), key, config, sources, states, device, precision, request])


def digest_of(value: Any) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(value, {}):
        digest.update(piece)
    return digest.hexdigest()[:40]


def _config(model: nn.Module) -> Any:
    """The config of a TransformerLens-style or Hugging Face model."""
    config: Any = getattr(model, "cfg" if hasattr(model, "hook_dict") else "config", None)
    if hasattr(config, "model_dump"):
        return config.model_dump()
    if hasattr(config, "_attn_implementation"):
        return [config.to_dict(), config._attn_implementation]
    return vars(config) if hasattr(model, "hook_dict") and dataclasses.is_dataclass(config) else None


def _state(module: nn.Module) -> list[Any]:
    """A module's own tensors and its plain settings, such as a window that was changed after loading."""
    settings = {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_")
        and name not in BOOKKEEPING
        and (
            isinstance(value, (*PLAIN, *_FUNCTIONS, functools.partial, tuple, Tensor))
            or hasattr(value, "model_dump")
        )
    }
    return [type(module).__qualname__, list(module._modules), module._parameters, module._buffers, settings]


def has_user_hooks(model: nn.Module) -> bool:
    """Whether a hook, or a replaced `forward`, may change what the model computes."""
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    for module in all_modules(model):
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if "forward" in vars(module):
            hooks.append(module.forward)
        # Hugging Face models install observers of their own, to collect their optional outputs.
        libraries = ("transformers.", "transformer_lens.model_bridge.")
        if any(not (getattr(hook, "__module__", None) or "").startswith(libraries) for hook in hooks):
            return True
    return False


@functools.cache
def _sources(kind: type) -> str | None:
    """A digest of the files that define a class and its bases; None for a class typed into a notebook."""
    digest = hashlib.sha256()
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] in ("builtins", "torch", "abc", "typing"):
            continue
        file = getattr(sys.modules.get(base.__module__), "__file__", None)
        if file is None or "<locals>" in base.__qualname__ or not Path(file).is_file():
            return None
        digest.update(_code_at(Path(file)))
    return digest.hexdigest()


@functools.cache
def _code_at(file: Path) -> bytes:
    """A file's digest; in a package also its neighbours', which hold the functions that it calls."""
    files = sorted(file.parent.glob("*.py")) if (file.parent / "__init__.py").exists() else [file]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()


@functools.cache
def _versions() -> list[str]:
    found = (importlib.metadata.distributions(name=name) for name in _PACKAGES)
    return [distribution.version for distributions in found for distribution in distributions]


def _pieces(value: Any, seen: dict[int, int]) -> Iterator[bytes | memoryview]:
    """Bytes that tell any two different nests of tensors and plain values apart."""
    if isinstance(value, Tensor):
        if id(value) in seen:
            yield f"tied to {seen[id(value)]};".encode()
            return
        seen[id(value)] = len(seen)
        yield f"{value.dtype}{list(value.shape)};".encode()
        dense = torch.empty(0) if value.is_meta else value.detach().to_dense().cpu().contiguous()
        yield dense.view(-1).view(torch.uint8).numpy().data if dense.numel() else b""
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape};".encode() + value.tobytes()
    elif isinstance(value, functools.partial):
        yield from _pieces([value.func, value.args, value.keywords], seen)
    elif isinstance(value, _FUNCTIONS) and "<" not in value.__qualname__ and value.__module__ != "__main__":
        yield f"{value.__module__}.{value.__qualname__};".encode()
    elif isinstance(value, types.FunctionType):
        # A lambda has no name that lasts, and its address may be used again by another.
        yield value.__code__.co_code + repr([value.__code__.co_consts, value.__code__.co_names]).encode()
        yield repr([value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]]).encode()
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: str(item[0])), seen)
    elif isinstance(value, list | tuple):
        yield f"{len(value)} items;".encode()
        for item in value:
            yield from _pieces(item, seen)
    else:
        yield f"{value!r};".encode()
