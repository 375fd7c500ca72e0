"""Whole jobs: finds their models and batches, and proves the remedies on the job itself."""
