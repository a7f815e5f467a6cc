"""Findings and figures as HTML."""

from workbench.pages.rendering import Page, render
from workbench.pages.single_file import standalone

__all__ = ["Page", "render", "standalone"]
