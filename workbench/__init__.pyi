from . import automata, binding, counting, rasp, turing
from .errors import InputError
from .models.config import EncoderDecoderConfig, TransformerConfig
from .models.conversion import from_upstream, to_upstream
from .models.encoder_decoder import EncoderDecoder
from .models.generate import generate
from .models.gru import GRUConfig, GRUEncoderDecoder, GRUEncoderDecoderConfig, HookedGRU
from .models.transformer import HookedTransformer
from .studies import diagnose, load, sweep, zoo
from .task import Batch, Task, accuracy
from .training.loop import train
from .training.recipe import Recipe
from .training.runs import Run, save_run
from .training.sweeps.results import read_sweep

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
