"""In the worker: watches one step, to learn which layers run, on what, and which feed which."""

import gc
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dlprof_jupyter.optimization.convolutions import ACTIVATIONS, Convolution, affine_of, is_norm
from dlprof_jupyter.optimization.linears import Linear
from dlprof_jupyter.optimization.subject import Subject, is_plain_float, needs_gradient
from dlprof_jupyter.threads.graph_width import width_of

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
    """Those that were seen to only scale and shift each channel."""
    feeds: dict[str, str] = field(default_factory=dict)
    """From a layer to the one that alone reads its output, and reads nothing else."""
    records_graph: bool = False
    runs_backward: bool = False
    trained: set[str] = field(default_factory=set)
    """The parameters that some optimizer updates."""
    sparse_gradients: bool = False
    inputs_need_gradient: bool = False
    width: float = 1.0


def survey(subject: Subject) -> Survey:
    watcher = _Watcher(subject)
    with ExitStack() as hooks:
        for path, module in subject.model.named_modules():
            watcher.paths[module] = path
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
        self.paths: dict[nn.Module, str] = {}
        self._names = {one: name for name, one in subject.model.named_parameters()}
        self._open: list[nn.Module] = []
        self._layer: nn.Module | None = None
        self._outputs: dict[nn.Module, list[_Output]] = defaultdict(list)
        self._sources: dict[nn.Module, set[nn.Module | None]] = defaultdict(set)
        self._norm_input: Tensor | None = None
        self._other_norms: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        self.found.runs_backward |= name in ("backward", "grad")
        if self._layer is not None or name in _METADATA:
            return result
        if name == "pad" and result.shape == args[0].shape and not any(args[1]):
            result._dlprof_output = _output_of(args[0])
        elif name != "__get__" or isinstance(result, Tensor):
            _mark_read((args, kwargs), name)
        return result

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        path = self.paths[module]
        if not self._open:
            self.found.entries += [path] * (path not in self.found.entries)
            self.found.inputs_need_gradient |= any(map(is_free_leaf, tree_leaves((args, kwargs))))
        self._open.append(module)
        is_called_plainly = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        if self._layer is not None or not _is_layer(module):
            return
        self._layer = module
        source = _output_of(args[0]) if is_called_plainly else None
        self._sources[module].add(source.maker if source else None)
        _mark_read((args, kwargs), module)
        self._norm_input = args[0].detach().clone() if source and is_norm(module) else None
        for kind, uses in ((Convolution, self.found.convolutions), (Linear, self.found.linears)):
            if is_called_plainly and kind.suits(module) and is_plain_float(args[0]):
                own = needs_gradient(*module.parameters())
                use = Use(tuple(args[0].shape), needs_gradient(args[0]), own)
                uses.setdefault(path, set()).add(use)

    def leave(self, module: nn.Module, _: Any, output: Any) -> None:
        self._open.pop()
        if module is self._layer:
            if is_norm(module):
                is_fixed = self._norm_input is not None and _is_fixed(
                    module, self._norm_input, output
                )
                (self.found.fixed_norms if is_fixed else self._other_norms).add(self.paths[module])
            if isinstance(output, Tensor):
                made = output._dlprof_output = _Output(module, [])  # type: ignore[attr-defined]
                self._outputs[module].append(made)
            self._layer = None
        if not self._open:
            _mark_read(output, "the step")
            tensors = (one for one in tree_leaves(output) if isinstance(one, Tensor))
            self.found.records_graph |= any(one.requires_grad for one in tensors)

    def optimizer_steps(self, optimizer: Any, *_: Any) -> None:
        for group in optimizer.param_groups:
            self.found.trained |= {self._names[p] for p in group["params"] if p in self._names}
            gradients = (one.grad for one in group["params"] if one.grad is not None)
            self.found.sparse_gradients |= any(one.is_sparse for one in gradients)

    def finished(self) -> Survey:
        if self.found.trained:
            # Another optimizer may step only now and then, as a GAN's generator does.
            for one in gc.get_objects():
                if issubclass(type(one), torch.optim.Optimizer) and hasattr(one, "param_groups"):
                    self.optimizer_steps(one)
        self.found.fixed_norms -= self._other_norms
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


def _is_layer(module: nn.Module) -> bool:
    # A hook of the user's would see other values once its layer is merged with the next.
    has_hooks = len(module._forward_hooks) > 1 or len(module._forward_pre_hooks) > 1
    if has_hooks or module._backward_hooks:
        return False
    is_simple = (is_norm(module) or type(module) in ACTIVATIONS) and "forward" not in vars(module)
    return is_simple or Convolution.suits(module) or Linear.suits(module)


def _is_fixed(norm: nn.Module, images: Tensor, output: Any) -> bool:
    if images.dim() != 4 or not isinstance(output, Tensor) or output.shape != images.shape:
        return False
    if (affine := affine_of(norm)) is None:
        return False
    scale, shift = (one.detach()[:, None, None] for one in affine)
    return bool((images * scale + shift - output.detach()).norm() <= 1e-4 * output.detach().norm())


def _output_of(value: Any) -> _Output | None:
    return vars(value).get("_dlprof_output") if isinstance(value, Tensor) else None


def _mark_read(values: Any, reader: object) -> None:
    for value in tree_leaves(values):
        if (output := _output_of(value)) is not None:
            output.readers.append(reader)
