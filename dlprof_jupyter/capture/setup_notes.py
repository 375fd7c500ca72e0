"""Notes how models, optimizers and loaders are set up, once each, and keeps none of them alive."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from msgspec.structs import replace
from torch import nn
from torch.utils.data import default_collate, default_convert

from dlprof_jupyter.analysis.events import ModuleNode
from dlprof_jupyter.capture.expressions import Expressions
from dlprof_jupyter.capture.module_paths import variable_holding
from dlprof_jupyter.machine.meters import children_cpu_ms
from dlprof_jupyter.profiles.facts import Layer, Loader, Mode, Optimizer, Setup

_MOST_LAYERS, _MOST_OF_A_KIND, _MOST_SEARCHES = 20_000, 32, 200
_TORCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class _Parameter(NamedTuple):
    path: str
    elements: int
    trainable: bool


class _SeenOptimizer(NamedTuple):
    type: str
    package: str
    variable: str | None
    tensors: set[int]


class SetupNotes:
    """Its methods run inside the user's calls. An object too odd to describe is passed over."""

    def __init__(self) -> None:
        self.modes: dict[tuple[ModuleNode, bool, bool], None] = {}
        """Outermost modules, with whether they were training and whether autograd was on."""
        self.optimizers: dict[int, _SeenOptimizer | None] = {}
        self._called: dict[str, tuple[bool, str | None]] = {}
        self._parameters: dict[int, _Parameter] = {}
        self._loader_names: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()
        self._starts: Counter[Loader] = Counter()
        self._expressions = Expressions()
        self._children_cpu_ms: float | None = None

    def module_called(self, node: ModuleNode, module: nn.Module) -> None:
        if node.parent is None:
            self._expressions.watch(node.path, module)
        if node.path in self._called or len(self._called) >= _MOST_LAYERS:
            return
        with suppress(Exception):
            self._called[node.path] = torch.is_grad_enabled(), _role_of(module)
            if node.parent is None:
                for name, tensor in nn.Module.named_parameters(module):
                    # Asking a lazy parameter for its size raises.
                    size = 1 if nn.parameter.is_lazy(tensor) else tensor.numel()
                    found = _Parameter(f"{node.path}.{name}", size, tensor.requires_grad)
                    self._parameters.setdefault(id(tensor), found)

    def optimizer_steps(self, optimizer: Any) -> None:
        identity = id(optimizer)
        if identity in self.optimizers or len(self.optimizers) >= _MOST_OF_A_KIND:
            return
        self.optimizers[identity] = None
        with suppress(Exception):
            tensors = {id(one) for group in optimizer.param_groups for one in group["params"]}
            kind = type(optimizer)
            package = kind.__module__.partition(".")[0]
            variable = variable_holding(optimizer)
            self._expressions.watch(identity, optimizer)
            self.optimizers[identity] = _SeenOptimizer(kind.__name__, package, variable, tensors)

    def loader_starts(self, loader: Any) -> None:
        with suppress(Exception):
            streams = isinstance(loader.dataset, torch.utils.data.IterableDataset)
            key = Loader(
                dataset="IterableDataset" if streams else type(loader.dataset).__name__,
                workers=int(loader.num_workers),
                persistent=bool(loader.persistent_workers),
                batches=loader.batch_sampler is not None,
                own_collate=loader.collate_fn not in (default_collate, default_convert),
            )
            if loader not in self._loader_names:
                is_few = self._starts.total() < _MOST_SEARCHES
                self._loader_names[loader] = variable_holding(loader) if is_few else None
            key = replace(key, variable=self._loader_names[loader])
            self._starts[key] += 1
            self._expressions.watch(key, loader)
            if key.workers and self._children_cpu_ms is None:
                self._children_cpu_ms = children_cpu_ms()

    def worker_cpu_ms(self) -> float | None:
        before = self._children_cpu_ms
        return None if before is None else max(0.0, children_cpu_ms() - before)

    def summary(self, splits: dict[str, Any]) -> Setup:
        seen = {key: one for key, one in self.optimizers.items() if one is not None}
        optimized = {tensor for one in seen.values() for tensor in one.tensors}
        found = self._expressions.found()
        return Setup(
            layers=list(self._layers(optimized)),
            models={path: found[path][0] for path in self._called if path in found},
            modes=[Mode(node.path, bool(training), grad) for node, training, grad in self.modes],
            optimizers=[
                Optimizer(
                    type=one.type,
                    package=one.package,
                    variable=one.variable,
                    expression=found.get(key, (None,))[0],
                    strays=len(one.tensors - self._parameters.keys()),
                )
                for key, one in seen.items()
            ],
            loaders=[
                replace(one, starts=starts, expressions=found.get(one, ()))
                for one, starts in self._starts.items()
            ],
            onednn_enabled=bool(torch.backends.mkldnn.enabled),
            **splits,
        )

    def _layers(self, optimized: set[int]) -> Iterator[Layer]:
        held: dict[str, Counter[str]] = {path: Counter() for path in self._called}
        for identity, (path, elements, trainable) in self._parameters.items():
            path = path.rpartition(".")[0]
            while path and path not in held:
                path = path.rpartition(".")[0]
            if path:
                held[path]["trainable" if trainable else "frozen"] += elements
                if trainable and identity in optimized:
                    held[path]["optimized"] += elements
        for path, (with_grad, role) in self._called.items():
            yield Layer(path=path, with_grad=with_grad, role=role, **held[path])


def _role_of(module: nn.Module) -> str | None:
    kind = type(module)
    if issubclass(kind, nn.Embedding | nn.EmbeddingBag):
        return "sparse_embedding" if module.sparse else "dense_embedding"
    if issubclass(kind, _TORCH_NORMS):
        return "eval_norm" if not module.training and module.running_mean is not None else None
    buffers = {name for name, _ in nn.Module.named_buffers(module, recurse=False)}
    named_so = "frozen" in kind.__name__.lower() and "norm" in kind.__name__.lower()
    return (
        "frozen_norm" if named_so or buffers >= {"running_mean", "running_var", "weight"} else None
    )
