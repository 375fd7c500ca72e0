"""Results that belong to no profile, kept for the panel."""

from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")

revisions: dict[str, int] = {}
"""For each kind that has been published, a number that rises whenever it is again."""
observers: list[Callable[[str], None]] = []
"""Called with the kind, on the thread that published it."""
next_revision = count(1).__next__
"""Profiles take theirs from here too, as the panel tells views apart by it."""


class Reports(Generic[T]):
    """The recent results of one kind, oldest first. Each stands beside the type that it holds."""

    def __init__(self, kind: str, keep: int = 1) -> None:
        self.kind = kind
        self.recent: deque[T] = deque(maxlen=keep)

    @property
    def latest(self) -> T | None:
        return self.recent[-1] if self.recent else None

    def publish(self, report: T, in_place_of: T | None = None) -> None:
        self.recent = deque((r for r in self.recent if r is not in_place_of), self.recent.maxlen)
        self.recent.append(report)
        revisions[self.kind] = next_revision()
        for observer in list(observers):
            observer(self.kind)
