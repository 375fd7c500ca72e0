"""The sizes for which an export is right, and the sizes of what it returns."""

import ast
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

_FUNCTIONS = {"min": min, "max": max, "abs": abs, "round": round, "int": int, "float": float}
_FUNCTIONS |= {name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt")}
_ARITHMETIC = (
    *(ast.Expression, ast.Tuple, ast.Constant, ast.Name, ast.Load, ast.Call, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


class Fit(NamedTuple):
    symbols: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    """Of the outputs."""
    numbers: tuple[int, ...]


class SizeRules(msgspec.Struct, frozen=True):
    """Python expressions in the `symbols`, each of which is one of a call's sizes."""

    symbols: dict[str, int]
    inputs: list[str]
    conditions: list[str]
    outputs: list[list[str]]
    numbers: list[str]

    def checker(self) -> Callable[[tuple[int, ...]], Fit | None]:
        """What it returns gives None for sizes that the export does not cover."""
        holds = self._function(f"{_row(self.inputs)}, {' and '.join(self.conditions) or True}")
        gives = self._function(f"{_row(map(_row, self.outputs))}, {_row(self.numbers)}")
        places = list(self.symbols.values())

        def fit(sizes: tuple[int, ...]) -> Fit | None:
            symbols = tuple([sizes[place] for place in places])
            try:
                if 0 in symbols or holds(*symbols) != (sizes, True):
                    return None
                return Fit(symbols, *gives(*symbols))
            except ArithmeticError:
                return None

        return fit

    def input_sizes(self, symbols: Sequence[int]) -> tuple[int, ...]:
        sizes: tuple[int, ...] = self._function(_row(self.inputs))(*symbols)
        return sizes

    def _function(self, source: str) -> Any:
        # The rules may come from a folder that someone else saved.
        parts = ast.walk(ast.parse(source, mode="eval"))
        if not all(map(str.isidentifier, self.symbols)) or not all(
            isinstance(one, _ARITHMETIC) for one in parts
        ):
            raise ValueError(f"a rule for sizes is not arithmetic: {source:.80}")
        names = {"__builtins__": {}, **_FUNCTIONS}
        return eval(f"lambda {', '.join(self.symbols)}: ({source})", names)


def _row(expressions: Any) -> str:
    return f"({''.join(f'{one}, ' for one in expressions)})"
