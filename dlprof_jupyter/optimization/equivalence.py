"""Whether two copies of a step compute the same: outputs, gradients, and updates to the model."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlprof_jupyter.optimization.changes import Call, Changes, Depth, Handler
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.torch_compat.trees import leaves_by_path
from dlprof_jupyter.trials.gap import Gap
from dlprof_jupyter.trials.sketches import (
    Sketch,
    gap_between,
    is_numeric,
    minus,
    root_mean_square,
    sketch_of,
)

STEPS = 3
"""The first makes the optimizer's state, the second uses it, and the third shows what that did."""

_SAMPLE, _OUTPUT_SAMPLE = 1 << 13, 1 << 17
_NOISE_FACTOR = 5
# Beyond this, an allowance for noise would let any result pass.
_MOST_FOR_AN_OUTPUT = 0.5
# A tensor much smaller than the others of its kind is judged against this share of their size.
_FLOOR, _NEGLIGIBLE = 0.01, 1e-3
_KINDS = ("output", "gradient", "update", "change")


class Tolerance(NamedTuple):
    """Relative errors in the Euclidean norm, for each tensor."""

    outputs: float
    gradients: float
    rounding: float
    """The weights are moved by this much to see how far the step differs from itself."""
    is_lossy: bool
    """Low precision turns a gradient of zero into noise, and Adam makes full steps of that."""

    def __str__(self) -> str:
        return (
            f"{self.outputs:.1%} for each output and {self.gradients:.0%} for each gradient"
            f"{'' if self.is_lossy else ' and update'}, or {_NOISE_FACTOR} times what a change of "
            f"{self.rounding:.0e} in the weights does to it"
        )


EXACT = Tolerance(1e-3, 1e-2, 1e-6, is_lossy=False)
IN_16_BITS = Tolerance(5e-2, 0.1, 2e-3, is_lossy=False)
"""The rounding of a model whose own weights have 16 bits."""
LOW_PRECISION = Tolerance(5e-2, 0.15, 2e-3, is_lossy=True)


Record = dict[tuple[str, str], Sketch]
"""By kind (output, gradient, update of a parameter, or change of a buffer) and name."""


class _NotesOutputs(Handler):
    """A hook would turn remedies off, or be compiled with the model."""

    depth = Depth.OBSERVER

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        return self.options["comparison"](proceed(*args, **kwargs))


def record_steps(subject: Subject) -> list[Record]:
    return [record_step(subject) for _ in range(STEPS)]


def record_step(subject: Subject) -> Record:
    record: Record = {}
    model, optimizer = subject.model, subject.optimizer
    names: dict[Tensor, str] = {one: name for name, one in model.named_parameters()}
    trained = subject.optimized() or list(names)
    names |= {one: f"parameter {n}" for n, one in enumerate(trained) if one not in names}

    def state() -> dict[str, Sketch]:
        tensors = [*((name, one) for one, name in names.items()), *model.named_buffers()]
        return {name: sketch_of(one, _SAMPLE) for name, one in tensors}

    def note_gradients(*_: Any) -> None:
        for one in trained:
            if one.grad is not None:
                record["gradient", names[one]] = sketch_of(one.grad, _SAMPLE)

    def note_outputs(source: str, outputs: Any) -> Any:
        for path, leaf in leaves_by_path(outputs):
            if isinstance(leaf, Tensor | float | int | np.ndarray) and is_numeric(leaf):
                sketch = sketch_of(torch.as_tensor(leaf), _OUTPUT_SAMPLE)
                record.setdefault(("output", source + path), sketch)
        return outputs

    before = state()
    with Changes() as watching:
        watching.handle(model, _NotesOutputs, "comparison", partial(note_outputs, "the model"))
        if optimizer is not None:
            watching.enter_context(optimizer.register_step_pre_hook(note_gradients))
        note_outputs("the step", subject.step())
    if not any(kind == "gradient" for kind, _ in record):
        note_gradients()
    parameters = set(names.values())
    for name, after in state().items():
        if name in before and before[name].shape == after.shape:
            change = minus(after.values, before[name].values)
            # A running mean may be all rounding, so buffers are judged beside other buffers.
            kind = "update" if name in parameters else "change"
            record[kind, name] = Sketch(after.shape, change, root_mean_square(change))
    return record


def nudge(subject: Subject, by: float, seed: int) -> None:
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for one in subject.model.parameters():
            if one.is_floating_point():
                one.mul_(torch.empty(one.shape).uniform_(1 - 2 * by, 1 + 2 * by, generator=random))


