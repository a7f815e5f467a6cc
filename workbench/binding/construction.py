"""GRUs whose weights are set by hand from the two update rules of Yedetore and Kim.

The state is a tensor product with one-hot roles and fillers: unit 10 r + f is on if digit f has role r.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.binding.corpus import DIGITS
from workbench.binding.task import Binding
from workbench.devices import Device
from workbench.errors import InputError
from workbench.models.gru import GRUEncoderDecoder, GRUEncoderDecoderConfig
from workbench.task import Task

# Inputs at which a sigmoid is exactly 0 or 1 in float32, and at which tanh is exactly 1.
_GATE, _UNIT = 200.0, 10.0


def construct(task: Task, device: Device = "auto") -> GRUEncoderDecoder:
    """An exact model: for copy it binds the next role, and for reverse it shifts and binds the first."""
    if not isinstance(task, Binding) or task.operation not in ("copy", "reverse"):
        raise InputError("only the binding tasks copy and reverse have a construction")
    roles = torch.eye(task.length)
    width = task.length * DIGITS
    encoder = _bind_next(roles) if task.operation == "copy" else _shift_and_bind(roles)
    # The decoder rotates the roles, and reads the filler that has just left the first.
    decoder = _overwriting(torch.zeros(width, 1), _on_roles(roles.roll(-1, 0)))
    weights = {"embed.W_E": torch.eye(DIGITS), "unembed.b_U": torch.zeros(DIGITS)}
    weights["unembed.W_U"] = _UNIT * _on_roles(roles[:, -1:])
    for side, layer in (("encoder", encoder), ("decoder", decoder)):
        weights |= {f"{side}.{name}": weight for name, weight in layer.items()}
    config = GRUEncoderDecoderConfig(d_vocab=DIGITS, d_embed=DIGITS, d_model=width, device=str(device))
    return config.build(weights=weights).eval()


def _bind_next(roles: Float[Tensor, "role role"]) -> dict[str, Tensor]:
    """h ← h + x ⊗ S(h). The input is offered to every role, and W_hz lets it into the first free one."""
    previous_less_own = roles.roll(1, 0).tril() - roles
    is_next = torch.kron(previous_less_own, torch.ones(DIGITS, DIGITS))
    is_first = roles[0].repeat_interleave(DIGITS)
    W_in = _on_roles(torch.ones(len(roles), 1))
    return _layer(W_in, torch.zeros_like(is_next), torch.zeros_like(is_first), -2 * is_next, 1 - 2 * is_first)


def _shift_and_bind(roles: Float[Tensor, "role role"]) -> dict[str, Tensor]:
    """h ← P(h) + x ⊗ r₁."""
    return _overwriting(_on_roles(roles[:, :1]), _on_roles(roles.roll(1, 0).tril()))


def _on_roles(matrix: Float[Tensor, "out in"]) -> Float[Tensor, "out_units in_units"]:
    """A map of roles as a map of states, which leaves the fillers alone."""
    return torch.kron(matrix.contiguous(), torch.eye(DIGITS))


def _overwriting(W_in: Tensor, W_hn: Tensor) -> dict[str, Tensor]:
    # Units settle at ±1. A resting value of zero would be where tanh amplifies any disturbance.
    minus_one = -torch.ones(len(W_hn))
    return _layer(2 * W_in, 2 * W_hn, minus_one, torch.zeros_like(W_hn), minus_one)


def _layer(W_in: Tensor, W_hn: Tensor, b_n: Tensor, W_hz: Tensor, b_z: Tensor) -> dict[str, Tensor]:
    """A layer whose reset gate is always open, from weights at unit scale."""
    return {
        "W_ih": torch.cat([torch.zeros_like(W_in), torch.zeros_like(W_in), _UNIT * W_in]),
        "W_hh": torch.cat([torch.zeros_like(W_hn), _GATE * W_hz, _UNIT * W_hn]),
        "b_ih": torch.zeros(3 * len(b_z)),
        "b_hh": torch.cat([torch.full_like(b_z, _GATE), _GATE * b_z, _UNIT * b_n]),
    }
