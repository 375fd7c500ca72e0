"""Who is told of a new profile. Joining them imports neither torch nor pandas."""

from collections.abc import Callable
from typing import Any

observers: list[Callable[[Any, bool], None]] = []
"""They get the `Profile`, and whether it was recorded rather than read from a file."""
