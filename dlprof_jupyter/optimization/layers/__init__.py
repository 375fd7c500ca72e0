"""Faster ways to run convolutions and linear layers, which several remedies share."""
