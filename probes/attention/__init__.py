"""Attention and values: where heads look, and what they write into the logits."""
