"""Training and saving a model that is given as an object. The work is done on a copy."""

import copy
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.errors import InputError
from workbench.models.adapting import Adapted
from workbench.models.base import HookedModel, ModelConfig, any_hooked
from workbench.training.run_files import checksum

MODULE = "module"
"""The `kind` of a model that its record cannot rebuild."""
_CALLING = ("time_major", "needs_targets")


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {model!r:.60}")


def dtype_of(model: nn.Module) -> torch.dtype:
    """The precision in which a model's weights are updated: never below float32."""
    return torch.float64 if any(x.dtype == torch.float64 for x in model.parameters()) else torch.float32


def copied(model: nn.Module) -> nn.Module:
    require_module(model)
    # Torch refuses to copy a tensor that a forward pass computed, such as an attention pattern that was kept.
    kept = [x for part in model.modules() for x in vars(part).values() if isinstance(x, Tensor)]
    try:
        twin = copy.deepcopy(model, {id(x): x.detach().clone() for x in kept if not x.is_leaf})
    except (TypeError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"the model cannot be copied ({cause:.150}): make `copy.deepcopy` work on it"
        ) from None
    # Copying scatters the weights that cuDNN wants in one block.
    for part in twin.modules():
        if isinstance(part, nn.RNNBase):
            part.flatten_parameters()
    return twin


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in model.state_dict().items() if isinstance(x, Tensor)}


def with_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """A copy of a model, in eval mode, that holds these weights."""
    twin = copied(model)
    try:
        twin.load_state_dict(
            {**{n: x for n, x in twin.state_dict().items() if not torch.is_tensor(x)}, **weights}
        )
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise InputError(
            f"the saved weights do not fit ({cause:.200}): pass a model like the one saved"
        ) from None
    return twin.eval()


def own_config(model: nn.Module) -> ModelConfig | None:
    """The config that rebuilds a model: None unless it is one of ours, with no part changed or hooked."""
    if not isinstance(model, HookedModel) or any_hooked(model):
        return None

    def parts(whole: nn.Module) -> tuple[list[type], dict[str, torch.Size]]:
        return [type(part) for part in whole.modules()], {n: x.shape for n, x in weights_of(whole).items()}

    config: ModelConfig = model.cfg
    return config if parts(model) == parts(config.replace(device="meta").build()) else None


def model_settings(model: ModelConfig | nn.Module) -> dict[str, Any]:
    if isinstance(model, Adapted):
        tables = {"tokens": model.table, "prefix": model.prefix, "classes": model.classes}
        adapted: dict[str, Any] = {name: x if x is None else x.tolist() for name, x in tables.items()}
        adapted |= {"streams": list(model.streams), "max_length": model.max_length}
        adapted |= {flag: getattr(model, flag) for flag in _CALLING}
        return {"kind": MODULE, "class": type(model.module).__name__, "adapted": adapted}
    config = model if isinstance(model, ModelConfig) else own_config(model)
    return config.model_dump(mode="json") if config else {"kind": MODULE, "class": type(model).__name__}


def adapted_as(model: nn.Module, settings: Mapping[str, Any]) -> nn.Module:
    """A module behind the numbering and the way of calling it that `model_settings` recorded, if any."""
    require_module(model)
    if not (adapted := dict(settings.get("adapted", {}))):
        return model
    calling = {flag: adapted.pop(flag) for flag in _CALLING}
    return Adapted(model.module if isinstance(model, Adapted) else model, **adapted).changed(**calling)


def starting_point(model: nn.Module) -> str:
    """A checksum of the weights, of which are frozen, and of settings that print, such as dropout's."""
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    printed = "" if own_config(model) else re.sub(r"0x[0-9a-fA-F]+", "", repr(model))
    return checksum(weights_of(model) | {f"{frozen} {printed}": torch.zeros(1)})


def hidden_matrices(model: nn.Module, n_classes: int) -> dict[str, str]:
    """Muon's group for each matrix of torch's and Hugging Face's layers, bar embeddings and read-out."""
    groups: dict[int, str] = {}
    for part in model.modules():
        is_layer = isinstance(part, nn.Linear | nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase)
        if is_layer or type(part).__name__ == "Conv1D":
            matrices = [weight for weight in part.parameters(recurse=False) if weight.ndim == 2]
            groups |= dict.fromkeys(map(id, matrices), "outputs_first" if is_layer else "inputs_first")
    linear = [part.weight for part in model.modules() if isinstance(part, nn.Linear)]
    left = [part.weight for part in model.modules() if isinstance(part, nn.Embedding)]
    left += [weight for weight in linear if len(weight) == n_classes][-1:] or linear[-1:]
    chosen = groups.keys() - set(map(id, left))
    return {name: groups[id(weight)] for name, weight in model.named_parameters() if id(weight) in chosen}


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators that a user's code may draw from, as dropout does, and then restore them."""
    generators = [torch.default_generator, *(_default_generators(device) if device else ())]
    python, numpy, states = random.getstate(), np.random.get_state(), [g.get_state() for g in generators]
    random.seed(seed)
    np.random.seed(seed)
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _default_generators(device: torch.device) -> list[torch.Generator]:
    """An accelerator's generator, once a tensor is there. `torch.manual_seed` would reseed every GPU's."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return list(torch.cuda.default_generators[index : index + 1])
    return (
        [torch.mps._get_default_mps_generator()] if device.type == "mps" and torch.mps.device_count() else []
    )
