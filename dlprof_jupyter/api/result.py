"""What turns a plain record into a public result."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import wraps
from typing import ParamSpec, TypeVar

from dlprof_jupyter.base.interrupts import brief_interrupts
from dlprof_jupyter.views.blocks import Block, ViewOptions
from dlprof_jupyter.views.pages import InlinePage, ShownView, inline_page
from dlprof_jupyter.views.static_blocks import StaticBlock, blocks_as_html, blocks_as_text

P = ParamSpec("P")
Data = TypeVar("Data")
R = TypeVar("R", bound="Result")


class Result(ABC):
    """Prints as text, and as HTML in a notebook."""

    @abstractmethod
    def _summary(self) -> Iterable[StaticBlock]: ...

    def __repr__(self) -> str:
        return blocks_as_text(self._summary())

    def _repr_html_(self) -> str:
        return blocks_as_html(self._summary())

    def explore(self) -> InlinePage:
        """The panel's views of this, under the cell. It needs no extension and no network."""
        return inline_page(type(self).__name__, self._views())

    def _views(self) -> list[ShownView]:
        return [ShownView("result", "Result", list(self._view(ViewOptions())))]

    def _view(self, options: ViewOptions, /) -> Iterable[Block]:
        return (block for block in self._summary() if isinstance(block, Block))

    @classmethod
    def _from(cls: type[R], data: object) -> R:
        """From the record that this class extends. The two share their tables."""
        result = object.__new__(cls)
        vars(result).update(vars(data))
        return result


def returning(kind: type[R], function: Callable[P, Data]) -> Callable[P, R]:
    """The public form of a function that gives the plain record of a `kind`."""

    @wraps(function)
    def public(*arguments: P.args, **keywords: P.kwargs) -> R:
        __tracebackhide__ = True
        with brief_interrupts():
            return kind._from(function(*arguments, **keywords))

    # Pickle finds a function by its module, and help() reads its signature.
    public.__module__ = "dlprof_jupyter"
    vars(public)["__signature__"] = inspect.signature(function).replace(return_annotation=kind)
    return public
