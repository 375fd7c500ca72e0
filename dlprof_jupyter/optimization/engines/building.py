"""In a worker: exports a module's calls for an engine, checks the result and tunes it."""

import dataclasses
import io
import logging
import pickle
import random
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from dlprof_jupyter.optimization.changes import remedies_off
from dlprof_jupyter.optimization.engines import store
from dlprof_jupyter.optimization.engines.calls import (
    NeverExportable,
    NotExportable,
    Outcome,
    Parts,
    digest_of,
    state_among,
)
from dlprof_jupyter.optimization.engines.checking import disagreement
from dlprof_jupyter.optimization.engines.examples import (
    Calls,
    at_other_sizes,
    outermost_calls,
)
from dlprof_jupyter.optimization.engines.in_inductor import write_compiled
from dlprof_jupyter.optimization.engines.model_state import (
    ModelState,
    hooked_module,
    weights_digest,
)
from dlprof_jupyter.optimization.engines.onnx_files import write_onnx
from dlprof_jupyter.optimization.engines.padding import groups_of, possible_padding
from dlprof_jupyter.optimization.engines.program import (
    STATIC_FILE,
    Export,
    Interface,
    Precision,
    Program,
)
from dlprof_jupyter.optimization.engines.recipe import Recipe
from dlprof_jupyter.optimization.engines.running import LoadedProgram
from dlprof_jupyter.optimization.engines.static_graph import write_static_graph
from dlprof_jupyter.optimization.engines.tracing import DEPENDS_ON_VALUES, Freedom, traced
from dlprof_jupyter.torch_compat.module_calls import own_call
from dlprof_jupyter.trials.timing import least_ms_in_turns

_LEAST_SHARE = 0.02
_USUAL_SHAPE, _CLEAR_GAIN = 0.3, 0.98
_COLOURS = re.compile(r"\x1b\[\d+m")

_untraceable: dict[str, NotExportable] = {}
"""Why, by the key of the export. The next engine need not find out again."""


def export(module: nn.Module, calls: Calls, recipe: Recipe) -> Export:
    programs: list[Program] = []
    refusals: dict[str, str] = {}
    with _quietly(), torch.no_grad(), remedies_off():
        for path, found in _largest_parts(
            module, dataclasses.replace(calls, path=""), recipe, calls.seconds
        ):
            if isinstance(found, Program):
                programs.append(found)
            else:
                refusals.setdefault(path, found)
    made = Export(calls.path, calls.label(module), programs, refusals)
    if programs and calls.examples:
        # For a script that applies the same settings.
        with suppress(NotExportable):
            key = recipe.key_of_export(ModelState(module), calls.examples[0].form)
            store.stored(key, lambda _: made)
    return made


def _largest_parts(
    root: nn.Module, calls: Calls, recipe: Recipe, seconds: float
) -> Iterator[tuple[str, Program | str]]:
    module = root.get_submodule(calls.path)
    try:
        yield calls.path, _program(module, calls, recipe.within(calls.path))
        return
    except NotExportable as reason:
        yield calls.path, str(reason)
    inner = {
        path: one for path, one in module.named_modules(prefix=calls.path) if one is not module
    }
    parts = outermost_calls(inner, calls.run_again)
    total = sum(one.seconds for one in parts)
    for part in parts:
        share = part.seconds / total * calls.seconds
        # A single layer would gain less than its guard costs.
        if share >= _LEAST_SHARE * seconds and any(inner[part.path].children()):
            part.seconds = share
            yield from _largest_parts(root, part, recipe, seconds)


def _program(module: nn.Module, calls: Calls, recipe: Recipe) -> Program:
    if calls.obstacle:
        raise NotExportable(calls.obstacle)
    if any(one.training for one in module.modules()):
        raise NotExportable("it is in training mode; call .eval()")
    if (hooked := hooked_module(module)) is not None:
        raise NotExportable(f"{hooked or 'it'} has a hook")
    if _skips_padding_itself(module, calls):
        raise NotExportable("a TransformerEncoder sets padded tokens to zero, but not when traced")
    examples, state = calls.examples, ModelState(module)
    shortest = min(examples, key=lambda one: sum(tensor.numel() for tensor in one.tensors))
    with _without_side_effects(state, shortest):
        Outcome(own_call(module), *shortest.made_again())
    program = _first_that_works(module, calls, state, recipe, shortest)
    if recipe.is_quantised:
        program = _quantised(program, examples, recipe, module)
    return _with_fixed_shapes(program, examples, recipe)


