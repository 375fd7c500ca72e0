"""Computes the user's focal loss with ours, for as long as the two are the same formula."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.nn import sigmoid_focal_loss
from dlprof_jupyter.optimization.changes import Call, Changes, Handler
from dlprof_jupyter.optimization.functions import give_back, take_over
from dlprof_jupyter.optimization.layers.guards import is_plain_float
from dlprof_jupyter.optimization.operator_names import operators_named
from dlprof_jupyter.optimization.purity import ARITHMETIC, PLAIN, NotAFormula, Only, Reads
from dlprof_jupyter.optimization.reaching import reachable
from dlprof_jupyter.optimization.remedy import Remedy, Stage, some
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares
from dlprof_jupyter.torch_compat.call_context import is_watched
from dlprof_jupyter.torch_compat.module_calls import is_bare

_Settings = tuple[float, float, str]
_OPERATORS = ARITHMETIC | operators_named(
    "sigmoid logsigmoid softplus exp log log1p sum mean binary_cross_entropy_with_logits"
)
_MOST_REMEMBERED = 64


class FasterFocalLoss(Remedy):
    name = "focal_loss"
    summary = "This loss gives way to dlprof_jupyter.nn.sigmoid_focal_loss where they agree."
    saves = Shares(other=0.6)
    looks_into_step = True
    stage = Stage.STEP
    needs_model = False

    def plan(self, subject: Subject, survey: Survey) -> list[str]:
        names = self.everything(subject)
        return some(names, "the step uses no function or module with 'focal' in its name")

    def everything(self, subject: Subject) -> list[str]:
        return sorted({name for name, _ in _losses(subject)})

    def apply(self, subject: Subject, artifact: list[str], changes: Changes) -> None:
        losses = [(name, loss) for name, loss in _losses(subject) if name in artifact]
        if missing := set(artifact) - {name for name, _ in losses}:
            raise ArgumentError(f"The step does not use {', '.join(sorted(missing))}.")
        for _, loss in losses:
            if isinstance(loss, nn.Module):
                changes.handle(loss, _FocalModule, self.name)
            else:
                changes.callback(give_back, loss)
                take_over(loss, _FocalFunction)


def _losses(subject: Subject) -> list[tuple[str, Any]]:
    return [(name, loss) for name, loss in reachable(subject) if "focal" in name.lower()]


class _Shortcut:
    def __init__(self) -> None:
        self._reads: Reads | None = None
        self._known: dict[str, _Settings | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shortcut, ()

    def attempt(self, loss: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        pair, rest = args[:2], args[2:]
        if len(pair) < 2 or not all(is_plain_float(one) and one.is_contiguous() for one in pair):
            return None
        logits, targets = pair
        is_plain = all(isinstance(one, PLAIN) for one in (*rest, *kwargs.values()))
        if not is_plain or logits.shape != targets.shape or (read := self._read_by(loss)) is None:
            return None
        if (
            key := repr((logits.dim(), rest, kwargs, [one.item() for one in read]))
        ) not in self._known:
            formula = partial(_only_formula, lambda *two: loss(*two, *rest, **kwargs), read)
            self._known[key] = _settings_of(formula, logits.dim())
        if not (settings := self._known[key]):
            return None
        low, high = torch.aminmax(targets.detach())
        return sigmoid_focal_loss(logits, targets, *settings) if 0 <= low <= high <= 1 else None

    def _read_by(self, loss: Call) -> list[Tensor] | None:
        """The constants that it keeps as tensors. None if it is no formula."""
        if self._reads is None or not self._reads.hold() or len(self._known) > _MOST_REMEMBERED:
            self._reads, self._known = None, {}
            with suppress(NotAFormula):
                self._reads = Reads(loss, _OPERATORS)
        if self._reads is None or any(
            t.numel() != 1 or t.requires_grad for t in self._reads.tensors
        ):
            return None
        return self._reads.tensors


class _FocalFunction:
    def __init__(self, original: Call) -> None:
        self._original, self._shortcut = original, _Shortcut()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        loss = None if is_watched() else self._shortcut.attempt(self._original, args, kwargs)
        return self._original(*args, **kwargs) if loss is None else loss


class _FocalModule(Handler):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._shortcut = _Shortcut()

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        is_unseen = not is_watched() and is_bare(self.module)
        loss = self._shortcut.attempt(self.module.forward, args, kwargs) if is_unseen else None
        return proceed(*args, **kwargs) if loss is None else loss


def _only_formula(loss: Call, constants: list[Tensor], *pair: Tensor) -> Any:
    with Only(_OPERATORS, protected=(*pair, *constants)):
        return loss(*pair)


def _settings_of(theirs: Call, axes: int) -> _Settings | None:
    """Alpha and gamma follow from single values. Then soft targets of two shapes must agree."""

    def at(logit: float, target: float) -> float:
        values = (torch.full((1,) * axes, one, dtype=torch.float64) for one in (logit, target))
        return float(theirs(*values))

    with suppress(Exception), torch.no_grad():
        miss = 1 / (1 + math.e)
        falls_to = at(1, 1) / at(0, 1) * math.log(2) / -math.log(1 - miss)
        gamma = round(math.log(falls_to) / math.log(2 * miss), 10)
        positive, negative = (round(at(0, t) * 2**gamma / math.log(2), 10) for t in (1, 0))
        alpha = -1.0 if positive == negative == 1 else positive
        draw = partial(torch.rand, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        shapes = [(size, *(3,) * (axes - 1)) for size in (64, 65)]
        pairs = [(36 * draw(shape) - 18, draw(shape)) for shape in shapes]
        for reduction in ("none", "sum", "mean"):
            both = [(theirs(*p), sigmoid_focal_loss(*p, alpha, gamma, reduction)) for p in pairs]
            if all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-7) for a, b in both):
                return alpha, gamma, reduction
    return None
