"""Calls a plain pair of graphs without the wrappers that AOT autograd needs for the other kinds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from dlprof_jupyter.scheduler.executors import Run
from dlprof_jupyter.scheduler.unused_outputs import Tangents
from dlprof_jupyter.torch_compat.autograd import release_saved_tensors, without_base


class _Pair(NamedTuple):
    forward: Run
    backward: Run
    tangents: Tangents
    has_gradient: Sequence[bool]
    """For each of the user's outputs. Those of the forward graph that follow are for backward."""
    layouts: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]


def direct_call(
    forward: Run, backward: Run, module: fx.GraphModule, has_gradient: Sequence[bool]
) -> Callable[..., Any]:
    """`module` is the backward graph."""
    tangents = Tangents(module)
    traced = [node.meta["val"] for node in tangents.places]
    layouts = [(one.shape, one.stride(), one.dtype) for one in traced]
    pair = _Pair(forward, backward, tangents, has_gradient, layouts)
    return lambda *inputs: ScheduledGraph.apply(pair, *inputs)  # type: ignore[no-untyped-call]


class ScheduledGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pair: _Pair, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, count = pair.forward(list(inputs)), len(pair.has_gradient)
        ctx.pair, outputs = pair, tuple(results[:count])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*map(without_base, results[count:]))
        marked = zip(outputs, pair.has_gradient, strict=True)
        ctx.mark_non_differentiable(*(one for one, has in marked if not has))
        return outputs

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor | None) -> tuple[Tensor | None, ...]:
        pair: _Pair = ctx.pair
        inputs, absent = list(ctx.saved_tensors), set()
        release_saved_tensors(ctx)
        wanted = (one for one, has in zip(arrived, pair.has_gradient, strict=True) if has)
        for gradient, (shape, strides, dtype) in zip(wanted, pair.layouts, strict=True):
            if gradient is None or gradient.stride() != strides:
                traced = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
                absent |= {len(inputs)} if gradient is None else set()
                gradient = traced.zero_() if gradient is None else traced.copy_(gradient)
            inputs.append(gradient)
        if torch.is_grad_enabled():
            gradients = _Final.apply(pair.backward, *inputs)  # type: ignore[no-untyped-call]
        else:
            gradients = pair.backward(inputs)
        return None, *(pair.tangents.pruned(gradients, absent) if absent else gradients)


class _Final(torch.autograd.Function):
    """So that a second derivative raises an error, and is not quietly zero."""

    @staticmethod
    def forward(ctx: Any, backward: Run, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(backward(list(inputs)))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise RuntimeError('A model compiled with backend="dlprof" has no double backward.')
