"""Check that a model's output is logits over classes, before its largest entry is read as an answer."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from probes.hooks.running import Feed, forward, logits_of

_STATES = (nn.LayerNorm, nn.RMSNorm, nn.RNNBase, nn.RNNCellBase, nn.TransformerEncoderLayer)


def class_logits(model: nn.Module, feed: Feed, has_targets: bool) -> Tensor:
    """The logits on the first sequence. One logit, or a hidden state, is refused."""
    calls: list[tuple[nn.Module, Any]] = []
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, (nn.Linear, *_STATES)):
                stack.enter_context(module.register_forward_hook(lambda m, _, y: calls.append((m, y))))
        output = forward(model, feed[:1])
    logits = logits_of(output)
    last, result = calls[-1] if calls else (None, None)
    squeezed = getattr(last, "out_features", None) == 1 and logits.shape == (1, feed.length)

    if logits.ndim < 2 or logits.shape[-1] == 1 or squeezed or not logits.is_floating_point():
        fault = "gives one number for each answer, not a logit for each class"
    elif (isinstance(output, Mapping) and "last_hidden_state" in output and "logits" not in output) or (
        isinstance(last, _STATES) and _is_part_of(logits, result)
    ):
        fault = "has no head: it gives a hidden state, not a logit for each class"
    elif not has_targets and isinstance(output, Tensor) and not _is_part_of(logits, result):
        # A functional head leaves no trace, so the width has to decide. Targets vouch for the classes.
        if hasattr(model, "hook_dict") or logits.shape[-1] not in _state_widths(model):
            return logits
        fault = "seems to have no head: its output is as wide as its hidden state (if it has, pass targets)"
    else:
        return logits
    raise ValueError(f"the model {fault}; pass metric=function(output, targets), one number per sequence")


def _is_part_of(logits: Tensor, result: Any) -> bool:
    if isinstance(result, Tensor):
        return logits.untyped_storage().data_ptr() == result.untyped_storage().data_ptr()
    return isinstance(result, tuple) and any(_is_part_of(logits, part) for part in result)


def _state_widths(model: nn.Module) -> set[int]:
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    widths = {table.embedding_dim for table in tables}
    widths |= {layer.hidden_size * (1 + layer.bidirectional) for layer in recurrent}
    return widths - {table.num_embeddings for table in tables[:1]}
