"""The script that torchrun starts on each rank. It pins itself before torch makes any thread."""

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1


def main(folder: Path, rank: int) -> None:
    launcher, sys.path[:], cpus, deadline = pickle.loads((folder / "job").read_bytes())
    from dlprof_jupyter.trials.sandbox import confinement

    # A file of its own, in which the sandbox finds what the step's programs complain of.
    os.dup2(os.open(folder / f"output{rank}", os.O_RDWR | os.O_CREAT | os.O_APPEND), 2)
    confinement.confine_files(str(folder / str(rank)), [str(folder)])
    _end_with(launcher)
    _write(folder / f"pid{rank}", os.getpid())
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus[rank])
        # gloo's event thread spins on a lock. If waking lets it push the lock's holder off their
        # shared core, a collective stalls for a whole time slice. This policy forbids that.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    stack = os.open(folder / f"stack{rank}", os.O_WRONLY | os.O_CREAT)
    faulthandler.dump_traceback_later(max(0.1, deadline - time.time()), file=stack)
    status = 0
    try:
        from torch import distributed

        store = distributed.FileStore(str(folder / "store"), len(cpus))  # type: ignore[attr-defined]
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=len(cpus))
        # No rank may close its network before all are connected.
        distributed.barrier()
        confinement.confine_network()
        with confinement.refusals_raised():
            function, arguments = pickle.loads((folder / "call").read_bytes())
            result = function(*arguments)
        distributed.barrier()
        _write(folder / f"result{rank}", result)
    except BaseException as error:
        message = f"{type(error).__name__}: {error}".rstrip(": ")
        _write(folder / f"error{rank}", (time.time(), rank, message, traceback.format_exc()))
        status = 1
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    # An orderly exit can hang in gloo, or in a thread of the user's.
    os._exit(status)


def _end_with(launcher: int) -> None:
    from dlprof_jupyter.machine.processes import is_child_of, kill_with_children

    def watch() -> None:
        while is_child_of(launcher):
            time.sleep(0.2)
        kill_with_children(os.getpid())

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":
        # This works even while native code holds the interpreter's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _write(path: Path, value: Any) -> None:
    partial = path.with_name(f"partial-{path.name}")
    partial.write_bytes(pickle.dumps(value))
    partial.replace(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
