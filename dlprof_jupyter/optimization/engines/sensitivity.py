"""In a worker: estimates how much quantising each layer would move a module's outputs.

The outputs are projected on a random direction. One backward pass then tells, to first order, what
each layer's rounding error does to them, where trying the layers one by one would take a pass each.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from dlprof_jupyter.optimization.changes import remedies_off
from dlprof_jupyter.optimization.engines.calls import Parts
from dlprof_jupyter.optimization.layers.linear import Linear
from dlprof_jupyter.torch_compat.trees import tensors_in

_FEW_ROWS, _FEW_EXAMPLES = 2, 3


def harm_by_layer(
    module: nn.Module, examples: Sequence[Parts], rounds_inputs: bool
) -> dict[str, tuple[float, float]]:
    """By path: its share of the squared error, and of the work."""
    harm, work = Counter[str](), Counter[str]()
    for call in examples[:: -(-len(examples) // _FEW_EXAMPLES)]:
        with remedies_off(), torch.enable_grad(), torch.random.fork_rng(), ExitStack() as hooks:
            torch.manual_seed(0)
            probes: list[tuple[str, Tensor, Tensor]] = []
            is_busy: list[bool] = []
            for path, layer in module.named_modules():
                if Linear.suits(layer) or isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
                    probe = partial(_probe, path, rounds_inputs, probes, is_busy, work)
                    hooks.enter_context(layer.register_forward_hook(probe))
            args, kwargs = _with_few_rows(call).made_again()
            outputs = [one for one in tensors_in(module(*args, **kwargs)) if one.requires_grad]
            if not outputs:
                continue
            total: Any = sum((one * torch.randn_like(one)).sum() / one.norm() for one in outputs)
            slopes = torch.autograd.grad(total, [one[2] for one in probes], allow_unused=True)
        for (path, error, _), slope in zip(probes, slopes, strict=True):
            harm[path] += 0 if slope is None else float((slope * error).float().square().sum())  # type: ignore[assignment]
    return {
        path: (one / (harm.total() or 1), work[path] / work.total()) for path, one in harm.items()
    }


def _probe(
    path: str,
    rounds_inputs: bool,
    probes: list[tuple[str, Tensor, Tensor]],
    is_busy: list[bool],
    work: Counter[str],
    layer: Any,
    args: Any,
    output: Tensor,
) -> Tensor | None:
    if is_busy or len(args) != 1:
        return None
    is_busy.append(True)
    with torch.no_grad():
        inputs = _rounded(args[0], args[0].abs().max()) if rounds_inputs else args[0]
        largest = layer.weight.abs().amax(tuple(range(1, layer.weight.ndim)), keepdim=True)
        weights = dict(layer.named_parameters(recurse=False))
        weights |= {"weight": _rounded(layer.weight, largest)} if "weight" in weights else {}
        error = functional_call(layer, weights, (inputs,)) - output
    is_busy.clear()
    work[path] += output.numel() * layer.weight.numel() // len(layer.weight)
    probes.append((path, error, shift := torch.zeros_like(output, requires_grad=True)))
    return output + shift


def _rounded(values: Tensor, largest: Tensor) -> Tensor:
    step = largest.clamp_min(1e-12) / 127
    return (values / step).round() * step


def _with_few_rows(call: Parts) -> Parts:
    batch = call.tensors[0].shape[:1]
    if not batch or any(one.shape[:1] != batch for one in call.tensors):
        return call
    return call.with_tensors([one[:_FEW_ROWS] for one in call.tensors])
