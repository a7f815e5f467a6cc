"""Sites on the state inside `nn.LSTM`, `nn.GRU` and `nn.RNN`, whose kernels take all the steps at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

Edit = Callable[[Tensor], Tensor | None]
# One unrolling serves all the functions on a module: each with its layer, oldest first.
_listeners: dict[nn.Module, list[tuple[int, Edit]]] = {}


def state_suffixes(module: nn.Module) -> list[str]:
    """`:state0`, `:state1`, ... for the layers of a recurrent module that reads in one direction."""
    one_way = isinstance(module, nn.RNNBase) and not module.bidirectional
    return [f":state{layer}" for layer in range(module.num_layers)] if one_way else []  # type: ignore[arg-type]


@contextmanager
def unrolled(module: nn.Module, layer: int, function: Edit) -> Iterator[None]:
    """Call `function` on a layer's state after each step. An LSTM's is h and c side by side."""
    listener, listeners = (layer, function), _listeners.setdefault(module, [])

    def replace(_: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        return _unroll(module, *args, **kwargs) if listeners[0] is listener else None

    listeners.append(listener)
    try:
        with module.register_forward_hook(replace, prepend=True, with_kwargs=True):
            yield
    finally:
        listeners[:] = [other for other in listeners if other is not listener]
        if not listeners:
            del _listeners[module]


def _unroll(rnn: Any, input: Any, hx: Any = None) -> tuple[Any, Any]:
    packed = isinstance(input, PackedSequence)
    if packed and input.batch_sizes[0] != input.batch_sizes[-1]:
        raise ValueError("a state cannot be read in a packed input of several lengths; run one at a time")
    x = pad_packed_sequence(input)[0] if packed else input
    if x.ndim != 3:
        raise ValueError("a state cannot be read where the recurrent module's input has no batch axis")
    x = x.transpose(0, 1) if rnn.batch_first and not packed else x
    width, is_lstm = rnn.proj_size or rnn.hidden_size, rnn.mode == "LSTM"
    if hx is None:
        starts = x.new_zeros(rnn.num_layers, x.shape[1], width + is_lstm * rnn.hidden_size)
    else:
        starts = torch.cat(list(hx), -1) if is_lstm else hx
    finals = []
    for layer, state in enumerate(starts):
        x = functional.dropout(x, rnn.dropout, rnn.training and layer > 0)
        outputs = []
        for from_input in _linear(rnn, f"ih_l{layer}", x):
            state = _step(rnn, layer, from_input, state)
            for function in (function for own, function in _listeners[rnn] if own == layer):
                state = state if (edited := function(state)) is None else edited
            outputs.append(state[:, :width])
        x = torch.stack(outputs)
        finals.append(state)
    final = torch.stack(finals)
    last = (final[..., :width].contiguous(), final[..., width:].contiguous()) if is_lstm else final
    if packed:
        x = x if input.sorted_indices is None else x[:, input.sorted_indices]
        return input._replace(data=x.flatten(0, 1)), last
    return x.transpose(0, 1) if rnn.batch_first else x, last


def _linear(rnn: Any, name: str, x: Tensor) -> Tensor:
    return functional.linear(x, getattr(rnn, f"weight_{name}"), getattr(rnn, f"bias_{name}", None))


def _step(
    rnn: Any, layer: int, from_input: Float[Tensor, "batch gates"], state: Float[Tensor, "batch width"]
) -> Float[Tensor, "batch width"]:
    width = rnn.proj_size or rnn.hidden_size
    from_state = _linear(rnn, f"hh_l{layer}", state[:, :width])
    if rnn.mode == "GRU":
        (x_r, x_z, x_n), (h_r, h_z, h_n) = from_input.chunk(3, -1), from_state.chunk(3, -1)
        candidate = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
        return candidate + (x_z + h_z).sigmoid() * (state - candidate)
    if rnn.mode == "LSTM":
        admit, keep, candidate, show = (from_input + from_state).chunk(4, -1)
        cell = keep.sigmoid() * state[:, width:] + admit.sigmoid() * candidate.tanh()
        shown = show.sigmoid() * cell.tanh()
        return torch.cat([_linear(rnn, f"hr_l{layer}", shown) if rnn.proj_size else shown, cell], -1)
    return (torch.tanh if rnn.mode == "RNN_TANH" else torch.relu)(from_input + from_state)


def edit_final_state(final: Any, function: Edit) -> Any:
    """Apply `function` to a module's last state, as `[batch, width]` with its layers side by side."""
    parts = [final] if isinstance(final, Tensor) else list(final)
    joined = torch.cat(parts, -1).transpose(0, 1)
    edited = function(joined.flatten(1))
    if edited is None:
        return None
    pieces = edited.reshape(joined.shape).transpose(0, 1).split([part.shape[-1] for part in parts], -1)
    return pieces[0].contiguous() if isinstance(final, Tensor) else tuple(x.contiguous() for x in pieces)
