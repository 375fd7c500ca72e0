"""Tells one model from another, even from a copy, without keeping either alive."""

from uuid import uuid4

from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from dlprof_jupyter.profiles.profile import ModelIdentity

# Unlike id(), these are not used again, in this process or in another.
_numbers = WeakIdKeyDictionary()


def identity_of(model: Module) -> ModelIdentity:
    """Only modules that own parameters count, so DDP and torch.compile make no other model."""
    return frozenset(
        _numbers.setdefault(module, uuid4().int)
        for module in Module.modules(model)
        if next(Module.parameters(module, recurse=False), None) is not None
    )
