"""Runs one of our functions on every rank of a real torchrun job, on this host."""

import os
import pickle
import signal
import socket
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import psutil

from dlprof_jupyter.base.errors import TrialError, WorkerLost
from dlprof_jupyter.base.interrupts import interrupts_deferred
from dlprof_jupyter.machine.processes import kill_with_children
from dlprof_jupyter.trials.scratch import scratch_folder
from dlprof_jupyter.trials.worker import Worker

T = TypeVar("T")

_STACK_LINES = 5
# How long before the limit a rank writes down where it is.
_LAST_WORDS_SECONDS = 1.5


def run_on_ranks(
    function: Callable[..., T],
    arguments: Sequence[Any],
    cpus: Sequence[Sequence[int]],
    timeout: float,
) -> list[T]:
    """Each rank is pinned to its `cpus`, with one thread for each. Gives the ranks' results."""
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    environment = {
        "OMP_NUM_THREADS": str(len(cpus[0])),
        "MKL_NUM_THREADS": str(len(cpus[0])),
        "GLOO_SOCKET_IFNAME": loopback,
        "TORCH_GLOO_LAZY_INIT": None,
        # torchrun's TCP store would listen on every interface, so the ranks meet in files.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    with scratch_folder() as folder:
        (folder / "call").write_bytes(cloudpickle.dumps((function, arguments)))
        deadline = time.time() + timeout - _LAST_WORDS_SECONDS
        try:
            # Each rank confines itself, once it has met the others.
            with Worker(environment, confined=False) as launcher:
                launcher.call(_torchrun, folder, cpus, deadline, timeout=timeout)
        except TrialError as error:
            raise _failure(folder, len(cpus), error) from None
        finally:
            _end_ranks(folder)
        try:
            return [pickle.loads((folder / f"result{n}").read_bytes()) for n in range(len(cpus))]
        except FileNotFoundError:
            raise WorkerLost("A rank ended the process before it had finished.") from None


def _torchrun(folder: Path, cpus: Sequence[Sequence[int]], deadline: float) -> None:
    import sys

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    (folder / "job").write_bytes(pickle.dumps((os.getpid(), sys.path, cpus, deadline)))
    options = {
        "nproc-per-node": len(cpus),
        "rdzv-backend": "c10d",
        "rdzv-endpoint": folder / "rendezvous",
        "rdzv-conf": "store_type=file",
        "local-addr": "127.0.0.1",
        "log-dir": folder / "logs",
    }
    script = Path(__file__).with_name("rank_main.py")
    try:
        run.main(
            [*(f"--{name}={value}" for name, value in options.items()), str(script), str(folder)]
        )
    except ChildFailedError as error:
        statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        (folder / "statuses").write_bytes(pickle.dumps(statuses))
        raise


def _silent_death(statuses: dict[int, int], reported: Collection[int]) -> str | None:
    """A rank that died without a word is the cause of what its peers report, whoever was first."""
    # torchrun ends the survivors with SIGTERM, and gloo may abort once it has lost a peer.
    effects = (-signal.SIGTERM, -signal.SIGABRT)
    silent = sorted(statuses.keys() - reported, key=lambda rank: (statuses[rank] in effects, rank))
    if not silent or (reported and statuses[silent[0]] in effects):
        return None
    rank, status = silent[0], statuses[silent[0]]
    if status >= 0:
        return f"Rank {rank} ended with status {status}."
    names = {-one.value: one.name for one in signal.Signals}
    perhaps = ", perhaps for lack of memory" if names.get(status) == "SIGKILL" else ""
    return f"Rank {rank} was ended by {names.get(status, f'signal {-status}')}{perhaps}."


def _failure(folder: Path, ranks: int, error: TrialError) -> TrialError:
    """One rank's error makes the others fail too, so the first is the cause."""
    failures = sorted(pickle.loads(path.read_bytes()) for path in folder.glob("error*"))
    with suppress(OSError, EOFError):
        statuses = pickle.loads((folder / "statuses").read_bytes())
        if death := _silent_death(statuses, {rank for _, rank, *_ in failures}):
            return WorkerLost(death)
    if failures:
        _, rank, message, trace = failures[0]
        failure = TrialError(f"Rank {rank} failed: {message}")
        failure.add_note(trace)
        return failure
    places = ""
    for rank in range(ranks):
        with suppress(OSError):
            lines = (folder / f"stack{rank}").read_text().split("\n\n")[-1].splitlines()
            frames = [line for line in lines if line.startswith("  File")][:_STACK_LINES]
            places += "".join(f"\n{line}" for line in [f"Rank {rank} was in:", *frames] if frames)
    return WorkerLost(f"{error}{places}")


@interrupts_deferred()
def _end_ranks(folder: Path) -> None:
    """torchrun gives each rank a session of its own, which ending the worker does not reach."""
    for path in folder.glob("pid*"):
        with suppress(OSError, psutil.Error):
            # A rank that left its result has ended its own group, and its id may be in use again.
            if (folder / path.name.replace("pid", "result")).exists():
                continue
            pid = pickle.loads(path.read_bytes())
            kill_with_children(pid)
            rank, waited = psutil.Process(pid), time.monotonic()
            while rank.status() != psutil.STATUS_ZOMBIE and time.monotonic() - waited < 5:
                time.sleep(0.01)
