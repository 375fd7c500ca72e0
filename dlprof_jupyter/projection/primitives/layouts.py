"""oneDNN's layout tags. `acdb` lists dimensions outermost first; `aBcd8b` blocks the second."""

import re
from collections.abc import Hashable, Sequence
from math import prod
from string import ascii_lowercase


def as_tag(layout: str) -> str:
    """The earliest logs name dimensions by meaning, as in `nChw8c` and `OIhw8i8o`."""
    lowered = layout.lower()
    if not re.search("[nox]", lowered) or layout in ("any", "blocked"):
        return layout
    names = "".join(name for name in ("goidhw" if "o" in lowered else "ncdhwx") if name in lowered)
    letters = ascii_lowercase[: len(names)]
    return layout.translate(str.maketrans(names + names.upper(), letters + letters.upper()))


def is_blocked(tag: str) -> bool:
    return any(letter.isdigit() for letter in tag)


def is_channels_last(tag: str) -> bool:
    return tag in ("acb", "acdb", "acdeb")


def family(tag: str) -> str:
    """Without the block sizes, which follow the processor's vector width."""
    return re.sub(r"\d+", "", tag)


def movement(shape: Sequence[int], source: str, target: str) -> Hashable:
    """Equal for reorders that move memory in the same pattern."""
    if is_blocked(source) or is_blocked(target):
        return tuple(shape), family(source), family(target)
    return transposition(shape, source, target)


def transposition(
    shape: Sequence[int], source: str, target: str
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The source's shape in memory and the permutation of it, in as few dimensions as possible."""
    sizes = dict(zip(ascii_lowercase, shape, strict=False))
    if not sorted(source) == sorted(target) == list(sizes):
        raise ValueError(f"{source} and {target} do not describe {shape}")
    source, target = ("".join(d for d in tag if sizes[d] != 1) for tag in (source, target))
    runs: list[str] = []
    for letter in source:
        if runs and runs[-1] + letter in target:
            runs[-1] += letter
        else:
            runs.append(letter)
    order = sorted(range(len(runs)), key=lambda run: target.index(runs[run]))
    return tuple(prod(sizes[letter] for letter in run) for run in runs), tuple(order)
