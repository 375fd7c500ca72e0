"""One way to run a step, which a search sets against others."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol


class Threads(NamedTuple):
    intra: int
    inter: int | None = None
    """The scheduler's pools. None lets it choose, and suits a step that does not use it."""

    @property
    def cores(self) -> int:
        """How many it can keep busy."""
        return self.intra * (self.inter or 1)


class Change(Protocol):
    def apply_to(self, objects: tuple[Any, ...]) -> AbstractContextManager[Any]:
        """Changes the copies of a step and of what was copied with it."""


@dataclass(frozen=True)
class Candidate:
    """With no argument, it is the step as the user has it."""

    remedies: tuple[Change, ...] = ()
    threads: Threads | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    torch_inter: int | None = None
    """The size of torch's own inter-op pool, which like the environment needs a new process."""