def _skips_padding_itself(module: nn.Module, calls: Calls) -> bool:
    named = module.named_modules()
    nesting = {path: one for path, one in named if getattr(one, "use_nested_tensor", False)}
    found = outermost_calls(nesting, calls.run_again) if nesting else []
    return any(one.obstacle or "padding_mask" in one.label(nesting[one.path]) for one in found)


def _first_that_works(
    module: nn.Module, calls: Calls, state: ModelState, recipe: Recipe, example: Parts
) -> Program:
    reasons, exact = list[NotExportable](), recipe.unrounded()
    for freedom in Freedom:
        try:
            program = _exported(module, calls, state, recipe, freedom)
            key = digest_of([Path(program.folder).name, exact.key(), "checked"])
            if (checked := store.recalled(key, Program)) is None:
                checked = _checked(module, state, program, exact, example)
                store.stored(key, lambda _: checked)  # noqa: B023
            return replace(
                program, padding=checked.padding, narrowed_by=str(next(iter(reasons), ""))
            )
        except NeverExportable:
            raise
        except NotExportable as reason:
            reasons.append(reason)
    raise reasons[0]


@contextmanager
def _without_side_effects(state: ModelState, call: Parts) -> Iterator[None]:
    def randomness() -> object:
        return (
            random.getstate(),
            pickle.dumps(np.random.get_state()),
            torch.get_rng_state().tolist(),
        )

    before, given = randomness(), weights_digest(call.tensors)
    with redirect_stdout(io.StringIO()) as printed:
        yield
    if printed.tell():
        raise NeverExportable("it prints")
    if not state.is_untouched():
        raise NeverExportable("a call changes an attribute, a buffer or a variable")
    if given != weights_digest(call.tensors):
        raise NeverExportable("it overwrites an argument")
    if before != randomness():
        raise NeverExportable("it draws random numbers")


def _exported(
    module: nn.Module, calls: Calls, state: ModelState, recipe: Recipe, freedom: Freedom
) -> Program:
    form = calls.examples[0].form

    def write(folder: Path) -> Interface:
        made = traced(module, calls.examples, freedom, recipe)
        if recipe.engine.reads_onnx:
            write_onnx(made, folder)
            cached = [n for n, is_state in enumerate(state_among(form)) if is_state]
            return replace(made.interface, growing=write_static_graph(folder, cached))
        write_compiled(made.program, folder)
        return made.interface

    general = digest_of([recipe.key_of_trace(state, form), freedom.name])
    # The export for other sizes may have taken another branch.
    for key in (general, digest_of([general, sorted(one.sizes() for one in calls.examples)])):
        if (interface := store.recalled(key, Interface)) is None:
            if key in _untraceable:
                raise _untraceable[key]
            try:
                interface = store.stored(key, write)
            except OSError:
                raise
            except Exception as error:
                words = _in_words(error)
                is_final = isinstance(error, NeverExportable) or words == DEPENDS_ON_VALUES
                _untraceable[key] = (NeverExportable if is_final else NotExportable)(words)
                raise _untraceable[key] from None
        fits = [interface.sizes.checker()(one.sizes()) for one in calls.examples]
        if 2 * fits.count(None) < len(fits):
            return Program(calls.path, state.digest, interface, str(store.folder_for(key)))
    raise NotExportable("it exports only for fixed sizes, and its sizes vary")


