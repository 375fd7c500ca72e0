"""Every spelling of an operator, as `__torch_function__` may be given it."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_SPELLINGS = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")


def operators_named(names: str) -> set[Any]:
    """Functions and methods, in place or not, for names that are set apart by spaces."""
    spelt = [spelling.format(name) for name in names.split() for spelling in _SPELLINGS]
    homes = (torch, functional, Tensor)
    return {getattr(home, name) for home in homes for name in spelt if hasattr(home, name)}


def is_in_place(operator: Any) -> bool:
    return re.fullmatch(r"__i\w+__|.*[^_]_", operator.__name__) is not None
