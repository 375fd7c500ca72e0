"""Finds the operator that made each MKL call, by order and size: MKL prints no time of day."""

import re
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from math import prod
from typing import Any

from dlprof_jupyter.analysis.events import Event
from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.analysis.library_costs import gemm_sizes
from dlprof_jupyter.formats.verbose_lines import Timed

_Sizes = tuple[int, int, int] | None

_LOOKAHEAD = 200
_PRODUCTS = {"mm": 0, "addmm": 1, "addmm_": 1, "_addmm_activation": 1}
_BATCHED = {"bmm": 0, "baddbmm": 1, "baddbmm_": 1}
_VECTOR = {"addmv": "gemv", "addmv_": "gemv", "dot": "dot", "vdot": "dot"}
_SOLVERS = ("linalg_", "_linalg_", "cholesky", "_cholesky", "geqrf", "ormqr", "triangular_solve")
# What the name of an operator must match to have called a routine. Any solver may call the rest.
_CALLERS = {
    "getrf": r"lu(_factor|$)|det|inv|solve_ex",
    "getrs": r"lu_solve|inv|solve_ex",
    "potrf": r"cholesky(_ex)?$",
    "potrs": "cholesky_solve",
    "potri": "cholesky_inverse",
    "trsm": "triangular|lu_solve",
    "gesdd": "svd",
    "geev": r"eig(vals)?$",
    **dict.fromkeys(("syevd", "heevd"), r"eig(vals)?h"),
    **dict.fromkeys(("geqrf", "orgqr", "ungqr", "ormqr", "unmqr"), "qr|householder"),
    **dict.fromkeys(("gels", "gelsd", "gelss", "gelsy"), "lstsq"),
}


@dataclass(slots=True)
class _PossibleCaller:
    """An operator that may call the library, and how much it could still account for."""

    op: Event
    family: str
    """gemm, gemv, dot, fft or solver."""
    sizes: Sequence[int] = ()
    """Sizes that each of its products must have."""
    room: float = 1
    """Calls; for attention multiply-adds, and for solvers nanoseconds."""
    work: float = 0
    """All of an attention operator's multiply-adds."""

    def accepts(self, line: Timed, sizes: _Sizes) -> bool:
        call = line.call
        if self.room <= 0 or self.family != _family(call):
            return False
        if self.family == "solver":
            if not re.search(_CALLERS.get(call.kind, ""), self.op.signature.name):
                return False
            # The slack covers the two decimals to which MKL rounds.
            return line.ms * 1e6 * 0.99 <= self.room
        if call.kind == "gemm_batch":
            return "bmm" in self.op.signature.name
        if sizes is None:
            return True
        if len(self.sizes) == 3:
            return sorted(sizes) == sorted(self.sizes)
        fits = not self.work or prod(sizes) <= self.room
        return fits and all(size in sizes for size in self.sizes)

    def take(self, line: Timed, sizes: _Sizes) -> None:
        if self.family == "solver":
            self.room -= line.ms * 1e6 * 0.99
        elif line.call.kind == "gemm_batch":
            self.room = 0
        elif "pack" not in line.call.kind:
            self.room -= prod(sizes) if self.work and sizes else 1

    @property
    def may_be_done(self) -> bool:
        """Causal attention skips up to half of its products."""
        return self.room <= self.work / 2


class OrderMatcher:
    """Hands out operators to the calls of one stretch of the log, keeping each thread's order."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._queues: dict[Hashable, deque[_PossibleCaller]] = {}
        candidates = [candidate for event in events if (candidate := _candidate(event))]
        # A solver that calls other solvers leaves the work to them, however long it takes itself.
        solvers = (one.op for one in candidates if one.family == "solver")
        callers = {caller for op in solvers for caller in _callers(op)}
        for candidate in candidates:
            if candidate.family != "solver" or candidate.op not in callers:
                self._queues.setdefault(candidate.op.thread, deque()).append(candidate)

    def tie(self, line: Timed) -> Event | None:
        sizes = gemm_sizes(line.call)
        choices = [
            (queue, index)
            for queue in self._queues.values()
            if (index := _first_fit(queue, line, sizes)) is not None
        ]
        if not choices:
            return None
        queue, index = min(choices, key=lambda choice: choice[0][choice[1]].op.end)
        for _ in range(index):
            queue.popleft()
        candidate = queue[0]
        candidate.take(line, sizes)
        return candidate.op


def _callers(event: Event) -> Iterator[Event]:
    while event.parent is not None:
        yield (event := event.parent)


def _first_fit(queue: deque[_PossibleCaller], line: Timed, sizes: _Sizes) -> int | None:
    for index, candidate in enumerate(islice(queue, _LOOKAHEAD)):
        if candidate.accepts(line, sizes):
            following = queue[index + 1] if index + 1 < len(queue) else None
            exact_next = following and len(following.sizes) == 3 and following.accepts(line, sizes)
            return index + 1 if exact_next and candidate.may_be_done else index
    return None


def _family(call: LibraryCall) -> str:
    known = (name for name in ("gemm", "gemv", "dot", "fft") if call.kind.startswith(name))
    return next(known, "solver")


def _candidate(event: Event) -> _PossibleCaller | None:
    signature = event.signature
    if not signature.shapes:
        return None
    try:
        return _mkl_candidate(event, signature.name.removeprefix("aten::"), signature.shapes)
    except (IndexError, TypeError):
        return None


def _mkl_candidate(event: Event, name: str, shapes: Sequence[Any]) -> _PossibleCaller | None:
    if name in _PRODUCTS or name in _BATCHED:
        first = _PRODUCTS[name] if name in _PRODUCTS else _BATCHED[name]
        left, right = shapes[first], shapes[first + 1]
        if not event.owns_cost:
            return None
        return _PossibleCaller(event, "gemm", (left[-2], left[-1], right[-1]), room=prod(left[:-2]))
    if name in _VECTOR:
        return _PossibleCaller(event, _VECTOR[name])
    if name.startswith("_scaled_dot_product_flash_attention_for_cpu") and event.signature.cost:
        work = event.signature.cost.flops / 2
        return _PossibleCaller(event, "gemm", (shapes[0][-1],), room=work, work=work)
    if "slow_conv" in name or name == "convolution_backward":
        return _convolution_candidate(event, name, shapes)
    if name == "mkl::_mkl_linear":
        return _PossibleCaller(event, "gemm")
    if name.startswith("_fft_"):
        return _PossibleCaller(event, "fft")
    if name.startswith(_SOLVERS) and "norm" not in name and "check" not in name:
        # It can account for calls that last as long as it spent outside other operators.
        return _PossibleCaller(event, "solver", room=event.own)
    return None


def _convolution_candidate(
    event: Event, name: str, shapes: Sequence[Any]
) -> _PossibleCaller | None:
    """Without oneDNN, a convolution is one product per sample and pass."""
    backward = "backward" in name
    source, weight = shapes[1:3] if backward else shapes[:2]
    if name == "convolution_backward":
        # Backends other than the plain 2-D one make no event of their own for this pass.
        return _PossibleCaller(event, "gemm", (prod(weight[1:]),), room=2 * source[0])
    if name == "slow_conv3d":
        return None
    passes = 2 if backward else 1
    return _PossibleCaller(event, "gemm", (weight[0], prod(weight[1:])), room=passes * source[0])
