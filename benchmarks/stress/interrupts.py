"""Interrupts each long operation at random moments, and kills one of its workers or ranks.

python -m benchmarks.stress.interrupts [--times N] [--kills N] [OPERATION...]
"""

import argparse
import math
import random
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.stress.kernel import IN_WORKERS, OPERATIONS, Kernel, finish


def shares(count: int) -> Iterator[float]:
    """One at random from each of `count` equal parts of 0 to 1."""
    return ((part + random.random()) / count for part in range(count))


def interrupt(kernel: Kernel, code: str, after: float) -> str:
    """Tries earlier if the operation ended first."""
    kernel.forget_measurements()
    outcome = kernel.checked(f"interrupted({code!r}, {after})")
    return interrupt(kernel, code, after / 2) if outcome == "ok" else outcome


def kill(kernel: Kernel, code: str, after: float) -> str:
    has_ended, victims = threading.Event(), []

    def kill_one() -> None:
        has_ended.wait(after)
        while not victims and not has_ended.wait(0.02):
            with suppress(psutil.Error, IndexError):
                (victim := random.choice(kernel.helpers())).kill()
                victims.append(victim)

    kernel.forget_measurements()
    (killer := threading.Thread(target=kill_one)).start()
    outcome = kernel.checked(code, causes=("signal 9", "SIGKILL"))
    has_ended.set()
    killer.join()
    return kill(kernel, code, after / 2) if outcome == "ok" and not victims else outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=50)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("names", nargs="*", default=list(OPERATIONS))
    options, outcomes = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        for name in options.names:
            code, interrupted, waits = OPERATIONS[name], [], [0.0]
            kernel.forget_measurements()
            seconds = kernel.must_run(code)
            if changes := kernel.value("changes()"):
                interrupted.append(f"CHANGED without an interrupt: {changes}")
            # On a log scale, since the caller's own work is crowded into the start.
            for share in shares(options.times):
                interrupted.append(interrupt(kernel, code, seconds * math.exp(-7 * share)))
                waits.append(kernel.value("interrupt_seconds"))
            print(
                f"{name} ({seconds:.1f} s): interrupted {dict(Counter(interrupted))}, "
                f"stopping within {max(waits):.2f} s",
                flush=True,
            )
            moments = shares(options.kills if name in IN_WORKERS else 0)
            if killed := [kill(kernel, code, seconds * share) for share in moments]:
                print(f"{name}: killed {dict(Counter(killed))}", flush=True)
            outcomes += interrupted + killed
    finish(outcomes)


if __name__ == "__main__":
    main()