def _checked(
    module: nn.Module, state: ModelState, program: Program, recipe: Recipe, example: Parts
) -> Program:
    """Against the user's code, also on sizes that were not traced. Adds what padding it ignores."""
    loaded = LoadedProgram(program, recipe)
    others = list(at_other_sizes(example, program.interface.sizes))
    for call in others or [example]:
        with _without_side_effects(state, call):
            if words := _difference(module, loaded, call, recipe):
                raise NotExportable(words)
    is_exact = recipe.precision is Precision.FULL and not program.interface.narrow_type
    padding = is_exact and others and possible_padding(program.interface, example.tensors)
    if padding and (padded := _with_much_padding(others[-1], padding.mask)):
        trimming = replace(program, padding=padding)
        if _difference(module, loaded.like(trimming), padded, recipe) == "":
            return trimming
    return program


def _difference(
    module: nn.Module, loaded: LoadedProgram, call: Parts, recipe: Recipe
) -> str | None:
    """In words, which are empty if there is none. None if this call cannot tell."""
    try:
        expected = Outcome(own_call(module), *call.made_again())
    except Exception:
        # Made-up sizes need not suit the model. The first call at each size of 1 is checked too.
        return None
    if (fit := loaded.fit(call.sizes())) is None:
        return None
    try:
        outputs = loaded.run(call, fit)
    except Exception as error:
        return f"{recipe.engine.title} cannot run it: {_in_words(error)}"
    if outputs is None:
        return None
    return disagreement(expected, outputs, fit, loaded.program.interface, recipe.precision) or ""


def _with_much_padding(call: Parts, mask: int) -> Parts | None:
    """What lies under the mask stays, so that a model that looks at it shows."""
    tensors = [one.repeat(8, *[1] * (one.ndim - 1)) for one in call.tensors]
    rows, length = tensors[mask].shape
    lengths = torch.tensor([length, max(1, length // 3), 1] * rows)[:rows]
    tensors[mask] = (torch.arange(length) < lengths[:, None]).to(tensors[mask].dtype)
    return call.with_tensors(tensors) if groups_of(tensors[mask]) else None


def _quantised(
    program: Program, examples: Sequence[Parts], recipe: Recipe, module: nn.Module
) -> Program:
    engine, precision = recipe.engine, recipe.precision
    batches = []
    if recipe.is_calibrated(module):
        # Quality is judged on all of them, so half of that is on batches that it has not seen.
        batches = [
            dict(zip(program.interface.inputs, one.tensors, strict=True)) for one in examples[::2]
        ]
    seen = weights_digest(tensor for batch in batches for tensor in batch.values())
    source = Path(program.folder)
    key = digest_of([source.name, recipe.key(), seen])

    def write(folder: Path) -> bool:
        engine.quantise(source, folder, precision, recipe.in_float, batches)
        growing = program.interface.growing
        if engine.writes_in_place and write_static_graph(folder, dict(growing)) != growing:
            (folder / STATIC_FILE).unlink(missing_ok=True)
        return True

    if not store.recalled(key, bool):
        store.stored(key, write)
    return replace(program, folder=str(store.folder_for(key)))


def _with_fixed_shapes(program: Program, examples: Sequence[Parts], recipe: Recipe) -> Program:
    if not recipe.engine.gains_by_fixed_shapes or not program.interface.sizes.symbols:
        return program
    general, fixed = LoadedProgram(program, recipe), []
    for sizes, count in Counter(one.sizes() for one in examples).items():
        fit, call = general.fit(sizes), next(one for one in examples if one.sizes() == sizes)
        is_usual = count >= _USUAL_SHAPE * len(examples) and (count > 1 or len(examples) == 1)
        if fit and is_usual and not call.has_state:
            special = LoadedProgram(replace(program, fixed=[fit.symbols]), recipe)
            times = least_ms_in_turns([partial(one.run, call, fit) for one in (general, special)])
            fixed += [fit.symbols] * (times[1] < _CLEAR_GAIN * times[0])
    return replace(program, fixed=fixed)


def _in_words(error: BaseException) -> str:
    if isinstance(error, NotExportable):
        return str(error)
    while error.__cause__ is not None:
        error = error.__cause__
    if "DataDependent" in type(error).__name__:
        return DEPENDS_ON_VALUES
    lines = _COLOURS.sub("", str(error)).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]:.160}"


@contextmanager
def _quietly() -> Iterator[Any]:
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
