"""The model's calls in ONNX Runtime, OpenVINO or Inductor, each at the precisions that it has."""

import pickle
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import cloudpickle
import msgspec
from msgspec.structs import replace

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.optimization.changes import Changes, handler_of
from dlprof_jupyter.optimization.engines import store
from dlprof_jupyter.optimization.engines.calls import Parts
from dlprof_jupyter.optimization.engines.engine import Engine
from dlprof_jupyter.optimization.engines.examples import Calls, called, calls_of_step
from dlprof_jupyter.optimization.engines.handler import InEngine, Offer, offer_on, put_in_place
from dlprof_jupyter.optimization.engines.in_inductor import Inductor
from dlprof_jupyter.optimization.engines.in_onnxruntime import OnnxRuntime
from dlprof_jupyter.optimization.engines.in_openvino import OpenVino
from dlprof_jupyter.optimization.engines.libraries import advice_on_missing
from dlprof_jupyter.optimization.engines.program import Export, Precision, Program
from dlprof_jupyter.optimization.engines.recipe import Recipe
from dlprof_jupyter.optimization.engines.sensitivity import harm_by_layer
from dlprof_jupyter.optimization.equivalence import EXACT, IN_16_BITS, LOW_PRECISION, Tolerance
from dlprof_jupyter.optimization.remedies.bf16 import Bf16
from dlprof_jupyter.optimization.remedies.int8 import Int8
from dlprof_jupyter.optimization.remedy import (
    Choice,
    NotApplicable,
    Remedy,
    Stage,
    some,
)
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares
from dlprof_jupyter.torch_compat.versions import advice_on_older_than
from dlprof_jupyter.trials.timing import least_ms_in_turns

OLDEST_TORCH = "2.11"
_LEAST_SHARE, _MOST_FORMS = 0.1, 4
# Up to this many rows, a product waits for its weights to be read.
_FEW_ROWS = 32
# Leaving layers in float: how far below the limit to aim, and how much work is too much.
_MARGIN, _MOST_IN_FLOAT = 0.5, 0.7


class Exports(NamedTuple):
    """The artifact of an engine."""

    made: Sequence[Export] = ()
    to_export: Sequence[str] | None = ()
    """Labels of calls that are exported when they first come; None for any call of the model."""
    in_float: Sequence[str] = ()
    has_all_calls: bool = False
    rehearsals: Mapping[str, bytes] = {}
    """By label, a pickled call for the first check, so that no call of the user's pays for it."""


class _Saved(msgspec.Struct):
    exports: list[Export]
    in_float: list[str]
    machine: str


