"""Find which algorithm a small network learned, see the evidence, and predict where it fails."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench import automata, binding, counting, rasp, turing
    from workbench.errors import InputError
    from workbench.models.config import EncoderDecoderConfig, TransformerConfig
    from workbench.models.conversion import from_upstream, to_upstream
    from workbench.models.encoder_decoder import EncoderDecoder
    from workbench.models.generate import generate
    from workbench.models.gru import GRUConfig, GRUEncoderDecoder, GRUEncoderDecoderConfig, HookedGRU
    from workbench.models.transformer import HookedTransformer
    from workbench.studies import diagnose, load, sweep, zoo
    from workbench.task import Batch, Task, accuracy
    from workbench.training.loop import train
    from workbench.training.recipe import Recipe
    from workbench.training.runs import Run, save_run
    from workbench.training.sweeps.results import read_sweep

__all__ = [
    "Batch",
    "EncoderDecoder",
    "EncoderDecoderConfig",
    "GRUConfig",
    "GRUEncoderDecoder",
    "GRUEncoderDecoderConfig",
    "HookedGRU",
    "HookedTransformer",
    "InputError",
    "Recipe",
    "Run",
    "Task",
    "TransformerConfig",
    "accuracy",
    "automata",
    "binding",
    "counting",
    "diagnose",
    "from_upstream",
    "generate",
    "load",
    "rasp",
    "read_sweep",
    "save_run",
    "sweep",
    "to_upstream",
    "train",
    "turing",
    "zoo",
]

# Names are imported on first use, so that `python -m workbench --help` does not load torch.
_EXPORTS = {
    "errors": ("InputError",),
    "models.config": ("EncoderDecoderConfig", "TransformerConfig"),
    "models.conversion": ("from_upstream", "to_upstream"),
    "models.encoder_decoder": ("EncoderDecoder",),
    "models.generate": ("generate",),
    "models.gru": ("GRUConfig", "GRUEncoderDecoder", "GRUEncoderDecoderConfig", "HookedGRU"),
    "models.transformer": ("HookedTransformer",),
    "studies": ("diagnose", "load", "sweep", "zoo"),
    "task": ("Batch", "Task", "accuracy"),
    "training.loop": ("train",),
    "training.recipe": ("Recipe",),
    "training.runs": ("Run", "save_run"),
    "training.sweeps.results": ("read_sweep",),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"workbench.{module}"), name)
    if name in __all__:
        return import_module(f"workbench.{name}")
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
