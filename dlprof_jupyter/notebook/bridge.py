"""The kernel's end of the side panel. It imports torch, pandas and Bokeh only when needed."""

import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import comm
import msgspec
from IPython.core.error import UsageError
from IPython.core.getipython import get_ipython

from dlprof_jupyter.base import report_store
from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.notebook import messages
from dlprof_jupyter.notebook.arming import Arming
from dlprof_jupyter.notebook.cells import without_our_magic
from dlprof_jupyter.notebook.history import Entry
from dlprof_jupyter.notebook.listing import Listing, is_quiet
from dlprof_jupyter.notebook.session import NotebookSession, session_of

# A page that is reloaded never closes its comm, so the oldest are forgotten.
_MOST_PANELS = 8
_GATHER_SECONDS = 0.5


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
    def __init__(self, session: NotebookSession) -> None:
        self._history, self._threads = session.history, session.threads
        self._optimizer, self._session = session.optimizer, session
        self._token = uuid.uuid4().hex
        self._arming = Arming(session.shell)
        self._panels: list[_Panel] = []
        self._listing = Listing(self._history)
        self._loop = session.shell.kernel.io_loop
        self._has_unsent_report = False
        report_store.observers.append(self._published)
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
        except KeyboardInterrupt:
            panel.channel.send({**reply, "error": "The kernel was interrupted."})
            return
        except Exception as error:
            # The panel is waiting, so even a fault of ours needs an answer.
            text = str(error) if isinstance(error, DlprofError | UsageError) else repr(error)
            panel.channel.send({**reply, "error": text})
            return
        if isinstance(request, messages.ExportRequest):
            panel.channel.send({**reply, "value": value[0]}, buffers=[value[1]])
        else:
            panel.channel.send({**reply, "value": value})

    def _handle(self, panel: _Panel, request: messages.Request) -> Any:
        history = self._history
        match request:
            case messages.WatchRequest():
                panel.visible, panel.dark = request.visible, request.dark
                history.resize(request.history_size)
                self._threads.refresh()
                self._broadcast()
            case messages.BokehRequest():
                return _bokeh(request.known_version, panel.dark)
            case messages.ViewRequest():
                return _view(
                    history.get(request.profile), request.view, request.dark, request.choice
                )
            case messages.ReportRequest():
                return _report(request.kind, request.dark, request.choice)
            case messages.ActRequest():
                try:
                    self._act(request)
                finally:
                    self._send_news()
            case messages.CompareRequest():
                return _comparison(history.get(request.a), history.get(request.b), request.dark)
            case messages.ExportRequest():
                from dlprof_jupyter.notebook.downloads import download

                return download(history.get(request.profile).profile, request.format)
            case messages.RenameRequest():
                profile = history.get(request.profile).profile
                profile.name = request.name.strip()[:200] or profile.name
                self._broadcast()
            case messages.OpenRequest():
                from dlprof_jupyter.api.profile import load

                # What was read before is out of date, even if this fails.
                history.entries.clear()
                self._broadcast()
                load(request.path)
                self._broadcast()
            case messages.ThreadsRequest(reset=True):
                return self._threads.reset().inter
            case messages.ThreadsRequest():
                return self._threads.apply(request.intra, request.inter).inter
            case messages.ArmRequest():
                self._arming.arm(request.cell, request.armed)
            case messages.TuneRequest():
                from dlprof_jupyter.notebook.tune_magic import apply_winner, tune_cell

                result = tune_cell(self._session.shell, without_our_magic(request.source), 1)
                return apply_winner(result, self._threads)
        return None

    def _act(self, request: messages.ActRequest) -> None:
        from dlprof_jupyter.notebook import actions

        entry = None if request.profile is None else self._history.get(request.profile)
        actions.perform(request.action, entry, self._optimizer)

    def _published(self, kind: str) -> None:
        if threading.current_thread() is threading.main_thread() and not is_quiet(kind):
            self._broadcast(report=kind)
        elif not self._has_unsent_report:
            self._has_unsent_report = True
            self._loop.add_callback(self._loop.call_later, _GATHER_SECONDS, self._send_news)

    def _send_news(self) -> None:
        if self._has_unsent_report or self._listing.is_stale():
            self._broadcast(newest=self._listing.newcomer())

    def _broadcast(self, newest: Entry | None = None, report: str | None = None) -> None:
        """The view of what is new goes along, as a request would wait behind the next cell."""
        self._has_unsent_report = False
        if not self._panels:
            return
        threads = self._threads.state
        state = {
            "type": "state",
            "token": self._token,
            "threads": msgspec.to_builtins(threads),
            "profiles": self._listing.profiles(threads.slider_max),
            "reports": self._listing.reports(),
        }
        # One theme is enough: the other panels, if they still exist, can ask.
        watcher = next((panel for panel in reversed(self._panels) if panel.visible), None)
        if watcher and newest:
            revision = self._listing.revision_of(newest)
            _push(watcher, "overview", revision, partial(_view, newest, "overview"))
        if watcher and report:
            revision = report_store.revisions[report]
            _push(watcher, report, revision, partial(_report, report))
        for panel in self._panels:
            panel.channel.send(state)


def _push(panel: _Panel, view: str, revision: int, build: Callable[[bool, None], Any]) -> None:
    message = {"type": "blocks", "view": view, "revision": revision, "dark": panel.dark}
    # After a failure the panel will ask for the view, and then show the error where it belongs.
    with suppress(Exception):
        panel.channel.send({**message, "blocks": build(panel.dark, None)})


def _bokeh(known_version: str | None, dark: bool) -> dict[str, Any]:
    import bokeh

    from dlprof_jupyter.views import catalogue, charts, static_blocks

    static_blocks.templates().get_template("blocks.html")
    return {
        "version": bokeh.__version__,
        "script": catalogue.bokeh_script() if bokeh.__version__ != known_version else None,
        "rehearsal": [drawing.as_item() for drawing in charts.rehearsal(dark)],
    }


def _view(entry: Entry, view: str, dark: bool, choice: int | None) -> Any:
    from dlprof_jupyter.notebook.actions import possible
    from dlprof_jupyter.views.blocks import ViewOptions
    from dlprof_jupyter.views.catalogue import build, encoded

    return encoded(possible(build(entry.profile, view, ViewOptions(dark, choice)), entry))


def _report(kind: str, dark: bool, choice: int | None) -> Any:
    from dlprof_jupyter.views.blocks import ViewOptions
    from dlprof_jupyter.views.catalogue import encoded
    from dlprof_jupyter.views.report_tabs import build_report

    return encoded(build_report(kind, ViewOptions(dark, choice)))


def _comparison(a: Entry, b: Entry, dark: bool) -> Any:
    from dlprof_jupyter.analysis.comparison import compare
    from dlprof_jupyter.views.blocks import ViewOptions
    from dlprof_jupyter.views.catalogue import encoded
    from dlprof_jupyter.views.differences import differences

    return encoded(differences(compare(a.profile, b.profile), ViewOptions(dark)))
