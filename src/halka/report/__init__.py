"""Measuring exported files, and showing what was measured."""

from halka.report.schema import Report

__all__ = ["Report"]
