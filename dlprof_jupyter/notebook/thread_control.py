"""The one way in to the thread settings for the magic, its sliders and the panel."""

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from dlprof_jupyter.machine.cores import count_cores

if TYPE_CHECKING:
    from dlprof_jupyter.threads.settings import ThreadSettings


class ShownThreads(msgspec.Struct, frozen=True):
    """`intra` and `inter` are None until the user has imported torch; we do not do it for them."""

    intra: int | None
    inter: int | None
    """The scheduler's pools as last requested, and torch's own pool until then."""
    usable_cores: int
    slider_max: int
    summary: str
    warnings: list[str]
    torch_inter: int | None = None


class ThreadControl:
    def __init__(self, shell: Any) -> None:
        self.observers: list[Callable[[ShownThreads], None]] = []
        self._shell = shell
        self._state: ShownThreads | None = None
        self._first_intra: int | None = None
        self._slider_max = 4

    @property
    def state(self) -> ShownThreads:
        return self._state or self._publish(None)

    def refresh(self) -> None:
        """Notice changes that the user's own code made."""
        torch = sys.modules.get("torch")
        if (
            not hasattr(torch, "get_num_interop_threads")
            or torch is None
            or not is_on_main_thread()
        ):
            return
        from dlprof_jupyter.threads.settings import requested

        torch_inter = torch.get_num_interop_threads()
        now = (torch.get_num_threads(), requested.pools or torch_inter, torch_inter)
        if now != (self.state.intra, self.state.inter, self.state.torch_inter):
            self.apply()

    def apply(self, intra: int | None = None, inter: int | None = None) -> "ThreadSettings":
        from dlprof_jupyter.threads.settings import apply_threads

        self._first_intra = self._first_intra or sys.modules["torch"].get_num_threads()
        settings = apply_threads(intra, inter)
        self._publish(settings)
        return settings

    def reset(self) -> "ThreadSettings":
        from dlprof_jupyter.threads.settings import reset_threads

        # The user's own code, such as a finding's, may have changed the count too.
        settings = reset_threads(self._first_intra)
        self._publish(settings)
        return settings

    def on_main_thread(self, action: Callable[[], object]) -> None:
        """Thread counts are per thread, and comm messages may arrive on a subshell's thread."""
        loop = getattr(getattr(self._shell, "kernel", None), "io_loop", None)
        if is_on_main_thread() or loop is None:
            action()
        else:
            loop.add_callback(action)

    def _publish(self, settings: "ThreadSettings | None") -> ShownThreads:
        cores = count_cores()
        intra, torch_inter = (settings.intra, settings.inter) if settings else (None, None)
        inter = (settings and settings.scheduler_pools) or torch_inter
        # It never shrinks, or the handle would move away under a drag.
        wanted = (2 * cores.usable, cores.logical, intra or 0, inter or 0)
        self._slider_max = max(self._slider_max, *wanted)
        state = ShownThreads(
            intra,
            inter,
            cores.usable,
            self._slider_max,
            describe(settings) if settings else "torch is not imported yet.",
            settings.warnings if settings else [],
            torch_inter,
        )
        # A subshell has thread counts of its own, which say nothing about the notebook's.
        if settings is None or is_on_main_thread():
            self._state = state
            for observer in list(self.observers):
                observer(state)
        return state


def describe(settings: "ThreadSettings") -> str:
    pools = ", ".join(f"{name} {threads}" for name, threads in settings.pools.items())
    return (
        f"In force: intra={settings.intra} inter={settings.scheduler_pools or settings.inter}"
        + (f" ({pools})" if pools else "")
        + f". Scheduler's pools: {settings.scheduler_pools or 'automatic'}; "
        f"torch's own inter-op pool: {settings.inter}."
    )


def is_on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
