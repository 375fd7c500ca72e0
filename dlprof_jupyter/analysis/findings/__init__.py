"""Advice drawn from a profile: what to change, why, and what it would save."""
