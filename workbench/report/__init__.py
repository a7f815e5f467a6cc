"""Findings as an HTML bundle that opens offline: `python -m workbench.report`."""
