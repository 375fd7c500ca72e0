"""A folder with the plans that a search found, and their exports."""

import ast
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from torch import nn

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.optimization.engines.calls import digest_of
from dlprof_jupyter.optimization.engines.model_state import weights_digest
from dlprof_jupyter.optimization.layers.guards import is_dense
from dlprof_jupyter.optimization.outcomes import Plan, SearchResult
from dlprof_jupyter.optimization.remedy import Remedy

_FILE, _FORMAT = "dlprof-plan.json", 1


class _SavedModel(msgspec.Struct):
    name: str
    trains: bool
    identity: str
    settings: dict[str, str]
    """Python literals, as in `.code`."""
    artifacts: dict[str, Any]


class _SavedPlan(msgspec.Struct):
    format: int
    models: list[_SavedModel]
    folders: list[str]


class ToSave(NamedTuple):
    name: str
    identity: str
    found: SearchResult


def identity_for_saving(model: nn.Module, trains: bool) -> str:
    """Training changes the weights, so its plan goes by their shapes."""
    weights = [one for one in model.state_dict(keep_vars=True).values() if _has_values(one)]
    return digest_of([tuple(one.shape) for one in weights]) if trains else weights_digest(weights)


def save(place: Any, models: Sequence[ToSave], remedies: dict[str, Remedy]) -> Path:
    """An earlier plan in the folder is replaced once the new one is whole. Other files stay."""
    folder = _path(place)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = _read(folder).folders if (folder / _FILE).exists() else []
        with tempfile.TemporaryDirectory(dir=folder, prefix="unfinished-") as name:
            new = Path(name)
            saved = [_saved(one, new, remedies) for one in models]
            folders = sorted(one.name for one in new.iterdir())
            text = msgspec.json.format(msgspec.json.encode(_SavedPlan(_FORMAT, saved, folders)))
            (new / _FILE).write_bytes(text)
            for part in folders:
                with suppress(FileNotFoundError):
                    (folder / part).rename(new / f"replaced-{part}")
                (new / part).rename(folder / part)
            (new / _FILE).replace(folder / _FILE)
        for old in (one for one in folder.iterdir() if one.name in {*earlier} - {*folders}):
            shutil.rmtree(old)
    except OSError as error:
        raise ArgumentError(f"The plan could not be saved in {folder}: {error}") from error
    return folder


def restored(place: Any, model: nn.Module, remedies: dict[str, Remedy]) -> tuple[Plan, Plan]:
    """The settings and the artifacts for this model."""
    saved = _read(folder := _path(place)).models
    identities = {
        trains: identity_for_saving(model, trains) for trains in {m.trains for m in saved}
    }
    found = next((one for one in saved if one.identity == identities[one.trains]), None)
    if found is None:
        raise ArgumentError(
            f"The plan in {folder} was found for other weights than this model has. "
            "Load those weights, or optimize again."
        )
    try:
        plan = {name: ast.literal_eval(text) for name, text in found.settings.items()}
        if unknown := plan.keys() - remedies.keys():
            raise ValueError(f"no remedy is called {min(unknown)!r}")
        artifacts = found.artifacts.items()
        return plan, {name: remedies[name].restored(one, folder) for name, one in artifacts}
    except ArgumentError:
        raise
    except (ValueError, SyntaxError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise ArgumentError(f"{folder / _FILE} is damaged: {error}") from error


def _saved(model: ToSave, folder: Path, remedies: dict[str, Remedy]) -> _SavedModel:
    plan, artifacts = model.found.plan, model.found.artifacts
    written = {name: remedies[name].saved(artifacts[name], folder) for name in plan}
    return _SavedModel(
        model.name,
        model.found.trains,
        model.identity,
        {name: repr(settings) for name, settings in plan.items()},
        {name: one for name, one in written.items() if one is not None},
    )


def _read(folder: Path) -> _SavedPlan:
    try:
        content = msgspec.json.decode((folder / _FILE).read_text("utf-8-sig"))
        format = content.get("format") if isinstance(content, dict) else None
        if isinstance(format, int) and format > _FORMAT:
            raise ArgumentError(f"The plan in {folder} needs a newer dlprof-jupyter.")
        return msgspec.convert(content, _SavedPlan)
    except OSError as error:
        raise ArgumentError(f"{folder} holds no plan from result.save(): {error}") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ArgumentError(f"{folder / _FILE} is damaged: {error}") from error


def _path(place: Any) -> Path:
    if not isinstance(place, str | os.PathLike):
        raise ArgumentError(f"The folder must be a path, not a {type(place).__name__}.")
    return Path(place).expanduser().absolute()


def _has_values(value: Any) -> bool:
    return is_dense(value) and value.is_cpu
