"""Remedies that `dl.optimize` tries on a copy of the user's step."""
