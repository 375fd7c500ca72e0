"""Whether an engine gave what the user's code did."""

import torch
from torch import Tensor

from dlprof_jupyter.optimization.engines.calls import Outcome, digest_of
from dlprof_jupyter.optimization.engines.program import Interface, Precision
from dlprof_jupyter.optimization.engines.sizes import Fit
from dlprof_jupyter.optimization.equivalence import EXACT, IN_16_BITS
from dlprof_jupyter.trials.sketches import gap_between, values_of

_VALUES = 1 << 14
# Lower precision is judged by its quality. This only catches an export that is plainly wrong.
_WHEN_LOSSY = 0.7


def disagreement(
    expected: Outcome, outputs: list[Tensor], fit: Fit, interface: Interface, precision: Precision
) -> str | None:
    """In words, as the end of a sentence."""
    shapes = [[one.shape for one in some] for some in (expected.tensors, outputs)]
    is_same_form = digest_of(expected.form) == interface.outcome and shapes[0] == shapes[1]
    if not is_same_form or tuple(expected.numbers) != fit.numbers:
        return "its export returns other types or shapes"
    exact = (IN_16_BITS if interface.narrow_type else EXACT).outputs
    for name, own, other in zip(interface.outputs, expected.tensors, outputs, strict=True):
        if not own.is_floating_point():
            if precision is Precision.FULL and not torch.equal(own, other):
                return f"its export gives other values for {name}"
            continue
        gap = gap_between(values_of(own, _VALUES), values_of(other, _VALUES)).relative
        if not gap <= (exact if precision is Precision.FULL else _WHEN_LOSSY):
            return f"its export's {name} differs by {gap:.2g}"
    return None
