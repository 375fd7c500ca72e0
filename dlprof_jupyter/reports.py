"""The newest result of each kind that belongs to no one profile, such as a thread search."""

from collections.abc import Callable
from typing import Any

latest: dict[str, Any] = {}
observers: list[Callable[[str], None]] = []
"""Called with the kind, on the thread that published it."""


def publish(kind: str, report: Any) -> None:
    latest[kind] = report
    for observer in list(observers):
        observer(kind)