def difference(
    reference: list[Record],
    candidate: list[Record],
    tolerance: Tolerance,
    nudged: list[Record] | None = None,
) -> str | None:
    """The first step's worst departure beyond the tolerance, in words.

    `nudged` shows how far the steps differ from themselves.
    """
    for step, pair in enumerate(zip(reference, candidate, strict=True)):
        noise = dict(_errors(pair[0], nudged[step], tolerance)) if nudged else {}
        if words := _departure(*pair, tolerance, noise, is_first=not step):
            return f"in step {step + 1}, {words}"
    return None


def difference_beyond_noise(
    reference: list[Record],
    candidate: list[Record],
    tolerance: Tolerance,
    nudged_runs: Iterable[list[Record]],
) -> str | None:
    """One nudge may by chance hardly move a single number such as the loss, so there are several.

    Each is asked for only if it is needed.
    """
    words = difference(reference, candidate, tolerance)
    runs = iter(nudged_runs)
    while words and (nudged := next(runs, None)):
        words = difference(reference, candidate, tolerance, nudged)
    return words


def output_gap(reference: list[Record], candidate: list[Record]) -> Gap:
    gaps = [
        gap_between(one.values, theirs[key].values)
        for ours, theirs in zip(reference, candidate, strict=True)
        for key, one in ours.items()
        if key[0] == "output" and key in theirs and theirs[key].shape == one.shape
    ]
    return Gap(*map(float, np.max([Gap(), *gaps], axis=0)))


def _departure(
    reference: Record,
    candidate: Record,
    tolerance: Tolerance,
    noise: dict[tuple[str, str], float],
    is_first: bool,
) -> str | None:
    for key, sketch in reference.items():
        if key not in candidate or candidate[key].shape != sketch.shape:
            return f"the {key[0]} of {key[1]} is missing or has another shape"
    # By a later step, rounding has spread through the model, and may surface in any tensor.
    spread = {} if is_first else _medians(noise)
    negligible = _NEGLIGIBLE * _medians(_sizes(reference))["gradient"]
    worst, words = 1.0, None
    for (kind, name), error in _errors(reference, candidate, tolerance):
        gradient = reference.get(("gradient", name)) if kind == "update" else None
        # Adam makes full steps of a gradient that is all rounding.
        if gradient and (tolerance.is_lossy or 0 < gradient.size < negligible):
            continue
        allowed = tolerance.outputs if kind == "output" else tolerance.gradients
        own_noise = max(noise.get((kind, name), 0), spread.get(kind, 0))
        allowed = max(allowed, _NOISE_FACTOR * own_noise)
        is_unsteady = allowed > _MOST_FOR_AN_OUTPUT and error > tolerance.outputs
        if is_first and kind == "output" and is_unsteady:
            return f"the output of {name} is too unsteady to be compared; if random, seed the step"
        if not error / allowed <= worst:
            worst = error / allowed if math.isfinite(error) else math.inf
            words = f"the {kind} of {name} differs by {error:.2g}, where {allowed:.2g} is allowed"
    return words


def _sizes(record: Record) -> dict[tuple[str, str], float]:
    return {key: one.size for key, one in record.items() if one.size}


def _medians(figures: dict[tuple[str, str], float]) -> dict[str, float]:
    by_kind = {kind: [one for key, one in figures.items() if key[0] == kind] for kind in _KINDS}
    return {kind: float(np.median(found or 0)) for kind, found in by_kind.items()}


def is_finite(record: Record) -> bool:
    return not any(
        np.isnan(sketch.values).any() for (kind, _), sketch in record.items() if kind != "change"
    )


def _errors(
    reference: Record, other: Record, tolerance: Tolerance
) -> Iterator[tuple[tuple[str, str], float]]:
    floors = {kind: _FLOOR * size for kind, size in _medians(_sizes(reference)).items()}
    floors["output"] = 0
    for key, one in reference.items():
        if (two := other.get(key)) is not None and one.values.shape == two.values.shape:
            gaps = minus(one.values, two.values)
            gap = math.sqrt(np.square(gaps).mean()) if gaps.size else 0.0
            sampled = max(root_mean_square(one.values), one.size, floors[key[0]], 1e-300)
            if tolerance.is_lossy and one.size < floors[key[0]]:
                # It only has to stay smaller than is usual for its kind.
                sampled = floors[key[0]] / _FLOOR / tolerance.gradients
            yield key, max(gap, abs(one.size - two.size)) / sampled
