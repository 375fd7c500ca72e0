"""A chart as an empty Bokeh figure plus its content.

Building and serialising a figure takes about 50 ms, and the overview has four. So each empty
figure is serialised once, and a chart for the panel is that JSON with the content put in.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bokeh.plotting import figure

Frame = Callable[[bool], "figure"]
"""Makes an empty figure, for the dark theme or the light one."""


@dataclass(frozen=True)
class Drawing:
    frame: Frame
    dark: bool
    content: dict[str, dict[str, Any]]
    """Property values, by the `name` of the model in the frame that takes them."""

    def as_figure(self) -> "figure":
        plot = self.frame(self.dark)
        for model in plot.references():
            model.update(**self.content.get(model.name or "", {}))
        return plot

    def as_item(self) -> dict[str, Any]:
        """What `bokeh.embed.json_item` would give for `as_figure()`."""
        import bokeh

        root = self._filled(_serialised(self.frame, self.dark))
        document = {"version": bokeh.__version__, "title": "", "roots": [root]}
        return {"root_id": root["id"], "doc": document, "version": bokeh.__version__}

    def _filled(self, node: Any) -> Any:
        if isinstance(node, list | tuple):
            return [self._filled(item) for item in node]
        if not isinstance(node, dict):
            return node
        filled = {key: self._filled(item) for key, item in node.items()}
        attributes = filled.get("attributes", {})
        for name, value in self.content.get(attributes.get("name"), {}).items():
            attributes[name] = _encoded(value)
        return filled


@cache
def _serialised(frame: Frame, dark: bool) -> Any:
    from bokeh.core.serialization import Serializer

    return Serializer(deferred=False).encode(frame(dark))


def _encoded(value: Any) -> Any:
    """Content is numbers, text, lists of them, and dictionaries of such lists."""
    return {"type": "map", "entries": list(value.items())} if isinstance(value, dict) else value
