"""What the user asks of a search."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.base.progress import checked_budget
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.remedy import Remedy
from dlprof_jupyter.trials.quality import check_quality


@dataclass(frozen=True)
class Request:
    budget: float
    remedies: tuple[Remedy, ...]
    allowed: frozenset[str]
    quality: Callable[..., Any] | None
    max_loss: float | None


def checked_request(
    budget: Any, allow: Any, only: Any, skip: Any, quality: Any, max_loss: Any
) -> Request:
    with_effects = {one.consent or one.name: None for one in REMEDIES.values() if one.side_effect}
    allowed = _names("allow", allow, list(with_effects))
    chosen = set(REMEDIES) if only is None else _remedies("only", only)
    chosen -= _remedies("skip", skip)
    if not chosen:
        raise ArgumentError("only and skip leave no remedy to try.")
    check_quality(quality, max_loss)
    remedies = tuple(remedy for name, remedy in REMEDIES.items() if name in chosen)
    return Request(checked_budget(budget), remedies, frozenset(allowed), quality, max_loss)


def _remedies(option: str, given: Any) -> set[str]:
    names = _names(option, given, list(REMEDIES))
    return {name for name, remedy in REMEDIES.items() if {name, remedy.family} & names}


def _names(option: str, given: Any, known: list[str]) -> set[str]:
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if wrong := [name for name in names if name not in known]:
        raise ArgumentError(f"{option} may name {', '.join(map(repr, known))}, not {wrong[0]!r}.")
    return set(names)
