"""Mistreats the package in a real kernel. Run each module with `python -m`.

An outcome in capitals is a fault, and makes the exit status 1.
"""
