"""Tells whether a module is still the one that was exported."""

import hashlib
from collections.abc import Iterable
from operator import attrgetter, call, is_
from typing import Any

import torch
from torch import Tensor, nn

from dlprof_jupyter.optimization.engines.calls import NotExportable, digest_of
from dlprof_jupyter.optimization.engines.memory import array_over
from dlprof_jupyter.optimization.engines.surroundings import Surroundings
from dlprof_jupyter.torch_compat import module_calls
from dlprof_jupyter.torch_compat.write_watch import WriteWatches, version_of_dict

# A model that goes on changing is not worth a close look on every call.
_EAGER_LOOKS, _THEN_EVERY = 8, 64
_requires_grad = attrgetter("requires_grad")


class ModelState:
    """Of a module and its `Surroundings`. Raises NotExportable."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._failed_looks = module, 0
        self._first = found = Surroundings(module)
        self._hashes = list(map(hash_of, found.tensors))
        self.digest = digest_of([found.facts, self._hashes])
        self.packages = found.packages
        self._watches = WriteWatches(found.tensors)
        self._watch(found)

    def needs_gradient(self) -> bool:
        return any(map(_requires_grad, self._now.tensors))

    def holds(self) -> bool:
        """It holds again once a change is taken back, as by `train()` and then `eval()`."""
        if self._failed_looks > _EAGER_LOOKS and self._failed_looks % _THEN_EVERY:
            self._failed_looks += 1
            return False
        holds = self._has_same_settings() and self._has_same_weights()
        self._failed_looks = 0 if holds else self._failed_looks + 1
        return holds and not self._has_hooks()

    def is_untouched(self) -> bool:
        """Stricter: not even an equal tensor has been put in another's place."""
        tensors = self._now.tensors
        return self.holds() and all(map(is_, tensors, self._now.tensors))

    def _watch(self, found: Surroundings) -> None:
        self._now, self._glance = found, _at_a_glance(found)
        self._hooks_checked_at = -1

    def _has_same_settings(self) -> bool:
        if _at_a_glance(self._now) == self._glance:
            return True
        try:
            found = Surroundings(self._module)
        except NotExportable:
            return False
        if found.facts != self._first.facts:
            return False
        if not all(map(is_, found.tensors, self._now.tensors)):
            if not all(map(bytes.__eq__, map(hash_of, found.tensors), self._hashes)):
                return False
            self._watches = WriteWatches(found.tensors)
        self._first = found
        self._watch(found)
        return True

    def _has_same_weights(self) -> bool:
        # Some ways of reading a tensor look like writing to it.
        for place in self._watches.written():
            if hash_of(self._now.tensors[place]) != self._hashes[place]:
                return False
            self._watches.renew(place)
        return True

    def _has_hooks(self) -> bool:
        if (registered := module_calls.hooks_ever_registered()) != self._hooks_checked_at:
            if hooked_module(self._module) is not None:
                return True
            self._hooks_checked_at = registered
        return False


def hooked_module(model: nn.Module) -> str | None:
    """The path of one. Hugging Face's own hooks act only on arguments that are part of the call."""
    for path, module in model.named_modules():
        homes = (getattr(hook, "__module__", "") for hook in module_calls.forward_hooks(module))
        if any(home != "transformers.utils.output_capturing" for home in homes):
            return str(path)
    return None


def hash_of(tensor: Tensor) -> bytes:
    with torch.no_grad():
        dense = tensor.resolve_conj().resolve_neg().contiguous()
    digest = hashlib.sha256(f"{tensor.dtype} {tensor.shape}".encode())
    if dense.numel():
        digest.update(array_over(dense, (dense.numel() * dense.element_size(),), "|u1"))
    return digest.digest()


def weights_digest(tensors: Iterable[Tensor]) -> str:
    return digest_of(list(map(hash_of, tensors)))


def _at_a_glance(found: Surroundings) -> tuple[list[int], list[Any]]:
    return list(map(version_of_dict, found.tables)), list(map(call, found.readings))
