"""The kernel's end of the side panel. It imports torch, pandas and Bokeh only when needed."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import comm
import msgspec
from IPython.core.getipython import get_ipython

import dlprof_jupyter as dl
from dlprof_jupyter.errors import DlprofError
from dlprof_jupyter.notebook import messages
from dlprof_jupyter.notebook.arming import Arming
from dlprof_jupyter.notebook.history import Entry
from dlprof_jupyter.notebook.session import Session, session_of

# A page that is reloaded never closes its comm, so the oldest are forgotten.
_MOST_PANELS = 8


@dataclass(eq=False)
class _Panel:
    channel: Any
    visible: bool = False
    dark: bool = False


def connect() -> int:
    """The panel evaluates this, then opens a comm if it speaks the same protocol."""
    shell: Any = get_ipython()
    if not hasattr(shell, "_dlprof_bridge"):
        shell._dlprof_bridge = Bridge(session_of(shell))
    return messages.PROTOCOL


class Bridge:
    def __init__(self, session: Session) -> None:
        self._history, self._threads = session.history, session.threads
        self._arming = Arming(session.shell)
        self._panels: list[_Panel] = []
        self._described: dict[Entry, dict[str, Any]] = {}
        self._threads.observers.append(lambda _: self._broadcast())
        session.on_news.append(self._send_news)
        comm.get_comm_manager().register_target(messages.TARGET, self._opened)

    def _opened(self, channel: Any, _: object) -> None:
        panel = _Panel(channel)
        self._panels = [*self._panels, panel][-_MOST_PANELS:]
        channel.on_msg(partial(self._received, panel))
        channel.on_close(partial(self._closed, panel))

    def _closed(self, panel: _Panel, _: object) -> None:
        self._panels = [other for other in self._panels if other is not panel]

    def _received(self, panel: _Panel, message: dict[str, Any]) -> None:
        data = message["content"]["data"]
        if panel not in self._panels:
            self._panels.append(panel)
        self._threads.on_main_thread(partial(self._answer, panel, data))

    def _answer(self, panel: _Panel, data: Any) -> None:
        reply = {"type": "reply", "id": data.get("id") if isinstance(data, dict) else None}
        try:
            request: messages.Request = msgspec.convert(data, messages.Request)
            value = self._handle(panel, request)
        except (Exception, KeyboardInterrupt) as error:
            # The panel is waiting, so even a fault of ours needs an answer.
            text = str(error) if isinstance(error, DlprofError) else repr(error)
            panel.channel.send({**reply, "error": text})
            return
        if isinstance(request, messages.Export):
            panel.channel.send({**reply, "value": value[0]}, buffers=[value[1]])
        else:
            panel.channel.send({**reply, "value": value})

    def _handle(self, panel: _Panel, request: messages.Request) -> Any:
        history = self._history
        match request:
            case messages.Watch():
                panel.visible, panel.dark = request.visible, request.dark
                history.resize(request.history_size)
                self._threads.refresh()
                self._broadcast()
            case messages.Bokeh():
                return _bokeh(request.known_version, panel.dark)
            case messages.View():
                return _view(
                    history.get(request.profile), request.view, request.dark, request.choice
                )
            case messages.Compare():
                return _comparison(history.get(request.a), history.get(request.b), request.dark)
            case messages.Export():
                from dlprof_jupyter.notebook.downloads import download

                return download(history.get(request.profile).profile, request.format)
            case messages.Rename():
                profile = history.get(request.profile).profile
                profile.name = request.name.strip()[:200] or profile.name
                self._broadcast()
            case messages.Open():
                history.add(dl.load(request.path))
                self._broadcast()
            case messages.Threads(reset=True):
                return self._threads.reset().inter
            case messages.Threads():
                return self._threads.apply(request.intra, request.inter).inter
            case messages.Arm():
                self._arming.arm(request.cell, request.armed)
        return None

    def _send_news(self) -> None:
        entries = self._history.entries
        if entries and entries[-1] not in self._described:
            self._broadcast(newest=entries[-1])

    def _broadcast(self, newest: Entry | None = None) -> None:
        """The overview goes along, as a request for it would wait behind the next cell."""
        if not self._panels:
            return
        self._described = {
            entry: self._described.get(entry) or _describe(entry) for entry in self._history.entries
        }
        state = {
            "type": "state",
            "threads": msgspec.to_builtins(self._threads.state),
            "profiles": [{**d, "name": entry.profile.name} for entry, d in self._described.items()],
        }
        # One theme is enough: the other panels, if they still exist, can ask.
        watcher = next((panel for panel in reversed(self._panels) if panel.visible), None)
        for panel in self._panels:
            if newest and panel is watcher:
                self._send_overview(panel, newest)
            panel.channel.send(state)

    def _send_overview(self, panel: _Panel, entry: Entry) -> None:
        try:
            blocks = _view(entry, "overview", panel.dark, None)
        except Exception:
            # The panel will ask for the view, and then show the error where it belongs.
            return
        panel.channel.send(
            {"type": "overview", "profile": entry.id, "dark": panel.dark, "blocks": blocks}
        )


def _describe(entry: Entry) -> dict[str, Any]:
    from dlprof_jupyter.views.catalogue import views_of
    from dlprof_jupyter.views.headlines import whole_ms
    from dlprof_jupyter.views.units import counted, duration

    profile = entry.profile
    step, threads = profile.stats.step_p50_ms, profile.environment.intra_threads
    time = f"{duration(step)} a step" if step else duration(whole_ms(profile))
    return {
        "id": entry.id,
        "prompt": entry.prompt,
        "cell": entry.cell,
        "summary": f"{time}, {counted(threads, 'thread')}" if threads else time,
        "views": views_of(profile),
    }


def _bokeh(known_version: str | None, dark: bool) -> dict[str, Any]:
    import bokeh

    from dlprof_jupyter.views import catalogue, charts, summary

    summary.templates().get_template("summary.html")
    return {
        "version": bokeh.__version__,
        "script": catalogue.bokeh_script() if bokeh.__version__ != known_version else None,
        "rehearsal": [drawing.as_item() for drawing in charts.rehearsal(dark)],
    }


def _view(entry: Entry, view: str, dark: bool, choice: int | None) -> Any:
    from dlprof_jupyter.views.blocks import ViewOptions
    from dlprof_jupyter.views.catalogue import build, encoded

    return encoded(build(entry.profile, view, ViewOptions(dark, choice)))


def _comparison(a: Entry, b: Entry, dark: bool) -> Any:
    from dlprof_jupyter.views.blocks import ViewOptions
    from dlprof_jupyter.views.catalogue import encoded
    from dlprof_jupyter.views.differences import differences

    return encoded(differences(dl.compare(a.profile, b.profile), ViewOptions(dark)))
