"""The worker's end: reads calls from the standard input, and answers on the standard output."""

import os
import pickle
import queue
import shutil
import sys
import threading
import traceback
from contextlib import suppress
from typing import IO, Any

from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.machine.processes import kill_with_children
from dlprof_jupyter.trials.sandbox import confinement

_replies: IO[bytes] | None = None


def report(value: Any) -> None:
    """Tell the caller about progress. Outside a worker this does nothing."""
    _reply("progress", value)


def serve() -> None:
    global _replies
    requests = sys.stdin.buffer
    _replies = os.fdopen(os.dup(1), "wb")
    # The user's code may print, or wait for input.
    os.dup2(2, 1)
    sys.stdin = open(os.devnull)  # noqa: SIM115
    cpus, scratch, writable = pickle.load(requests)
    if cpus and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)
    if writable is not None:
        confinement.confine_files(scratch, writable)
        confinement.confine_network()
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, calls, scratch), daemon=True).start()
    while True:
        try:
            function, arguments = calls.get()
            with confinement.refusals_raised():
                value = function(*arguments)
            _reply("value", value)
            del value
        except BaseException as error:
            text = str(error) if isinstance(error, DlprofError) else _described(error)
            _reply("error", (text, traceback.format_exc()))


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(": ")


def _listen(requests: IO[bytes], calls: "queue.SimpleQueue[Any]", scratch: str) -> None:
    try:
        while True:
            calls.put(pickle.load(requests))
    except EOFError:
        shutil.rmtree(scratch, ignore_errors=True)
    except Exception:
        traceback.print_exc()
    # The caller is gone, perhaps killed: nothing may be left running.
    with suppress(OSError):
        kill_with_children(os.getpid())
    os._exit(1)


def _reply(kind: str, value: Any) -> None:
    if _replies is not None:
        _replies.write(pickle.dumps((kind, value)))
        _replies.flush()
