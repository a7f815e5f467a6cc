"""Reading tensors from other people's files, without running any code in them."""

import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from workbench.errors import InputError, unknown

MAX_BYTES, MAX_DEPTH = 2**32, 4
_RESAVE = "save its tensors alone, with torch.save(model.state_dict(), FILE)"


def read_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise InputError("there is no such file or folder")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"the file is larger than the limit of {MAX_BYTES // 2**30} GB")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if needed := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise InputError(f"this pickle needs code ({needed[1]}), which is never run; {_RESAVE}") from None
    except (SafetensorError, RuntimeError, EOFError, LookupError, ValueError, OSError):
        pass
    raise InputError(
        f"the file is damaged, or is no torch or safetensors checkpoint; fetch it again, or {_RESAVE}"
    )


def find_state(content: Any, key: str | None) -> dict[str, Tensor]:
    """The state dict in a checkpoint: all of it, or the one under a key such as "model"."""
    found = dict(_state_dicts(content, ()))
    if key is not None and key not in found:
        raise unknown("key", key, found)
    if key is None and len(found) > 1:
        # An optimiser's state is a dict of tensors too.
        models = {
            name: state for name, state in found.items() if any("W_E" in n or "wte" in n for n in state)
        }
        found = models or found
        if len(found) > 1:
            raise InputError(
                f"it holds several sets of tensors ({', '.join(found):.120}); choose one with key="
            )
    if not found:
        raise InputError(f"it holds no state dict; {_RESAVE}")
    return found[next(iter(found)) if key is None else key]


def _state_dicts(content: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    if not isinstance(content, Mapping) or len(keys) > MAX_DEPTH:
        return
    tensors = {name: x for name, x in content.items() if isinstance(x, Tensor) and isinstance(name, str)}
    if len(tensors) > 1:
        yield ".".join(keys), tensors
    for name, inner in content.items():
        yield from _state_dicts(inner, (*keys, str(name)))
