"""Contextual counting: the task, hand-built models, instruments, and a diagnosis that forecasts failures."""

from workbench.lazy import lazy_exports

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
__getattr__, __dir__ = lazy_exports(__name__, _HOMES)
