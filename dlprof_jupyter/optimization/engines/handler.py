"""Hands a module's calls to an engine, while that gives what the module's own code would."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.optimization.changes import (
    Call,
    Changes,
    Depth,
    Handler,
    handler_of,
    remedies_off,
)
from dlprof_jupyter.optimization.engines import elsewhere
from dlprof_jupyter.optimization.engines.calls import (
    Form,
    NotExportable,
    Outcome,
    Parts,
    digest_of,
    keyword_order,
    put_together,
)
from dlprof_jupyter.optimization.engines.checking import disagreement
from dlprof_jupyter.optimization.engines.examples import label_of
from dlprof_jupyter.optimization.engines.model_state import ModelState, hooked_module
from dlprof_jupyter.optimization.engines.program import Export, Program
from dlprof_jupyter.optimization.engines.recipe import Recipe
from dlprof_jupyter.optimization.engines.running import LoadedProgram, Process
from dlprof_jupyter.optimization.engines.sizes import Fit
from dlprof_jupyter.optimization.engines.static_cache import watching_generate
from dlprof_jupyter.optimization.layers.guards import is_dense, needs_gradient
from dlprof_jupyter.optimization.remedy import RemedyGaveUp
from dlprof_jupyter.torch_compat.call_context import has_modes, is_watched
from dlprof_jupyter.torch_compat.module_calls import has_global_hooks, own_call
from dlprof_jupyter.torch_compat.write_watch import move_out_of_files

_MOST_EXPORTS, _MOST_FORMS = 4, 64
_UNKNOWN_FORM: Form = ((), ())


@dataclass
class _Served:
    loaded: LoadedProgram
    outcome: Form = ()
    checked: dict[tuple[bool, ...], list[tuple[int, ...] | None]] = field(default_factory=dict)
    """By which symbols are 1: for each output, the order of its axes in memory, if unusual."""


@dataclass
class Offer:
    """What one remedy has for one module."""

    recipe: Recipe
    programs: dict[str, LoadedProgram] = field(default_factory=dict)
    """By the digest of their form of call."""
    to_export: list[str] | None = field(default_factory=list)
    """The labels of calls to export when they first come; None for any."""
    path: str = ""
    exports: int = 0
    answers: int = 0
    """The user's calls that it has answered, at the precision that was asked for."""
    parts: Changes = field(default_factory=Changes)
    """The handlers of inner modules, where the whole did not export."""
    by_form: dict[Form, _Served | None] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Offer, (self.recipe, self.programs, self.to_export, self.path, self.exports)


def offer_on(module: nn.Module, remedy: str, recipe: Recipe, changes: Changes) -> Offer:
    move_out_of_files(one for one in (*module.parameters(), *module.buffers()) if is_dense(one))
    changes.handle(module, InEngine, remedy, offer := Offer(recipe))
    changes.enter_context(offer.parts)
    return offer


def put_in_place(
    root: nn.Module, export: Export, remedy: str, offer: Offer, recipe: Recipe
) -> None:
    """`offer` is the root's, and `recipe` the one that the export was made by."""
    offers = {"": offer}
    for program in export.programs:
        if program.path not in offers:
            part = root.get_submodule(program.path)
            offers[program.path] = offer_on(part, remedy, offer.recipe, offer.parts)
        name = type(root.get_submodule(program.path)).__name__
        loaded = LoadedProgram(program, recipe, name)
        offers[program.path].programs[program.interface.call] = loaded
        if loaded.growing:
            offer.parts.enter_context(watching_generate())
        # Now, so that the first call is not held up. That call reports a failure.
        with suppress(Exception):
            loaded.session(next(iter(program.fixed), None))
    for path in offers:
        handler = handler_of(root.get_submodule(path), InEngine)
        assert handler is not None
        for loaded in offers[path].programs.values():
            handler.bind_to(loaded.program)


