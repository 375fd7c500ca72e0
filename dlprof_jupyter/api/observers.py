"""Who is told of a finished recording. Joining them imports neither torch nor pandas."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dlprof_jupyter.api.profile import Profile

observers: "list[Callable[[Profile], None]]" = []
