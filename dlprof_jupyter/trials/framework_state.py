"""What frameworks keep in their classes and modules, where pickling does not look."""

import sys
from typing import Any

import torch

_ACCELERATE, _SHARED = "accelerate.state", "_shared_state"


def shares_its_state(value: object) -> bool:
    """All instances of such a class of Accelerate's have one dictionary of attributes."""
    return type(value).__module__ == _ACCELERATE and hasattr(type(value), _SHARED)


def sharing_instance(kind: Any) -> object:
    instance: object = object.__new__(kind)
    instance.__dict__ = getattr(kind, _SHARED)
    return instance


def shared_states() -> dict[type, dict[str, Any]]:
    """Of all these classes, since each looks at the others'."""
    kinds = (one for one in vars(sys.modules[_ACCELERATE]).values() if isinstance(one, type))
    return {one: dict(getattr(one, _SHARED)) for one in kinds if hasattr(one, _SHARED)}


def put_back_shared_states(states: dict[Any, dict[str, Any]]) -> None:
    for kind, state in states.items():
        getattr(kind, _SHARED).clear()
        getattr(kind, _SHARED).update(state)


def register_transformers() -> None:
    """Their constructors fill this table, without which a copy returns no hidden states."""
    for home in ("transformers.utils.output_capturing", "transformers.utils.generic"):
        registry = getattr(sys.modules.get(home), "_CAN_RECORD_REGISTRY", None)
        waiting = [torch.nn.Module] if isinstance(registry, dict) else []
        while waiting:
            waiting += (kind := waiting.pop()).__subclasses__()
            if outputs := getattr(kind, "_can_record_outputs", None):
                dict.setdefault(registry, str(kind), outputs)  # type: ignore[arg-type]
