"""A measured difference between two results. Views show it, so this imports no torch."""

from typing import NamedTuple


class Gap(NamedTuple):
    """How far a candidate's outputs are from the original's."""

    absolute: float = 0.0
    """The largest in any value that was compared."""
    relative: float = 0.0
    """The largest in the Euclidean norm of any output."""
