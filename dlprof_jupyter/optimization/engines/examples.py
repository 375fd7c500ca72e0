"""In a worker: the calls that modules get, and variations of them at other sizes."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dlprof_jupyter.optimization.changes import Call, Changes, Depth, Handler, remedies_off
from dlprof_jupyter.optimization.engines.calls import (
    Form,
    NotExportable,
    Parts,
    input_names,
    keyword_order,
)
from dlprof_jupyter.optimization.engines.sizes import SizeRules
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.torch_compat.trees import tensors_in

_MOST_EXAMPLES, _FEW_ROWS = 64, 3
_of_steps = WeakIdKeyDictionary()


@dataclass
class Calls:
    """Of one module, in one form."""

    path: str
    examples: list[Parts] = field(default_factory=list)
    seconds: float = 0
    obstacle: str | None = None
    run_again: Callable[[], object] = lambda: None
    """Makes the first of them again, even if it is of no use as an example."""

    def label(self, module: nn.Module) -> str:
        return label_of(self.path, module, self.examples[0].form if self.examples else ((), ()))


def label_of(path: str, module: nn.Module, form: Form) -> str:
    """Such as `encoder(input_ids, attention_mask)`."""
    names = dict.fromkeys(name.partition(".")[0] for name in input_names(module, form))
    return f"{path}({', '.join(sorted(names))})"


def outermost_calls(modules: Mapping[str, nn.Module], run: Callable[[], object]) -> list[Calls]:
    """Those of these modules that none of them makes, the longest in total first."""
    watch = _Watch()
    with Changes() as watching, remedies_off():
        for path, module in modules.items():
            watching.handle(module, _Observed, "examples", (watch, path))
        run()
    return sorted(watch.found.values(), key=lambda one: -one.seconds)


def calls_of_step(subject: Subject, entries: Sequence[str]) -> list[Calls]:
    """Their times are the step's. Their examples come from all over a job, if it stands for one."""
    if subject.model not in _of_steps:
        modules = {path: subject.module(path) for path in entries}
        _of_steps[subject.model] = found = outermost_calls(modules, subject.step)
        wider = outermost_calls(modules, subject.run_widely)
        examples = {(one.path, one.examples[0].form): one.examples for one in wider if one.examples}
        for calls in (one for one in found if one.examples):
            calls.examples = examples.get((calls.path, calls.examples[0].form), calls.examples)
    return _of_steps[subject.model]  # type: ignore[no-any-return]


class _Watch:
    def __init__(self) -> None:
        self.found: dict[tuple[str, Any], Calls] = {}
        self.is_inside = False


class _Observed(Handler):
    depth = Depth.OBSERVER

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        watch, path = self.options["examples"]
        if watch.is_inside:
            return proceed(*args, **kwargs)
        calls = self._noted(watch, path, args, kwargs)
        watch.is_inside, started = True, time.perf_counter()
        try:
            result = proceed(*args, **kwargs)
        finally:
            watch.is_inside = False
        calls.seconds += time.perf_counter() - started
        if any(one.requires_grad for one in tensors_in(result)):
            calls.obstacle = "it runs under autograd; use torch.no_grad()"
        return result

    def _noted(self, watch: _Watch, path: str, args: Any, kwargs: Any) -> Calls:
        try:
            call = Parts(args, keyword_order(self.module)(kwargs))
            if not call.tensors or not all(one.numel() for one in call.tensors):
                raise NotExportable("it takes no tensor, or an empty one")
        except NotExportable as reason:
            calls = watch.found.setdefault((path, str(reason)), Calls(path, obstacle=str(reason)))
            calls.run_again = torch.no_grad()(lambda: self.module(*args, **kwargs))
            return calls
        calls = watch.found.setdefault((path, call.form), Calls(path))
        if torch.is_autocast_enabled("cpu"):
            calls.obstacle = "it runs under autocast"
        if len(calls.examples) < _MOST_EXAMPLES:
            with torch.inference_mode(False):
                calls.examples.append(call.with_tensors([t.detach().clone() for t in call.tensors]))
        calls.run_again = lambda: [called(self.module, one) for one in calls.examples[:4]]
        return calls


def called(function: Call, call: Parts) -> Any:
    args, kwargs = call.made_again()
    with torch.no_grad():
        return function(*args, **kwargs)


def at_other_sizes(call: Parts, rules: SizeRules) -> Iterator[Parts]:
    """With few rows, since the user's code has to run on them too."""
    sizes, fit = call.sizes(), rules.checker()
    given = {name: sizes[place] for name, place in rules.symbols.items()}
    batch = rules.inputs[0]
    for rows, shift in ((1, -1), (_FEW_ROWS, -3)):
        for by in (shift, 0):
            values = [rows if name == batch else max(1, n + by) for name, n in given.items()]
            if (new := rules.input_sizes(values)) != sizes and fit(new):
                yield _resized(call, new)
                break


def _resized(call: Parts, sizes: tuple[int, ...]) -> Parts:
    left = iter(sizes)

    def resized(tensor: Tensor) -> Tensor:
        for axis, size in enumerate(tensor.shape):
            tensor = tensor.index_select(axis, torch.arange(next(left)) % size)
        return tensor

    tensors = list(map(resized, call.tensors))
    return Parts(*call.made_again(tensors, list(left)))
