"""The ipywidgets sliders that a bare `%dltune` shows."""

from functools import partial
from html import escape
from typing import Any

import ipywidgets

from dlprof_jupyter.notebook.thread_control import ShownThreads, ThreadControl


class _SliderBox(ipywidgets.VBox):  # type: ignore[misc]
    def __repr__(self) -> str:
        """What a front end shows if it cannot draw widgets."""
        return "This front end has no ipywidgets to draw sliders. Use %dltune intra=N inter=N."


class ThreadSliders:
    """One set of widgets for the kernel, shown as often as asked, so all copies stay in step."""

    def __init__(self, control: ThreadControl) -> None:
        self._control = control
        self._showing = False
        self._sliders = {
            key: ipywidgets.IntSlider(
                min=1,
                description=f"{key.capitalize()}-op threads",
                continuous_update=False,
                style={"description_width": "110px"},
            )
            for key in ("intra", "inter")
        }
        self._status = ipywidgets.HTML()
        self.widget = _SliderBox([*self._sliders.values(), self._status])
        self._show(control.state)
        control.observers.append(self._show)
        for key, slider in self._sliders.items():
            slider.observe(partial(self._moved, key), names="value")

    def _moved(self, key: str, change: Any) -> None:
        if not self._showing:
            self._control.on_main_thread(partial(self._control.apply, **{key: change["new"]}))

    def _show(self, state: ShownThreads) -> None:
        self._showing = True
        try:
            for key, slider in self._sliders.items():
                slider.max = state.slider_max
                slider.value = getattr(state, key) or 1
            self._status.value = "<br>".join(map(escape, [state.summary, *state.warnings]))
        finally:
            self._showing = False
