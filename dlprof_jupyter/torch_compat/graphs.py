"""The graphs that Dynamo hands to a backend, and AOT autograd. Importing this imports Dynamo."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis as RestartAnalysis
from torch._functorch import config
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._subclasses import FakeTensor as FakeTensor
from torch.fx._lazy_graph_module import _LazyGraphModule

Compiler = Callable[[str, fx.GraphModule, int | None], Any]
"""Takes "forward" or "backward", that graph, and how many of the forward graph's outputs are the
user's (None if unknown). What it returns is called with one list of inputs."""


def real_forward(module: fx.GraphModule) -> Callable[..., Any]:
    # Until then, `forward` is a stand-in that goes through `Module.__call__` every time.
    _LazyGraphModule.force_recompile(module)
    return module.forward


def constant_of(module: fx.GraphModule, node: fx.Node) -> Any:
    """What a `get_attr` node stands for."""
    return fx.graph_module._get_attr(module, str(node.target))


def takes_subgraphs(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def with_backward(module: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Any:
    """Traces the backward pass too, and gives both graphs to `compiler`."""

    def compiled(direction: str, graph: fx.GraphModule, _: object) -> Any:
        # Torch reads its own setting again in backward, and takes only an empty list for "none".
        results = None
        if (context := TracingContext.try_get()) and context.fw_metadata:
            context.fw_metadata.bw_donated_idxs = []
            results = context.fw_metadata.num_forward
        run = compiler(direction, graph, results)
        run._boxed_call = True
        return run

    backend = aot_autograd(
        fw_compiler=partial(compiled, "forward"),
        bw_compiler=partial(compiled, "backward"),
        partition_fn=default_partition,
        keep_inference_input_mutations=True,
    )
    # Donated buffers would forbid `retain_graph=True`, and nothing here reuses them.
    with config.patch(donated_buffer=False):
        return backend(module, list(inputs))
