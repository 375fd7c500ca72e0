"""How many samples a model's input holds. 0 stands for unknown."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_DEEPEST = 3


class BatchReader:
    """For one outermost module. The batch is its input's first axis, unless a layer says no."""

    __slots__ = ("_axis", "_bags", "_shape", "_unbatched", "watches")

    def __init__(self, model: nn.Module) -> None:
        modules = list(nn.Module.modules(model))
        self.watches = any(takes_sequences_first(one) for one in modules)
        """Whether the axis is yet to be learnt from a layer that takes the sequence first."""
        self._axis = None if self.watches else 0
        self._shape: tuple[int, ...] = ()
        first = next((one for one in modules if list(nn.Module.parameters(one, False))), None)
        self._bags = isinstance(first, nn.EmbeddingBag)
        self._unbatched: tuple[int, int, int] | None = None
        """For a single sample: how many axes it has, and an axis with its size."""
        if isinstance(first, nn.Linear):
            self._unbatched = 1, 0, first.in_features
        elif isinstance(first, _CONVOLUTIONS):
            self._unbatched = len(first.kernel_size) + 1, 0, first.in_channels
        elif isinstance(model, nn.RNNBase):
            self._unbatched = 2, 1, model.input_size

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor | None, int]:
        """The first tensor among the arguments, and the samples."""
        try:
            batch = args[0] if args else None
            if type(batch) is not Tensor:
                batch = _first((args, kwargs), 0)
                if isinstance(batch, PackedSequence):
                    return batch.data, int(batch.batch_sizes[0])
                if batch is None:
                    return None, 0
            shape = self._shape = batch.shape
            single = self._unbatched
            if single and len(shape) == single[0] and shape[single[1]] == single[2]:
                # Detection models take a list of images.
                listed = args and isinstance(args[0], list | tuple) and len(shape) == 3
                return batch, len(args[0]) if listed else 1
            if self._axis is None or (self._bags and len(shape) == 1):
                return batch, 0
            return batch, int(shape[self._axis])
        except Exception:
            return None, 0

    def learn(self, layer: nn.Module, args: tuple[Any, ...]) -> int:
        """The samples, if this call of a layer shows them."""
        if not takes_sequences_first(layer) or not args:
            return 0
        if isinstance(args[0], PackedSequence):
            size = int(args[0].batch_sizes[0])
        elif type(args[0]) is Tensor and args[0].dim() == 3 and not args[0].is_nested:
            size = args[0].shape[1]
        else:
            return 0
        axes = [axis for axis, length in enumerate(self._shape[:2]) if length == size]
        if len(axes) == 1:
            self._axis, self.watches = axes[0], False
        return size if axes else 0


def takes_sequences_first(module: nn.Module) -> bool:
    return isinstance(module, _SEQUENCE_LAYERS) and not module.batch_first


def _first(value: Any, depth: int) -> Tensor | PackedSequence | None:
    if isinstance(value, PackedSequence) or (isinstance(value, Tensor) and value.dim()):
        return value
    if depth > _DEEPEST or not isinstance(value, Mapping | list | tuple):
        return None
    if isinstance(value, Mapping):
        # Generation passes positions before the tokens.
        items = [value.get("input_ids"), value.get("inputs_embeds"), *value.values()]
    else:
        items = list(value[:8])
    return next((found for item in items if (found := _first(item, depth + 1)) is not None), None)
