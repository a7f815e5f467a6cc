"""Contextual counting: the task, hand-built models, instruments, and a diagnosis that forecasts failures."""

from importlib import import_module
from typing import Any

# Names are imported on first use, so that training does not load the instruments.
_HOMES = {
    "Counting": "task",
    "attention_profile": "instruments.attention",
    "bias_tokens": "instruments.bias",
    "construct": "construction",
    "development": "checkpoints",
    "diagnose": "diagnosis",
    "region_code": "instruments.regions",
    "role_values": "instruments.values",
    "sequence_attention": "instruments.attention",
    "two_shapes": "instruments.values",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
