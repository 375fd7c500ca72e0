"""Breakdowns, costs and comparisons, computed from plain data."""
