"""Which framework is calling a model, going by the stack."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_DEEPEST = 100
_CALLERS = {
    ("transformers", "Pipeline"): "pipeline",
    ("transformers", "Trainer"): "trainer",
    ("sentence_transformers", "SentenceTransformer"): "sentence_transformer",
}
_PACKAGES = tuple({f"{package}." for package, _ in _CALLERS})


def calling_framework() -> tuple[str, Any] | None:
    """Its kind, and the object whose method runs."""
    for frame in _frames():
        if frame.f_globals.get("__name__", "").startswith(_PACKAGES):
            owner = frame.f_locals.get("self")
            for kind in type(owner).__mro__:
                if name := _CALLERS.get((kind.__module__.partition(".")[0], kind.__name__)):
                    return name, owner
    return None


def generation_settings() -> Any:
    """Those of the running `generate`, which makes its own copy of them on each call.

    None also where a draft is checked, since a call then yields an unknown number of tokens.
    """
    found = None
    for frame in _frames():
        is_generate = frame.f_code.co_name == "generate"
        if is_generate and frame.f_globals.get("__name__", "").startswith("transformers."):
            variables = frame.f_locals
            settings = variables.get("generation_config")
            looks_up = getattr(settings, "prompt_lookup_num_tokens", None)
            if looks_up or variables.get("assistant_model") is not None:
                return None
            found = settings if found is None else found
    return found


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEEPEST):
        if frame is None:
            return
        yield frame
        frame = frame.f_back
