"""Showing what was measured: in a terminal, and as a page."""

from halka.report.report import Report

__all__ = ["Report"]
