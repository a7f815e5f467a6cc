from . import automata, binding, counting, rasp, turing
from .comparing import compare
from .completion import Completion
from .decompiler.passes import decompile
from .decompiler.program import Program
from .diagnosis import Diagnosis
from .errors import InputError
from .examples import Examples
from .failures.result import find_failures
from .looking.explorer import explore
from .looking.look import look
from .models.adapting import adapt
from .models.config import EncoderDecoderConfig, TransformerConfig
from .models.conversion import from_upstream, to_upstream
from .models.encoder_decoder import EncoderDecoder
from .models.generate import generate
from .models.gru import GRUConfig, GRUEncoderDecoder, GRUEncoderDecoderConfig, HookedGRU
from .models.importing import import_model
from .models.transformer import HookedTransformer
from .studies import diagnose, load, sweep, zoo
from .task import Batch, Task, accuracy
from .training.loop import train
from .training.recipe import Recipe
from .training.runs import Run, save_run
from .training.sweeps.results import read_sweep

__all__ = [
    "Batch",
    "Completion",
    "Diagnosis",
    "EncoderDecoder",
    "EncoderDecoderConfig",
    "Examples",
    "GRUConfig",
    "GRUEncoderDecoder",
    "GRUEncoderDecoderConfig",
    "HookedGRU",
    "HookedTransformer",
    "InputError",
    "Program",
    "Recipe",
    "Run",
    "Task",
    "TransformerConfig",
    "accuracy",
    "adapt",
    "automata",
    "binding",
    "compare",
    "counting",
    "decompile",
    "diagnose",
    "explore",
    "find_failures",
    "from_upstream",
    "generate",
    "import_model",
    "load",
    "look",
    "rasp",
    "read_sweep",
    "save_run",
    "sweep",
    "to_upstream",
    "train",
    "turing",
    "zoo",
]
