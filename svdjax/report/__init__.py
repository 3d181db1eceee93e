"""Standalone HTML pages: a fit's or a repair's report, and the review. Needs the "plot" extra."""

from svdjax.report.page import Page, check_installed, render
from svdjax.report.review import render_review

__all__ = ["Page", "check_installed", "render", "render_review"]