class EngineRemedy(Remedy):
    """Its settings are the labels of calls; or a dict of those, `calls`, and `in_float`."""

    engine: ClassVar[Engine]
    precision: ClassVar[Precision] = Precision.FULL
    is_for_few_rows: ClassVar[bool] = False
    stage = Stage.ENGINE
    saves = Shares(0.4, 0.3, 0.8, 0, 0.7)
    excludes = ("bf16", "compile", "scheduler")

    def __init_subclass__(cls) -> None:
        is_full, title = cls.precision is Precision.FULL, cls.engine.title
        cls.family = cls.engine.name
        cls.name = cls.family if is_full else f"{cls.family}_{cls.precision}"
        cls.summary = f"These calls run in {title}{'' if is_full else f', in {cls.precision}'}."
        if not is_full:
            cls.consent = cls.precision.partition("_")[0]
            cls.tolerance, cls.side_effect = LOW_PRECISION, _SIDE_EFFECTS[cls.consent]

    def plan(self, subject: Subject, survey: Survey) -> list[str]:
        if survey.runs_backward:
            raise NotApplicable("it is for inference, and this step trains")
        if survey.records_graph:
            raise NotApplicable("the model runs under autograd; use torch.no_grad()")
        if words := self._missing() or self.engine.obstacle(self.precision):
            raise NotApplicable(words)
        groups = some(calls_of_step(subject, survey.entries), "the step calls no module")
        total = sum(one.seconds for one in groups)
        groups = [one for one in groups[:_MOST_FORMS] if one.seconds >= _LEAST_SHARE * total]
        if self.is_for_few_rows:
            groups = some([*filter(_has_few_rows, groups)], "it pays only on a few rows at a time")
        if self.engine.is_calibrated(self.precision, has_convolutions=False):
            others = [one for one in groups if not _decodes(one)]
            groups = some(others, "the values in decoding vary too much for fixed scales")
        labels = (one.label(subject.module(one.path)) for one in groups)
        return some(list(dict.fromkeys(labels)), "no form of call keeps coming")

    def in_code(self, subject: Subject, settings: Any) -> Any:
        return settings

    def artifact(self, subject: Subject, settings: Any) -> Exports:
        if words := self._missing():
            raise ArgumentError(f"{self.name} cannot be applied: {words}.")
        if settings is True:
            return Exports(to_export=None)
        labels, in_float = _parts_of(settings)
        return Exports(to_export=labels, in_float=in_float)

    def prepared(self, subject: Subject, survey: Survey, settings: Any) -> Choice:
        # Only workers export, and importing what that takes is slow.
        from dlprof_jupyter.optimization.engines.building import export

        labels, in_float = _parts_of(settings)
        groups = calls_of_step(subject, survey.entries)
        made = []
        for calls in groups[:_MOST_FORMS]:
            if calls.label(module := subject.module(calls.path)) in labels:
                made.append((calls, export(module, calls, self._recipe(in_float, calls.path))))
        some(made, "the step makes none of these calls")
        useful = [(calls, one) for calls, one in made if one.programs]
        some(
            useful,
            f"{made[0][1].path or 'the model'} does not export: {made[0][1].refusals.get('')}",
        )
        if len(useful) > 1:
            useful = [pair for pair in useful if self._gains(subject, *pair)] or useful
        exports = [one for _, one in useful]
        has_all = len(exports) == len(groups) and not any(one.refusals for one in exports)
        rehearsals = {
            one.label: cloudpickle.dumps(min(calls.examples, key=Parts.sizes))
            for calls, one in useful
            if not one.refusals
        }
        return self.choice(Exports(exports, (), in_float, has_all, rehearsals))

    def choice(self, artifact: Exports) -> Choice:
        labels = list(dict.fromkeys(one.label for one in artifact.made))
        settings = {"calls": labels, "in_float": list(artifact.in_float)}
        return Choice(self, settings if artifact.in_float else labels, artifact)

    def apply(self, subject: Subject, artifact: Exports, changes: Changes) -> None:
        offers: dict[str, Offer] = {}
        labels = ["()"] if artifact.to_export is None else artifact.to_export
        for path in {*(one.partition("(")[0] for one in labels), *(e.path for e in artifact.made)}:
            recipe = self._recipe(artifact.in_float, path)
            offer = offers[path] = offer_on(subject.module(path), self.name, recipe, changes)
            offer.path, offer.to_export = path, None if artifact.to_export is None else [*labels]
        for one in artifact.made:
            module, offer = subject.module(one.path), offers[one.path]
            put_in_place(module, one, self.name, offer, offer.recipe)
            if (call := artifact.rehearsals.get(one.label)) and (
                handler := handler_of(module, InEngine)
            ):
                handler.rehearse(pickle.loads(call))

    def tolerance_with(self, artifact: Exports) -> Tolerance:
        is_narrow = any(p.interface.narrow_type for one in artifact.made for p in one.programs)
        return max(self.tolerance, IN_16_BITS if is_narrow else EXACT)

    def leaves_of(self, other: Choice, artifact: Exports) -> Choice | None:
        if isinstance(other.remedy, EngineRemedy):
            taken = {one.label for one in artifact.made}
            left = [one for one in other.artifact.made if one.label not in taken]
            rest = other.artifact._replace(made=left, has_all_calls=False)
            return other.remedy.choice(rest) if left and other.remedy.name != self.name else None
        is_idle = artifact.has_all_calls and other.remedy.stage is Stage.LAYERS
        return None if is_idle else super().leaves_of(other, artifact)

    def takes_all_calls(self, artifact: Exports) -> bool:
        return artifact.has_all_calls

    def compares_with_others(self, settings: Any) -> bool:
        return len(_parts_of(settings)[0]) > 1

    def more_careful(self, subject: Subject, survey: Survey, settings: Any, excess: float) -> Any:
        if not Recipe(self.engine, self.precision).is_quantised:
            return None
        labels, in_float = _parts_of(settings)
        layers: dict[str, tuple[float, float]] = {}
        for calls in calls_of_step(subject, survey.entries):
            if calls.label(module := subject.module(calls.path)) in labels:
                found = harm_by_layer(module, calls.examples, self.precision is Precision.INT8)
                layers |= {f"{calls.path}.{path}".lstrip("."): one for path, one in found.items()}
        left = [path for path in layers if path not in in_float]
        left.sort(key=lambda path: layers[path][0] / layers[path][1])
        wanted = sum(layers[path][0] for path in left) * _MARGIN / excess
        while sum(layers[path][0] for path in left) > wanted:
            left.pop()
        if (
            sum(layers[path][1] for path in left)
            < (1 - _MOST_IN_FLOAT) * sum(work for _, work in layers.values())
            or not left
        ):
            return None
        return {"calls": labels, "in_float": [path for path in layers if path not in left]}

    def has_acted(self, subject: Subject) -> bool:
        handlers = (handler_of(one, InEngine) for one in subject.model.modules())
        offers = (one.options.get(self.name) for one in handlers if one)
        return any(offer and offer.answers for offer in offers)

    def for_any_call(self, artifact: Exports) -> Exports:
        is_calibrated = self.engine.is_calibrated(self.precision, has_convolutions=False)
        return artifact if is_calibrated else artifact._replace(to_export=None)

    def describe(self, artifact: Exports) -> str:
        words = []
        for one in artifact.made:
            if one.refusals:
                parts = list(dict.fromkeys(program.path for program in one.programs))
                shown = ", ".join(parts[:6]) + (f" and {len(parts) - 6} more" * (len(parts) > 6))
                whole = one.path or "the model"
                words.append(
                    f"{self.engine.title} runs {shown}, but not all of {whole}: {one.refusals['']}."
                )
        programs = [program for one in artifact.made for program in one.programs]
        if why := next((one.narrowed_by for one in programs if one.narrowed_by), None):
            words.append(f"Some other sizes run your code, since with free sizes {why}.")
        words += ["Padding is skipped."] * any(one.padding for one in programs)
        words += ["It is specialised for the usual shape."] * any(one.fixed for one in programs)
        if count := len(artifact.in_float):
            words.append(f"{count} layer{'s stay' if count > 1 else ' stays'} in float.")
        return " ".join(words)

    def saved(self, artifact: Exports, folder: Path) -> Any:
        def copied(program: Program) -> Program:
            name = f"{self.name}-{Path(program.folder).name[:12]}"
            store.copy_files(Path(program.folder), folder / name)
            return replace(program, folder=name)

        made = [replace(one, programs=list(map(copied, one.programs))) for one in artifact.made]
        return _Saved(made, list(artifact.in_float), self._recipe((), "").needs_of_machine())

    def restored(self, data: Any, folder: Path) -> Exports:
        def found(program: Program) -> Program:
            program.interface.sizes.checker()
            if not any((place := folder / Path(program.folder).name).glob("model.*")):
                raise ArgumentError(f"The saved plan needs {place}, which is missing.")
            return replace(program, folder=str(place))

        saved = msgspec.convert(data, _Saved)
        if words := advice_on_older_than(OLDEST_TORCH) or advice_on_missing(*self.engine.needs[:1]):
            raise ArgumentError(f"{self.name} cannot be applied: {words}.")
        if saved.machine != self._recipe((), "").needs_of_machine():
            raise ArgumentError(
                f"{self.name} was made for another kind of processor, or another torch. "
                "Optimize on a machine like this one."
            )
        made = [replace(one, programs=list(map(found, one.programs))) for one in saved.exports]
        return Exports(made, (), saved.in_float)

    def _missing(self) -> str | None:
        quantises = Recipe(self.engine, self.precision).is_quantised
        needs = (*self.engine.needs, *[self.engine.quantiser] * quantises)
        return advice_on_older_than(OLDEST_TORCH) or advice_on_missing(*needs)

    def _recipe(self, in_float: Sequence[str], path: str) -> Recipe:
        return Recipe(self.engine, self.precision, tuple(in_float)).within(path)

    def _gains(self, subject: Subject, calls: Calls, export: Export) -> bool:
        """Whether it beats the remedies in force on these calls, so that each gets its best."""
        if not calls.examples:
            return True
        module, example = subject.module(calls.path), calls.examples[len(calls.examples) // 2]
        with Changes() as changes:
            self.apply(subject, Exports([export]), changes)
            handler = handler_of(module, InEngine)
            assert handler is not None
            options = handler.options
            others = {name: one for name, one in options.items() if name != self.name}

            def run(offers: dict[str, Any]) -> None:
                handler.options = offers
                called(module, example)

            try:
                now, new = least_ms_in_turns(
                    [partial(run, others), partial(run, {self.name: options[self.name]})]
                )
            finally:
                handler.options = options
        return new < now


_SIDE_EFFECTS = {
    "bf16": Bf16.side_effect,
    "int8": Int8.side_effect,
    "int4": "Weights would be rounded to 4 bits, which costs much precision.",
}


def _parts_of(settings: Any) -> tuple[list[str], list[str]]:
    if isinstance(settings, dict):
        return _parts_of(settings.get("calls"))[0], list(settings.get("in_float", ()))
    if isinstance(settings, str) or not all(label.endswith(")") for label in settings):
        raise ValueError("a call is written like 'encoder(input_ids)'")
    return list(settings), []


def _has_few_rows(calls: Calls) -> bool:
    return _decodes(calls) or any(
        not first.is_floating_point() and first.numel() <= _FEW_ROWS
        for first in (one.tensors[0] for one in calls.examples)
    )


def _decodes(calls: Calls) -> bool:
    return any(one.has_state for one in calls.examples)


# All promise the same, so `trial_cost` gives their order: the likeliest winners first.
class InOpenVino(EngineRemedy):
    engine = OpenVino()


class OpenVinoBf16(EngineRemedy):
    engine, precision, trial_cost = OpenVino(), Precision.BF16, 1.1


class OpenVinoInt8(EngineRemedy):
    engine, precision, trial_cost = OpenVino(), Precision.INT8, 1.2


class OnnxRuntimeInt8Weights(EngineRemedy):
    engine, precision, trial_cost = OnnxRuntime(), Precision.INT8_WEIGHTS, 1.3
    is_for_few_rows = True


class OnnxRuntimeInt4(EngineRemedy):
    engine, precision, trial_cost = OnnxRuntime(), Precision.INT4, 1.4
    is_for_few_rows = True


class InOnnxRuntime(EngineRemedy):
    engine, trial_cost = OnnxRuntime(), 1.5


class OpenVinoInt8Weights(EngineRemedy):
    engine, precision, trial_cost = OpenVino(), Precision.INT8_WEIGHTS, 1.6


class OnnxRuntimeInt8(EngineRemedy):
    engine, precision, trial_cost = OnnxRuntime(), Precision.INT8, 1.7


class OpenVinoInt4(EngineRemedy):
    engine, precision, trial_cost = OpenVino(), Precision.INT4, 1.8
    is_for_few_rows = True


class InInductor(EngineRemedy):
    engine, stage = Inductor(), Stage.GRAPH


class InductorBf16(EngineRemedy):
    engine, precision, stage, trial_cost = Inductor(), Precision.BF16, Stage.GRAPH, 0.9


ENGINES = tuple(kind() for kind in EngineRemedy.__subclasses__())
