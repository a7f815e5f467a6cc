"""Find which algorithm a small network learned, see the evidence, and predict where it fails."""

from workbench.lazy import lazy_exports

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
    "automata": "",
    "binding": "",
    "counting": "",
    "diagnose": "studies",
    "from_upstream": "models.conversion",
    "generate": "models.generate",
    "load": "studies",
    "rasp": "",
    "read_sweep": "training.sweeps.results",
    "save_run": "training.runs",
    "sweep": "studies",
    "to_upstream": "models.conversion",
    "train": "training.loop",
    "turing": "",
    "zoo": "studies",
}
__all__ = list(_HOMES)
__getattr__, __dir__ = lazy_exports(__name__, _HOMES)
