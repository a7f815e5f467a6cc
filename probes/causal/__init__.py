"""Causal tests: patching, ablation, subspace edits and erasure."""
