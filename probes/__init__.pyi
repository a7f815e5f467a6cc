from . import theme
from .activations import Activations, capture
from .attention.circuits import TokenTable, ov_table, qk_table
from .attention.patterns import AttentionPattern, RoleAttention, attention_pattern, role_attention
from .attention.roles import attention_by_role
from .attention.sinks import Sinks, ablate_roles, attention_sinks
from .attention.values import ValueDecomposition, value_decomposition
from .causal.ablation import ablate, ablate_heads
from .causal.alignment import Subspace, find_subspace
from .causal.effects import Effect
from .causal.erasure import erase, fit_eraser
from .causal.lens import LogitLens, logit_lens
from .causal.neurons import Neurons, describe_neurons
from .causal.patching import Patching, patch, patch_sweep
from .causal.subspaces import steer, swap_subspace
from .circuits.finding import find_circuit
from .circuits.paths import patch_path
from .circuits.result import Circuit
from .hooks.sites import edit, list_sites
from .linear.estimator import ProbeClassifier, ProbeRegressor
from .linear.geometry import CodeGeometry, code_geometry
from .linear.probing import linear_probe, probe_all
from .linear.results import Probe, ProbeTable
from .result import Result
from .storage.store import Store
from .tensor_product.comparison import SchemeComparison
from .tensor_product.fitting import ROLE_SCHEMES, compare_role_schemes, fit_tensor_product
from .tensor_product.representation import TensorProduct
from .untrained import untrained_copy

__all__ = [
    "ROLE_SCHEMES",
    "Activations",
    "AttentionPattern",
    "Circuit",
    "CodeGeometry",
    "Effect",
    "LogitLens",
    "Neurons",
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
    "Subspace",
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
    "code_geometry",
    "compare_role_schemes",
    "describe_neurons",
    "edit",
    "erase",
    "find_circuit",
    "find_subspace",
    "fit_eraser",
    "fit_tensor_product",
    "linear_probe",
    "list_sites",
    "logit_lens",
    "ov_table",
    "patch",
    "patch_path",
    "patch_sweep",
    "probe_all",
    "qk_table",
    "role_attention",
    "steer",
    "swap_subspace",
    "theme",
    "untrained_copy",
    "value_decomposition",
]
