"""Which models can be decompiled, and the transformer inside a user's wrapper."""

import math
from typing import Any

import torch
from torch import nn

from workbench.decompiler.cases import Frame, logits_of
from workbench.decompiler.code import Code
from workbench.decompiler.rewriting import rewrite
from workbench.errors import InputError, Unsupported
from workbench.failures.trials import is_aligned
from workbench.models.adapting import Adapted
from workbench.models.encoder_decoder import EncoderDecoder
from workbench.models.gru import GRUEncoderDecoder, HookedGRU
from workbench.models.importing import import_model
from workbench.models.transformer import HookedTransformer
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch

MOST_WEIGHTS, MOST_HEADS, MOST_TOKENS, MOST_POSITIONS = 3_000_000, 32, 1024, 1024
_INSTEAD = "use wb.diagnose or probes.find_circuit"
_STREAM = 140


def transformer_in(model: nn.Module) -> HookedTransformer | EncoderDecoder:
    """Refuses any other model, and one that is too large, without running it."""
    inner: Any = model
    while isinstance(inner, Adapted | nn.DataParallel) or hasattr(inner, "_orig_mod"):
        inner = inner._orig_mod if hasattr(inner, "_orig_mod") else inner.module
    if any(
        isinstance(x, nn.RNNBase | nn.RNNCellBase | HookedGRU | GRUEncoderDecoder) for x in inner.modules()
    ):
        raise Unsupported(
            "a recurrent model has no attention to write as a program: use wb.diagnose, which extracts an "
            "automaton or a role scheme where the task has one"
        )
    _require("weights", sum(weight.numel() for weight in inner.parameters()), MOST_WEIGHTS)
    if not isinstance(inner, HookedTransformer | EncoderDecoder):
        try:
            inner = import_model(inner, device="cpu")
        except InputError as error:
            cause = f" ({error})" if hasattr(inner, "cfg") or hasattr(inner, "save_pretrained") else ""
            raise Unsupported(
                "the decompiler reads TransformerLens and GPT-2 layouts, and this cannot be "
                f"converted{cause}: pass its weights in TransformerLens's layout to wb.import_model, or use "
                "wb.diagnose"
            ) from None
    cfg = inner.cfg
    _require("heads", cfg.n_heads * (cfg.n_layers + getattr(cfg, "decoder_layers", 0)), MOST_HEADS)
    _require("tokens or classes", max(cfg.d_vocab, cfg.d_vocab_out), MOST_TOKENS)
    return inner


def rewritten(subject: Subject) -> tuple[Code, Frame]:
    """The whole model as a program, checked against its logits."""
    inner, task = transformer_in(subject.model), subject.task
    tokens, prefix, classes = list(range(len(task.vocab))), [], list(range(inner.cfg.d_vocab_out))
    if isinstance(adapted := subject.model, Adapted):
        tokens = tokens if adapted.table is None else adapted.table.tolist()[: len(tokens)]
        prefix, classes = (
            adapted.prefix.tolist(),
            classes if adapted.classes is None else adapted.classes.tolist(),
        )
    _require("positions in an input", width := subject.width + len(prefix), MOST_POSITIONS)
    learned = inner.cfg.n_ctx if inner.cfg.positions == "learned" else math.inf
    code = rewrite(inner, int(min(learned, 4 * width, MOST_POSITIONS)), tokens + prefix, classes)
    batch = subject.sample(16, _STREAM)
    if not (batch.targets != UNSCORED).any():
        raise Unsupported(f"{type(task).__name__} scores nothing, as its targets are all -100: give it some")
    names = tuple(str(task.name_class(n) if n < task.n_classes else n) for n in range(len(classes)))
    outputs = None if is_aligned(batch) else batch.targets.shape[1]
    frame = Frame(task, len(prefix), getattr(inner.cfg, "n_prompts", 0), width, outputs, names)
    if not _is_faithful(code, frame, subject, batch, next(inner.parameters()).dtype):
        raise Unsupported(
            "the model's answers do not follow from its weights alone, as a hook, its class or the task "
            "changes them: remove that change, or use wb.diagnose"
        )
    return code, frame


def _is_faithful(code: Code, frame: Frame, subject: Subject, batch: Batch, dtype: torch.dtype) -> bool:
    try:
        cases = frame.cases(subject, batch)
        ours, theirs = (x[cases.inputs.scored] for x in (logits_of(code, cases.inputs), cases.logits))
        gap = (ours - theirs).abs().max() / (1 + theirs.abs().max())
    except Exception:
        # A user's `forward` was written for their model, and may fail in any way on a stand-in.
        return False
    # Our own tasks read the largest logit, or generate what it would be after a right prefix.
    is_ours = type(subject.task).answer.__module__.startswith("workbench.")
    is_largest = is_ours or subject.answers(batch)[batch.targets != UNSCORED].equal(theirs.argmax(-1))
    return is_largest and bool(gap <= max(1e-3, 16 * torch.finfo(dtype).eps))


def _require(what: str, size: int, most: int) -> None:
    if size > most:
        raise Unsupported(f"there are {size:,} {what}, and the decompiler reads at most {most:,}: {_INSTEAD}")
