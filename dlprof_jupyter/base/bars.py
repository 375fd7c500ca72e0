"""The progress bar that reading files and running trials share."""

import threading
from typing import Any

from tqdm import tqdm

_TICK_SECONDS = 1.0


class TickingBar(tqdm):  # type: ignore[misc]
    """Its clock runs on between updates, so that one long measurement does not look like a hang."""

    # tqdm's own lock is multiprocessing's. Making it fixes the user's start method for good, and
    # from Python 3.14 starts a process that never ends.
    _lock = threading.RLock()
    monitor_interval = 0

    def __init__(self, **options: Any) -> None:
        self._closing, self._ticking = threading.Event(), threading.Lock()
        super().__init__(**options)
        threading.Thread(target=self._tick, name="progress bar", daemon=True).start()

    def close(self) -> None:
        self._closing.set()
        with self._ticking:
            super().close()

    def _tick(self) -> None:
        while not self._closing.wait(_TICK_SECONDS):
            with self._ticking:
                if not self._closing.is_set():
                    self.refresh()
                    # Closing wipes the line only if this says that one was printed.
                    self.last_print_t = self._time()
