"""Takes over a function's calls in place, so that it is still found and pickled by its name."""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

_KEY = "dlprof_handler"
# Code can replace only code with the same closure variables.
_FORWARDER = """
def enclosing({cells}):
    def forwarded(*args, {key}, **kwargs):
        return {key}(*args, **kwargs)
        [{cells}]
    return forwarded
"""
_PARTS = ("__code__", "__defaults__", "__kwdefaults__")


def original_of(function: Any) -> Any:
    return function.__wrapped__ if _is_taken_over(function) else function


def take_over(function: Any, handle: Callable[[Any], Callable[..., Any]]) -> None:
    """`handle` gets a copy of the function as it was, and gives what is called from now on."""
    if _is_taken_over(function):
        return
    original = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for part in (*_PARTS, "__annotations__", "__module__", "__name__"):
        setattr(original, part, getattr(function, part))
    vars(original).update(vars(function))
    function.__kwdefaults__, function.__wrapped__ = {_KEY: handle(original)}, original
    function.__code__, function.__defaults__ = _forwarder(function.__code__), None


def give_back(function: Any) -> None:
    # Reloading its module may have given it new code since.
    if _is_taken_over(function):
        original = vars(function).pop("__wrapped__")
        vars(function).update(vars(original))
        for part in _PARTS:
            setattr(function, part, getattr(original, part))


def _is_taken_over(function: Any) -> bool:
    return _KEY in function.__code__.co_varnames


def _forwarder(like: CodeType) -> CodeType:
    space: dict[str, Any] = {}
    exec(_FORWARDER.format(cells=", ".join(like.co_freevars), key=_KEY), space)
    code: CodeType = space["enclosing"](*like.co_freevars).__code__
    return code.replace(co_name=like.co_name)
