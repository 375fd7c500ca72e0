"""Recording code while it runs."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dlprof_jupyter.profiles.profile import Profile

observers: "list[Callable[[Profile], None]]" = []
"""Each is given every finished recording. It lives here so that joining imports no torch."""
