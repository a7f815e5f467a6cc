"""Find which algorithm a small network learned, see the evidence, and predict where it fails."""

from importlib import import_module
from typing import Any

# Names are imported on first use, so that `python -m workbench --help` does not load torch.
_HOMES = {
    "Batch": "task",
    "EncoderDecoder": "models.encoder_decoder",
    "EncoderDecoderConfig": "models.config",
    "GRUConfig": "models.gru",
    "GRUEncoderDecoder": "models.gru",
    "GRUEncoderDecoderConfig": "models.gru",
    "HookedGRU": "models.gru",
    "HookedTransformer": "models.transformer",
    "InputError": "errors",
    "Recipe": "training.recipe",
    "Run": "training.runs",
    "Task": "task",
    "TransformerConfig": "models.config",
    "accuracy": "task",
    "diagnose": "studies",
    "generate": "models.generate",
    "load": "studies",
    "read_sweep": "training.sweeps.results",
    "save_run": "training.runs",
    "sweep": "studies",
    "train": "training.loop",
    "zoo": "studies",
}
_STUDIES = ("automata", "binding", "counting", "rasp", "turing")
__all__ = [*_HOMES, *_STUDIES]


def __getattr__(name: str) -> Any:
    if name in _STUDIES:
        return import_module(f"workbench.{name}")
    if name in _HOMES:
        return getattr(import_module(f"workbench.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
