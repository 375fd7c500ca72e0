"""In the worker: watches one step, to learn which layers run, on what, and which feed which."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from dlprof_jupyter.optimization.layers.convolution import Convolution
from dlprof_jupyter.optimization.layers.guards import is_plain_float, needs_gradient
from dlprof_jupyter.optimization.layers.linear import Linear
from dlprof_jupyter.optimization.layers.norms import ACTIVATIONS, FixedNorm, is_norm
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.threads.graph_width import width_of
from dlprof_jupyter.torch_compat.module_calls import is_bare
from dlprof_jupyter.torch_compat.trees import tree_leaves

_MARK = "dlprof_output"
_METADATA = ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "__len__")


class Use(NamedTuple):
    """One way in which a layer was called."""

    shape: tuple[int, ...]
    input_gradient: bool
    weight_gradient: bool

    @property
    def trains(self) -> bool:
        return self.input_gradient or self.weight_gradient


@dataclass
class Survey:
    """Modules go by their paths in the model."""

    entries: list[str] = field(default_factory=list)
    """The outermost modules that the step calls."""
    convolutions: dict[str, set[Use]] = field(default_factory=dict)
    linears: dict[str, set[Use]] = field(default_factory=dict)
    fixed_norms: set[str] = field(default_factory=set)
    """Those that only scaled and shifted each channel."""
    feeds: dict[str, str] = field(default_factory=dict)
    """From a layer to the one that alone reads its output, and reads nothing else."""
    records_graph: bool = False
    runs_backward: bool = False
    steps_optimizer: bool = False
    inputs_need_gradient: bool = False
    width: float = 1.0


def survey(subject: Subject) -> Survey:
    watcher = _Watcher(subject)
    with ExitStack() as hooks:
        for module in watcher.paths:
            if not isinstance(module, torch.jit.ScriptModule):
                before = module.register_forward_pre_hook(watcher.enter, with_kwargs=True)
                hooks.enter_context(before)
                hooks.enter_context(module.register_forward_hook(watcher.leave, always_call=True))
        hooks.enter_context(register_optimizer_step_pre_hook(watcher.optimizer_steps))
        with watcher:
            watcher.found.width = width_of(subject.step)
    return watcher.finished()


class _Output(NamedTuple):
    maker: nn.Module
    readers: list[object]


class _Watcher(TorchFunctionMode):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.found = Survey()
        self.paths = {module: path for path, module in subject.model.named_modules()}
        # Before our own hooks are on them.
        self._layers = set(filter(_is_layer, self.paths))
        self._open: list[nn.Module] = []
        self._layer: nn.Module | None = None
        self._outputs: dict[nn.Module, list[_Output]] = defaultdict(list)
        self._sources: dict[nn.Module, set[nn.Module | None]] = defaultdict(set)
        self._norm_modes: set[tuple[nn.Module, bool, bool]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        self.found.runs_backward |= name in ("backward", "grad")
        if self._layer is not None or name in _METADATA:
            return result
        if name != "__get__" or isinstance(result, Tensor):
            _mark_read((args, kwargs), name)
        return result

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        path = self.paths[module]
        if not self._open:
            if path not in self.found.entries:
                self.found.entries.append(path)
            self.found.inputs_need_gradient |= any(map(is_free_leaf, tree_leaves((args, kwargs))))
        self._open.append(module)
        is_called_plainly = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        if self._layer is not None or module not in self._layers:
            return
        self._layer = module
        source = _output_of(args[0]) if is_called_plainly else None
        self._sources[module].add(source.maker if source else None)
        _mark_read((args, kwargs), module)
        if is_norm(module):
            self._norm_modes.add((module, module.training, torch.is_grad_enabled()))
        for kind, uses in ((Convolution, self.found.convolutions), (Linear, self.found.linears)):
            if is_called_plainly and kind.suits(module) and _is_float32(args[0]):
                own = needs_gradient(*module.parameters())
                use = Use(tuple(args[0].shape), needs_gradient(args[0]), own)
                uses.setdefault(path, set()).add(use)

    def leave(self, module: nn.Module, _: Any, output: Any) -> None:
        self._open.pop()
        if module is self._layer:
            if isinstance(output, Tensor):
                made = vars(output)[_MARK] = _Output(module, [])
                self._outputs[module].append(made)
            self._layer = None
        if not self._open:
            _mark_read(output, "the step")
            tensors = (one for one in tree_leaves(output) if isinstance(one, Tensor))
            self.found.records_graph |= any(one.requires_grad for one in tensors)

    def optimizer_steps(self, *_: Any) -> None:
        self.found.steps_optimizer = True

    def finished(self) -> Survey:
        norms = {self.paths[norm] for norm, *_ in self._norm_modes}
        others = {self.paths[mode[0]] for mode in self._norm_modes if not _is_fixed(*mode)}
        self.found.fixed_norms = norms - others
        for module, outputs in self._outputs.items():
            readers = outputs[0].readers
            if len(readers) != 1 or any(one.readers != readers for one in outputs):
                continue
            (reader,) = readers
            if isinstance(reader, nn.Module) and self._sources[reader] == {module}:
                self.found.feeds[self.paths[module]] = self.paths[reader]
        return self.found


def is_free_leaf(value: Any) -> bool:
    """A tensor that collects a gradient and is no parameter."""
    return type(value) is Tensor and value.is_leaf and value.requires_grad


def _is_float32(value: Tensor) -> bool:
    return is_plain_float(value) and not torch.is_autocast_enabled("cpu")


def _is_layer(module: nn.Module) -> bool:
    is_simple = is_norm(module) or type(module) in ACTIVATIONS
    return is_bare(module) and (is_simple or Convolution.suits(module) or Linear.suits(module))


def _is_fixed(norm: nn.Module, training: bool, with_gradients: bool) -> bool:
    with ExitStack() as stack, torch.set_grad_enabled(with_gradients):
        stack.callback(norm.train, norm.training)
        return FixedNorm(norm.train(training)).affine() is not None


def _output_of(value: Any) -> _Output | None:
    return vars(value).get(_MARK) if isinstance(value, Tensor) else None


def _mark_read(values: Any, reader: object) -> None:
    for value in tree_leaves(values):
        if (output := _output_of(value)) is not None:
            output.readers.append(reader)
