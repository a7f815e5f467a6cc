"""Reach into any torch model: name its sites, run it, and record them."""
