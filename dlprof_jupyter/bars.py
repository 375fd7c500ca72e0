"""The progress bar that reading files and running trials share."""

import threading

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[misc]
    """tqdm's own lock is multiprocessing's. Making it fixes the user's start method for good,
    and from Python 3.14 starts a process that never ends."""

    _lock = threading.RLock()
