"""The blocks that a model repeats, such as a transformer's layers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch import nn

from dlprof_jupyter.optimization.subject import Subject

_FEWEST_REPEATS, _LEAST_SHARE = 2, 0.8


def grouped(modules: Iterable[nn.Module]) -> list[list[nn.Module]]:
    groups = defaultdict(list)
    for module in modules:
        shapes = tuple((name, one.shape) for name, one in module.named_parameters())
        groups[type(module), shapes].append(module)
    return list(groups.values())


def repeated_blocks(subject: Subject, path: str) -> list[str]:
    """Their paths, if they make up nearly all of that module."""
    root = subject.module(path)
    blocks = set(_blocks_in(root))
    inside = {one for block in blocks for one in block.modules()}
    if len(inside) < _LEAST_SHARE * len(list(root.modules())):
        return []
    return [name for name, one in root.named_modules(prefix=path) if one in blocks]


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for alike in grouped(module.children()):
        is_block = len(list(alike[0].children())) > 1 and type(alike[0]) is not nn.ModuleList
        if is_list and is_block and len(alike) >= _FEWEST_REPEATS:
            yield from alike
        else:
            yield from (block for one in alike for block in _blocks_in(one))
