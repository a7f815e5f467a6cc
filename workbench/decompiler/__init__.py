"""Trained weights in, a short program out: rewrite, prune, name, print and verify."""
