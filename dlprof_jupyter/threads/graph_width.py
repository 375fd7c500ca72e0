"""The average width of a model's graph of heavy operators, by the rule of Wang et al. (2021)."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.base.progress import announce
from dlprof_jupyter.machine.topology import read_topology
from dlprof_jupyter.threads.guideline import recommendations
from dlprof_jupyter.threads.report import TuningReport, tunings
from dlprof_jupyter.torch_compat.autograd import is_in_backward
from dlprof_jupyter.torch_compat.compiling import without_compiling
from dlprof_jupyter.torch_compat.operators import LightDispatchMode
from dlprof_jupyter.torch_compat.trees import tensors_in
from dlprof_jupyter.trials.copying import Snapshot, snapshot_of
from dlprof_jupyter.trials.worker import Worker

_CONVOLUTION = re.compile(r"(^|_)conv(olution|\dd|_transpose\dd|_tbc|$)")
_LOOKUP = re.compile(r"_?embedding(_bag.*|_byte|_4bit)?$")
_PRODUCT = re.compile(
    r"(add|badd|_int_)?b?mm$|(add)?mv$|(mkldnn_)?linear(_dynamic)?$|matmul$|einsum$"
    r"|_trilinear$|mkldnn_rnn_layer$|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?$"
)


def graph_width(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> float:
    """Heavy operators over the longest chain of them, in `model(*inputs, **keywords)`.

    A chain has width 1. Prints the pools and threads that follow for this machine.
    """
    if not callable(model):
        raise ArgumentError(f"model must be a module or a function, not a {type(model).__name__}.")
    announce("Running a copy of the model once, in a worker process.")
    with snapshot_of(model, inputs, keywords, cpu_only=False) as snapshot, Worker() as worker:
        width = worker.call(_width_of_copy, snapshot)
    advice = recommendations(width, read_topology())
    for one in advice:
        announce(f"{one.source + ':':<20}{one.pools} × {one.threads} (pools × threads)")
    # Advice by rule of thumb must not push a measured search off the panel.
    if not (tunings.latest and tunings.latest.trials):
        tunings.publish(TuningReport(width, advice))
    return width


def width_of(step: Callable[[], Any]) -> float:
    """Really runs `step`, in this process."""
    was_fused = torch.backends.mha.get_fastpath_enabled()
    # Either would hide a whole layer, or model, inside one call.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with without_compiling(), _Levels() as levels:
            step()
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
    rule = levels.by_lookups if levels.has_lookups else levels.by_products
    return rule.count / rule.depth if rule.depth else 1.0


def _width_of_copy(snapshot: Snapshot) -> float:
    model, inputs, keywords = snapshot.restore()
    return width_of(partial(model, *inputs, **keywords))


class _Rule:
    def __init__(self) -> None:
        self.count = self.depth = 0
        self._levels: dict[StorageWeakRef, int] = {}

    def add(self, heavy: int, read: list[StorageWeakRef], made: list[StorageWeakRef]) -> None:
        level = heavy + max((self._levels.get(memory, 0) for memory in read), default=0)
        self.count += heavy
        self.depth = max(self.depth, level)
        self._levels.update(dict.fromkeys(made, level))


class _Levels(LightDispatchMode):
    """Whether matrix products count depends on lookups that may come later, so both are kept."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.by_products, self.by_lookups = _Rule(), _Rule()
        self.has_lookups = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if is_in_backward():
            return result
        name = func.__name__.partition(".")[0]
        convolutions, lookups = bool(_CONVOLUTION.search(name)), bool(_LOOKUP.match(name))
        # Fused attention is two products, one after the other.
        products = 2 if "scaled_dot_product" in name else bool(_PRODUCT.match(name))
        self.has_lookups |= lookups
        read, made = _memory([args, kwargs]), _memory(result)
        self.by_products.add(convolutions + products, read, made)
        self.by_lookups.add(convolutions + lookups, read, made)
        return result


def _memory(values: Any) -> list[StorageWeakRef]:
    """Following memory rather than tensors carries a level through views and in-place writes."""
    return [
        StorageWeakRef(leaf.untyped_storage())
        for leaf in tensors_in(values)
        if leaf.layout == torch.strided
    ]