class InEngine(Handler):
    depth = Depth.ENGINE

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._state: ModelState | None = None
        self._misses, self._ordered = 0, keyword_order(module)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.module, self.options

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.__init__(state[0])  # type: ignore[misc]
        self.options = state[1]

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self.module.training or _is_unusual():
            return proceed(*args, **kwargs)
        try:
            call = Parts(args, kwargs := self._ordered(kwargs) if len(kwargs) > 1 else kwargs)
        except NotExportable:
            # Its parts may still export.
            self._served(_UNKNOWN_FORM, args, kwargs)
            return proceed(*args, **kwargs)
        if torch.is_grad_enabled() and self._needs_gradient(call.tensors):
            return proceed(*args, **kwargs)
        offer, served = self._served(call.form, args, kwargs)
        if served is None:
            return proceed(*args, **kwargs)
        if (fit := served.loaded.fit(call.sizes())) is None:
            self._forget_if_too_narrow(call, offer, served)
            return proceed(*args, **kwargs)
        state, ones = self._state, tuple([size == 1 for size in fit.symbols])
        if state is None or (orders := served.checked.get(ones)) is None:
            if self._is_time_to_check():
                return self._checked(call, fit, offer, served, ones, args, kwargs)
        elif state.holds() and (outputs := self._outputs(call, fit, offer, served)) is not None:
            return put_together(served.outcome, call, _laid_out(outputs, orders), fit.numbers)
        return proceed(*args, **kwargs)

    def rehearse(self, call: Parts) -> None:
        """Only on the module as it was exported, whose calls are known to have no side effects."""
        if self._state is not None:
            args, kwargs = call.made_again()
            with torch.no_grad():
                self.run(lambda *_, **__: None, *args, **kwargs)
            for offer in self.options.values():
                offer.answers = 0

    def _needs_gradient(self, inputs: list[Tensor]) -> bool:
        if self._state is None:
            return needs_gradient(*inputs, *self.module.parameters())
        return needs_gradient(*inputs) or self._state.needs_gradient()

    def _served(self, form: Form, args: Any, kwargs: Any) -> tuple[Any, _Served | None]:
        for remedy, offer in list(self.options.items()):
            try:
                served = offer.by_form[form]
            except KeyError:
                if digest_of(form) not in offer.programs and self._wants(offer, form):
                    if not self._can_be_exported():
                        continue
                    self._export(remedy, offer, args, kwargs)
                loaded = offer.programs.get(digest_of(form))
                served = _Served(loaded) if loaded else None
                if served or len(offer.by_form) < _MOST_FORMS:
                    offer.by_form[form] = served
            if served:
                return offer, served
        return None, None

    def _forget_if_too_narrow(self, call: Parts, offer: Offer, served: _Served) -> None:
        """A size that was 1 in the first call is fixed in its export. The next call does better."""
        interface = served.loaded.program.interface
        has_grown = any(
            rule == "1" and size > 1
            for rule, size in zip(interface.sizes.inputs, call.sizes(), strict=True)
        )
        is_worth_it = interface.sizes.inputs.count("1") > call.sizes().count(1)
        if has_grown and is_worth_it and offer.exports and self._wants(offer, call.form):
            offer.programs.pop(interface.call, None)
            offer.by_form.pop(call.form, None)

    def _wants(self, offer: Offer, form: Form) -> bool:
        if offer.exports >= _MOST_EXPORTS:
            return False
        return offer.to_export is None or label_of(offer.path, self.module, form) in offer.to_export

    def _can_be_exported(self) -> bool:
        """Not while the user is in the middle of something else."""
        return not needs_gradient(*self.module.parameters()) and hooked_module(self.module) is None

    def _export(self, remedy: str, offer: Offer, args: Any, kwargs: Any) -> None:
        offer.exports += 1
        found = elsewhere.cached_export(self.module, args, kwargs, recipe := offer.recipe)
        if found is None and recipe.is_calibrated(self.module):
            recipe = recipe.unrounded()
            found = elsewhere.cached_export(self.module, args, kwargs, recipe)
            _warn(offer, "stays in float32: int8 is calibrated by dl.optimize. Use result.save()")
        try:
            found = found or elsewhere.new_export(self.module, args, kwargs, recipe)
        except TrialError as error:
            _warn(offer, f"is not used, because exporting failed: {error}")
            return
        if not found.programs:
            _warn(offer, f"is not used, because {found.refusals['']}")
        put_in_place(self.module, found, remedy, offer, recipe)

    def _is_time_to_check(self) -> bool:
        if self._state is not None:
            return self._state.holds()
        if hooked_module(self.module) is not None:
            return False
        # Reading all weights of a model that has changed is tried ever more rarely.
        self._misses += 1
        return self._misses.bit_count() == 1

    def _checked(
        self,
        call: Parts,
        fit: Fit,
        offer: Offer,
        served: _Served,
        ones: tuple[bool, ...],
        args: Any,
        kwargs: Any,
    ) -> Any:
        """A first call runs both ways. That also shows which objects the results come in."""
        results = []

        def original(*args: Any, **kwargs: Any) -> Any:
            with remedies_off():
                results.append(own_call(self.module)(*args, **kwargs))
            return results[0]

        try:
            expected = Outcome(original, args, kwargs)
        except NotExportable:
            return results[0]
        program = served.loaded.program
        if not self.bind_to(program):
            if self._misses == 1:
                _warn(offer, "is not used, because the model has changed since it was exported")
            return expected.result
        if (outputs := self._outputs(call, fit, offer, served)) is None:
            return expected.result
        if words := disagreement(
            expected, outputs, fit, program.interface, served.loaded.recipe.precision
        ):
            offer.by_form[call.form] = None
            _warn(offer, f"is not used for such calls, because {words}")
            return expected.result
        served.outcome, served.checked[ones] = expected.form, list(map(_order, expected.tensors))
        outputs = _laid_out(outputs, served.checked[ones])
        return put_together(expected.form, call, outputs, fit.numbers)

    def bind_to(self, program: Program) -> bool:
        """Starts to watch the module, if it is the one that was exported."""
        with suppress(NotExportable):
            state = self._state or ModelState(self.module)
            if state.digest == program.state:
                self._state = state
                return True
        return False

    def _outputs(self, call: Parts, fit: Fit, offer: Offer, served: _Served) -> list[Tensor] | None:
        try:
            outputs = served.loaded.run(call, fit)
        except Exception as error:
            # Once it has run, an error is about this input, and torch will have its own to raise.
            if not served.checked:
                offer.by_form[call.form] = None
                _warn(offer, f"is not used for such calls, because it failed: {error}")
            return None
        is_as_asked = served.loaded.recipe.precision is offer.recipe.precision
        offer.answers += is_as_asked and outputs is not None
        return outputs


def _is_unusual() -> bool:
    return (
        is_watched()
        or has_modes()
        or has_global_hooks()
        or torch.is_autocast_enabled("cpu")
        or Process.has_lost_its_threads
    )


def _order(tensor: Tensor) -> tuple[int, ...] | None:
    return None if tensor.is_contiguous() else tuple(tensor.dim_order())


def _laid_out(outputs: list[Tensor], orders: list[tuple[int, ...] | None]) -> list[Tensor]:
    return [
        one if order is None else torch.empty_permuted(one.shape, order, dtype=one.dtype).copy_(one)
        for one, order in zip(outputs, orders, strict=True)
    ]


def _warn(offer: Offer, words: str) -> None:
    warnings.warn(f"{offer.recipe.engine.title} {words}.", RemedyGaveUp, stacklevel=1)
