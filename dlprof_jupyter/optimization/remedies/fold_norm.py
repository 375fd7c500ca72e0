"""Merges a fixed norm into the convolution before it."""

from typing import Any

from torch import nn

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.optimization.changes import Call, Changes, Handler, handler_of
from dlprof_jupyter.optimization.choosing import handle_layer, make_watchable
from dlprof_jupyter.optimization.layers import raw_access, region
from dlprof_jupyter.optimization.layers.convolution import Convolution, Work, work_awaiting
from dlprof_jupyter.optimization.layers.guards import is_plain_call, needs_gradient
from dlprof_jupyter.optimization.layers.norms import ACTIVATIONS, Affine, FixedNorm, is_norm
from dlprof_jupyter.optimization.remedies.channels_last import ConvertsInput
from dlprof_jupyter.optimization.remedy import Remedy, some
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares
from dlprof_jupyter.torch_compat.call_context import without_subclasses_or_modes
from dlprof_jupyter.torch_compat.module_calls import is_bare

_Chain = tuple[str, ...]
_IN_SEQUENCE = nn.Sequential.forward


class FoldNorm(Remedy):
    name = "fold_norm"
    summary = "Each convolution does the work of the fixed norm after it."
    saves = Shares(convolutions=0.1, norms_and_pooling=0.5)

    def plan(self, subject: Subject, survey: Survey) -> list[_Chain]:
        chains = []
        for conv in survey.convolutions:
            if (norm := survey.feeds.get(conv)) is not None and norm in survey.fixed_norms:
                chains.append(_chain(subject, conv, norm, survey.feeds.get(norm)))
        some(chains, "no convolution feeds a frozen or eval-mode batch norm alone")

        def folds(conv: str) -> bool:
            is_inference = not any(use.trains for use in survey.convolutions[conv])
            return is_inference or _is_sequence(_parent(subject, conv))

        chains = [chain for chain in chains if folds(chain[0])]
        return some(chains, "under autograd, norms are folded only inside an nn.Sequential")

    def everything(self, subject: Subject) -> list[_Chain]:
        """By the order in which they were added. A wrong guess only merges nothing."""
        paths = [path for path, _ in subject.model.named_modules()]
        return [
            _chain(subject, conv, norm, after)
            for conv, norm, after in zip(paths, paths[1:], [*paths[2:], None], strict=False)
            if Convolution.suits(subject.module(conv)) and is_norm(subject.module(norm))
        ]

    def apply(self, subject: Subject, artifact: list[_Chain], changes: Changes) -> None:
        layers = []
        for path, *names in artifact:
            norm, *activations = following = tuple(map(subject.module, names))
            if not is_norm(norm) or [type(one) in ACTIVATIONS for one in activations] not in (
                [],
                [True],
            ):
                raise ArgumentError(f"{names} is not a batch norm, or one and a ReLU or ReLU6.")
            layers += [
                handle_layer(subject, path, Convolution, self.name, changes, following),
                norm,
            ]
            changes.handle(norm, _Norm, self.name)
            for activation in activations:
                changes.handle(activation, _Activation, self.name)
            if _is_sequence(parent := _parent(subject, path)):
                changes.handle(parent, _Sequence, self.name)
        region.add_regions(subject, [chain[0] for chain in artifact], self.name, changes)
        make_watchable(layers)

    def describe(self, artifact: Any) -> str:
        return raw_access.limit_in_words()


class _Follower(Handler):
    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        if is_plain_call(self.module, args, kwargs):
            with without_subclasses_or_modes():
                if (work := work_awaiting(self.module, args[0])) and (work := self.joined(work)):
                    return self.handed_on(work._replace(following=work.following[1:]), args[0])
        return proceed(*args, **kwargs)

    def joined(self, work: Work) -> Work | None:
        raise NotImplementedError

    def handed_on(self, work: Work, inputs: region.Deferred) -> Any:
        return work.handed_on()


class _Norm(_Follower):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._fixed = FixedNorm(module)

    def affine_after(self, conv: nn.Conv2d) -> Affine | None:
        affine = self._fixed.affine()
        return affine if affine and affine.scale.shape == conv.weight.shape[:1] else None

    def joined(self, work: Work) -> Work | None:
        affine = self.affine_after(work.stages[-1].convolution.module)
        return work.merging(affine=affine) if affine else None


class _Activation(_Follower):
    def joined(self, work: Work) -> Work | None:
        module = self.module
        if ACTIVATIONS.get(type(module)) is not type(module).forward:
            return None
        return work.merging(
            limits=(getattr(module, "min_val", 0), getattr(module, "max_val", None))
        )

    def handed_on(self, work: Work, inputs: region.Deferred) -> Any:
        """Only ever on the way to a pointwise convolution."""
        if not self.module.inplace:
            return work.handed_on()
        inputs.debt.work = work
        return inputs


class _Sequence(Handler):
    """Under autograd nothing is deferred, but here no other code can see between two layers."""

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not is_plain_call(self.module, args, kwargs) or not _is_sequence(self.module):
            return proceed(*args, **kwargs)
        values, layers = args[0], list(self.module)
        places = iter(range(len(layers)))
        for place in places:
            if (folded := _folded(values, *layers[place : place + 2])) is None:
                values = layers[place](values)
            else:
                values, _ = folded, next(places)
        return values


def _folded(images: Any, conv: nn.Module, norm: nn.Module | None = None) -> Any:
    if norm is None or not (ours := handler_of(conv, Convolution)):
        return None
    theirs = handler_of(norm, _Norm)
    with without_subclasses_or_modes():
        if not (theirs and is_bare(conv) and ours.is_ready() and ours.takes(images)):
            return None
        if not needs_gradient(images, ours.module.weight, ours.module.bias):
            return None
        if not (affine := theirs.affine_after(ours.module)):
            return None
        if converter := handler_of(conv, ConvertsInput):
            images = converter.converted(images)
        return ours.with_autograd(images, affine)


def _chain(subject: Subject, conv: str, norm: str, after: str | None) -> _Chain:
    is_activation = after is not None and type(subject.module(after)) in ACTIVATIONS
    return (conv, norm, after) if after and is_activation else (conv, norm)


def _parent(subject: Subject, path: str) -> nn.Module:
    return subject.module(path.rpartition(".")[0])


def _is_sequence(module: nn.Module) -> bool:
    return type(module).forward is _IN_SEQUENCE
