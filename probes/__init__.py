"""Instruments for any torch model: capture, linear probes, causal tests, attention and values.

Names load on first use, so importing the package is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from probes import theme
    from probes.activations import Activations, capture
    from probes.attention.circuits import TokenTable, ov_table, qk_table
    from probes.attention.patterns import AttentionPattern, RoleAttention, attention_pattern, role_attention
    from probes.attention.roles import attention_by_role
    from probes.attention.sinks import Sinks, ablate_roles, attention_sinks
    from probes.attention.values import ValueDecomposition, value_decomposition
    from probes.causal.ablation import ablate, ablate_heads
    from probes.causal.effects import Effect
    from probes.causal.erasure import erase, fit_eraser
    from probes.causal.patching import Patching, patch, patch_sweep
    from probes.causal.subspaces import random_subspace, steer, swap_subspace
    from probes.hooks.sites import edit, list_sites
    from probes.linear.estimator import ProbeClassifier, ProbeRegressor
    from probes.linear.probing import linear_probe, probe_all
    from probes.linear.results import Probe, ProbeTable
    from probes.result import Result
    from probes.storage.store import Store
    from probes.tensor_product.comparison import SchemeComparison
    from probes.tensor_product.fitting import ROLE_SCHEMES, compare_role_schemes, fit_tensor_product
    from probes.tensor_product.representation import TensorProduct
    from probes.untrained import untrained_copy

__all__ = [
    "ROLE_SCHEMES",
    "Activations",
    "AttentionPattern",
    "Effect",
    "Patching",
    "Probe",
    "ProbeClassifier",
    "ProbeRegressor",
    "ProbeTable",
    "Result",
    "RoleAttention",
    "SchemeComparison",
    "Sinks",
    "Store",
    "TensorProduct",
    "TokenTable",
    "ValueDecomposition",
    "ablate",
    "ablate_heads",
    "ablate_roles",
    "attention_by_role",
    "attention_pattern",
    "attention_sinks",
    "capture",
    "compare_role_schemes",
    "edit",
    "erase",
    "fit_eraser",
    "fit_tensor_product",
    "linear_probe",
    "list_sites",
    "ov_table",
    "patch",
    "patch_sweep",
    "probe_all",
    "qk_table",
    "random_subspace",
    "role_attention",
    "steer",
    "swap_subspace",
    "theme",
    "untrained_copy",
    "value_decomposition",
]

_EXPORTS = {
    "activations": ("Activations", "capture"),
    "attention.circuits": ("TokenTable", "ov_table", "qk_table"),
    "attention.patterns": ("AttentionPattern", "RoleAttention", "attention_pattern", "role_attention"),
    "attention.roles": ("attention_by_role",),
    "attention.sinks": ("Sinks", "ablate_roles", "attention_sinks"),
    "attention.values": ("ValueDecomposition", "value_decomposition"),
    "causal.ablation": ("ablate", "ablate_heads"),
    "causal.effects": ("Effect",),
    "causal.erasure": ("erase", "fit_eraser"),
    "causal.patching": ("Patching", "patch", "patch_sweep"),
    "causal.subspaces": ("random_subspace", "steer", "swap_subspace"),
    "hooks.sites": ("edit", "list_sites"),
    "linear.estimator": ("ProbeClassifier", "ProbeRegressor"),
    "linear.probing": ("linear_probe", "probe_all"),
    "linear.results": ("Probe", "ProbeTable"),
    "result": ("Result",),
    "storage.store": ("Store",),
    "tensor_product.comparison": ("SchemeComparison",),
    "tensor_product.fitting": ("ROLE_SCHEMES", "compare_role_schemes", "fit_tensor_product"),
    "tensor_product.representation": ("TensorProduct",),
    "untrained": ("untrained_copy",),
}


def __getattr__(name: str) -> Any:
    if name == "theme":
        return importlib.import_module("probes.theme")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"probes.{module}"), name)
    raise AttributeError(f"module 'probes' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
